// The data of `widegrad train`: its flags, the rules that the run keeps, and its tokens in the run's folder.
#pragma once

#include <widegrad/apps/cli/data_flags.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/run/text_cache.h>
#include <widegrad/apps/train/options.h>

namespace wg::cli {

inline constexpr const char* kMixHelp =
    "One weight per --data path: its share of the examples (default: by size)";

class PackingFlag {
 public:
  void declare(Flags& flags);
  data::Packing packing() const;

 private:
  std::string name_;
};

/// --data, --val, --mix, --packing and the reading flags.
struct TrainDataFlags {
  std::vector<std::filesystem::path> train, validation;
  std::vector<double> mix;
  DataFlags reading;
  PackingFlag packing;

  void declare(Flags& flags);
};

/// Every rank makes the same calls. Until keep(), destroying it leaves the run's folder as it was.
class TrainData {
 public:
  /// Opens and locks the run's folder, and tokenizes what is not there yet, on that many `threads`.
  /// Records share rows if the model `supports_documents`.
  TrainData(const TrainDataFlags& flags, const std::filesystem::path& run, const data::TokenOptions& tokens,
            const train::TokenizerSource& tokenizer, dist::Communicator& communicator, int threads,
            bool supports_documents);

  const data::Sources& sources() const { return sources_; }
  const std::shared_ptr<train::RunFolder>& folder() const { return folder_; }
  /// The rules, the reading flags and the packing, for the run to record.
  train::Facts settings() const;
  /// The step at which the run has taken that many epochs' worth of examples.
  int64_t steps_for(double epochs, int64_t batch) const;
  /// Call it once the trainer has accepted the data.
  void keep() { cache_.keep(); }

 private:
  std::shared_ptr<train::RunFolder> folder_;
  std::optional<train::Manifest> saved_;
  data::ReadOptions reading_;
  train::TextCache cache_;
  data::Sources sources_;
};

}  // namespace wg::cli
