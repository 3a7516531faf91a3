// A run's data, made as `widegrad train` makes it: docs/sources.md has the rules.
#pragma once

#include <optional>

#include <widegrad/apps/data/mixed_dataset.h>
#include <widegrad/apps/data/read_options.h>
#include <widegrad/apps/data/token_dataset.h>

namespace wg::data {

class TextStore;

struct SourceOptions {
  /// One weight for each training path: its share of the examples. Without any, the paths are joined.
  std::vector<double> mix = {};
  ReadOptions reading = {};
  TextStore* store = nullptr;  ///< Internal. Without one, tokenized text is kept in memory.
};

/// What one path gives.
struct SourceSummary {
  std::string name, format;
  int64_t files = 0, train_tokens = 0, validation_tokens = 0;
};

/// Each training path is a source. With no validation paths, each source's last tenth is held out. A file
/// counts once, however often it is named, and a small set is used to its last token.
class Sources {
 public:
  using Paths = std::vector<std::filesystem::path>;

  Sources(const Paths& train, const Paths& validation, const TokenOptions& tokens,
          const SourceOptions& options = {});
  /// Paths to evaluate on, read as validation paths are.
  static TokenDataset for_evaluation(const Paths& paths, const TokenOptions& tokens,
                                     const SourceOptions& options = {});

  /// A MixedDataset if there are weights, and otherwise joined().
  const Dataset& train() const;
  /// Null if the sources are too small to hold anything out.
  const TokenDataset* validation() const { return validation_ ? &*validation_ : nullptr; }
  /// All the training tokens as one sequence, whatever the weights.
  const TokenDataset& joined() const { return *joined_; }

  /// The training paths in order, and then the validation paths as one.
  const std::vector<SourceSummary>& summaries() const { return summaries_; }
  /// Logs the summaries, and what was done about small sets and files named twice. Given the number of
  /// `examples` that a run takes, it adds how many epochs that is of each mixed source.
  void log(int64_t examples = 0) const;

 private:
  std::optional<TokenDataset> joined_, validation_;
  std::optional<MixedDataset> mixed_;
  std::vector<SourceSummary> summaries_;
  std::vector<std::string> warnings_, notes_;
};

}  // namespace wg::data
