// A run's data, made as `widegrad train` makes it: docs/data.md has the rules.
#pragma once

#include <optional>

#include <widegrad/apps/data/mixed_dataset.h>
#include <widegrad/apps/data/packing.h>
#include <widegrad/apps/data/read_options.h>
#include <widegrad/apps/data/token_dataset.h>

namespace wg::data {

class TextStore;
struct DataFile;
struct SourceFiles;
struct SplitCorpus;

/// What is held out where there are no validation paths: a tenth of each source, up to a limit.
struct HeldOut {
  int64_t most_tokens = 1 << 20;  ///< Of all the sources together; 0 for no limit.
  /// Records are chosen by a hash of their tokens. False takes the end of each source, as it does for text.
  bool by_content = true;

  bool operator==(const HeldOut&) const = default;
};

struct SourceOptions {
  /// One weight for each training path: its share of the examples. Without any, the paths are joined.
  std::vector<double> mix = {};
  ReadOptions reading = {};
  TextStore* store = nullptr;  ///< Internal. Without one, tokenized text is kept in memory.
  Packing packing = Packing::by_kind;
  bool shares_rows = true;  ///< False gives each record a row, for a model that does not support documents.
  HeldOut held_out = {};
  /// For a small set: rows get shorter, though never than a record, and then emptier, until there are about
  /// this many.
  int64_t least_rows = 0;
};

/// Data to evaluate on.
struct EvaluationSet {
  std::shared_ptr<const Dataset> data;
  int64_t tokens = 0;
  /// Those after a stream's last whole window, or the targets that records lose by being cut.
  int64_t tokens_left_out = 0;
  std::optional<RecordCounts> records = {};  ///< None for a stream.
  std::vector<std::string> warnings = {}, notes = {};
};

/// What one path gives.
struct SourceSummary {
  std::string name, format;
  int64_t files = 0, train_tokens = 0, validation_tokens = 0;
};

/// Each training path is a source. With no validation paths, a tenth of each is held out. A file
/// counts once, however often it is named, and a small set is used to its last token. Data that is left out
/// draws a warning.
class Sources {
 public:
  using Paths = std::vector<std::filesystem::path>;

  Sources(const Paths& train, const Paths& validation, const TokenOptions& tokens,
          const SourceOptions& options = {});
  /// Paths to evaluate on, read as validation paths are.
  static EvaluationSet for_evaluation(const Paths& paths, const TokenOptions& tokens,
                                      const SourceOptions& options = {});
  /// Internal: the same for files that have been found, which messages call `name`.
  static EvaluationSet read_for_evaluation(const std::string& name, const std::vector<DataFile>& files,
                                           const TokenOptions& tokens, const SourceOptions& options);

  /// A MixedDataset if there are weights. Otherwise a TokenDataset, as the validation data is.
  const Dataset& train() const { return *train_; }
  /// Null if the sources are too small to hold anything out.
  const Dataset* validation() const { return validation_.data.get(); }
  /// How many tokens that has.
  int64_t validation_tokens() const { return validation_.tokens; }
  /// The one that was asked for, unless `least_rows` has made a stream's windows shorter.
  int64_t seq_len() const { return seq_len_; }
  /// Whether its shards say that a tokenizer made them, and none was given.
  bool lacks_tokenizer() const { return lacks_tokenizer_; }
  /// What became of the training records. None for a stream.
  const std::optional<RecordCounts>& records() const { return records_; }

  /// The training paths in order, and then the validation paths as one.
  const std::vector<SourceSummary>& summaries() const { return summaries_; }
  /// Logs the summaries, and what was done about small sets. Given the number of
  /// `examples` that a run takes, it adds how many epochs that is of each mixed source.
  void log(int64_t examples = 0) const;

 private:
  friend class TokenDataset;
  Sources() = default;
  /// The rows of these files under the default options, with nothing held out.
  static TokenDataset all_of(const std::string& name, const std::vector<SourceFiles>& files,
                             const TokenOptions& tokens);
  /// Returns seq_len().
  int64_t read_training(const std::string& name, const std::vector<SourceFiles>& files,
                        const TokenOptions& tokens, const SourceOptions& options, bool holds_out);
  // These two return the training rows of each part, and set the validation data.
  std::vector<Rows> cut_windows(const SplitCorpus& split, int64_t seq_len);
  std::vector<Rows> pack_records(const std::string& name, const SplitCorpus& split, int64_t seq_len,
                                 const SourceOptions& options);

  std::shared_ptr<const Dataset> train_;
  EvaluationSet validation_;
  int64_t seq_len_ = 0;
  bool lacks_tokenizer_ = false;
  std::optional<RecordCounts> records_;
  std::vector<SourceSummary> summaries_;
  std::vector<std::string> notes_;
};

}  // namespace wg::data
