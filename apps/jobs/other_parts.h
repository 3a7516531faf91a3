// The tensors of a model's folder that are not trained, such as a vision tower's. A run keeps a copy for its
// exports.
#pragma once

#include <widegrad/apps/jobs/model_source.h>
#include <widegrad/nn/stored_weight.h>

namespace wg::train {

/// The folder that has them for this model, or an empty path. Refuses a run's copy that is missing or
/// damaged.
std::filesystem::path other_parts_of(const ModelSource& source);

/// The processor's files in such a folder, by name.
data::TokenizerFiles processor_files(const std::filesystem::path& folder);

/// What a run that starts from a model has to keep. A LoRA run needs nothing, since its base has them.
class OtherParts {
 public:
  explicit OtherParts(const ModelSource& source);
  /// Gives `run` its copy, in place of any earlier one.
  void keep_in(const std::filesystem::path& run) const;

 private:
  std::filesystem::path from_;
  std::vector<nn::detail::StoredWeight> tensors_;
  data::TokenizerFiles processor_;
  bool wrapped_;
};

}  // namespace wg::train
