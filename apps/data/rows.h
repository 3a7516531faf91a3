// Which tokens of a corpus go in which row. Internal.
#pragma once

#include <widegrad/apps/data/corpus.h>
#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/data/packing.h>

namespace wg::data {

/// One or more tokens of one file.
struct Portion {
  TokenRange range;
  bool holds_records;  ///< Otherwise they are cut into windows.
};

int64_t tokens_in(std::span<const Portion> portions);

/// A record or a window. Its inputs are `length` tokens from number `first` on, and its targets are the
/// tokens after each of those.
struct Piece {
  int64_t first;
  int32_t length, scored;
};

/// The rows are a function of the data and the arguments alone, and saved runs depend on them.
class Rows {
 public:
  /// Joins the portions, and cuts them into windows. If it `pads`, the tokens after the last whole one get a
  /// window too.
  static Rows stream(const Corpus& corpus, std::span<const Portion> portions, int64_t length, bool pads);
  /// Whole records, and windows that stand alone as records do. Unless it `shares_rows`, each row has one.
  /// A row that is shared takes at most `most_pieces`.
  static Rows packed(std::shared_ptr<const Corpus> corpus, std::span<const Portion> portions, int64_t seq_len,
                     bool shares_rows, int64_t most_pieces = INT64_MAX);
  /// Each row has a record's two sequences, one in each half.
  static Rows paired(std::shared_ptr<const Corpus> corpus, std::span<const Portion> portions,
                     int64_t seq_len);

  const Corpus& corpus() const { return *corpus_; }
  int64_t tokens() const { return tokens_; }
  int64_t size() const { return packed_rows() + window_starts_.back(); }
  std::vector<Piece> pieces_of(int64_t row) const;
  /// Packed rows are shorter than `seq_len` if there is only one, or if they are not shared.
  int64_t length() const { return length_; }
  /// For sets that are mixed, which need one layout.
  void lengthen(int64_t length) { length_ = std::max(length_, length); }
  bool shares_rows() const { return shares_rows_; }
  bool is_paired() const { return is_paired_; }
  bool is_stream() const { return is_stream_; }
  RecordCounts counts() const;
  Fingerprint fingerprint() const;

 private:
  Rows(std::shared_ptr<const Corpus> corpus, std::span<const Portion> portions, int64_t seq_len);
  Piece piece_at(int64_t first, int64_t length) const;
  void add_records(TokenRange range);
  void add_windows(int64_t first, int64_t count);
  void note_rows();
  void pack(int64_t most_pieces);
  int64_t packed_rows() const { return std::ssize(row_starts_) - 1; }

  std::shared_ptr<const Corpus> corpus_;
  int64_t tokens_, seq_len_, length_;
  bool is_stream_ = false, shares_rows_ = false, is_paired_ = false;
  RecordCounts counts_;
  Fingerprint facts_;                       // those that only a stream has, or only packed rows
  std::vector<Piece> pieces_;               // in the data's order
  std::vector<uint32_t> order_;             // of the pieces, row after row
  std::vector<uint32_t> row_starts_ = {0};  // in order_
  // Each window is a row, after the packed ones. These are the first token of each run of them, and the
  // running sum of their numbers.
  std::vector<int64_t> window_runs_, window_starts_ = {0};
};

}  // namespace wg::data
