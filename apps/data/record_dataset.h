// Language-model data as whole records, packed into rows. Internal: Sources makes it.
#pragma once

#include <widegrad/apps/data/corpus.h>
#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/data/packing.h>

namespace wg::data {

/// Tokens of one file.
struct Portion {
  TokenRange range;
  bool holds_records;  ///< Otherwise they are cut into windows, each of which stands alone as a record does.
};

/// A record of n tokens takes n - 1 places of a row, since its last token is only a target. The rest of a row
/// is padding, which is id 0 and no target. The rows are a function of the data and `seq_len` alone.
class RecordDataset : public Dataset {
 public:
  /// The portions are in order. Unless it `shares_rows`, each row has one record, and there is no field.
  RecordDataset(std::shared_ptr<const Corpus> corpus, const std::vector<Portion>& portions, int64_t seq_len,
                bool shares_rows);

  /// Its rows are shorter than `seq_len` if there is only one, or if they are not shared.
  int64_t row_length() const { return row_length_; }
  /// For sets that are mixed, which need one layout.
  void lengthen_rows(int64_t length) { row_length_ = std::max(row_length_, length); }
  RecordCounts counts() const;

  int64_t size() const override { return packed_rows() + window_starts_.back(); }
  ExampleLayout layout() const override;
  void read(int64_t index, const Tensor& input, const Tensor& target) const override;
  void read_fields(int64_t index, const Fields& fields) const override;
  int64_t target_count(int64_t index) const override;
  Fingerprint fingerprint() const override;

 private:
  /// The inputs are `length` tokens from number `first` on.
  struct Piece {
    int64_t first;
    int32_t length, scored;
  };

  Piece piece_at(int64_t first, int64_t length) const;
  void add_records(TokenRange range);
  void add_windows(TokenRange range);
  void pack();
  int64_t packed_rows() const { return std::ssize(row_starts_) - 1; }
  std::vector<Piece> pieces_of(int64_t row) const;

  std::shared_ptr<const Corpus> corpus_;
  int64_t seq_len_, row_length_;
  bool shares_rows_;
  RecordCounts counts_;
  std::vector<Piece> pieces_;               // in the data's order
  std::vector<uint32_t> order_;             // of the pieces, row after row
  std::vector<uint32_t> row_starts_ = {0};  // in order_
  // Each whole window is a row, after the packed ones. These are the first token of each run of them, and the
  // running sum of their numbers.
  std::vector<int64_t> window_runs_, window_starts_ = {0};
};

}  // namespace wg::data
