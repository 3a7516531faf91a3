// The tensors of a model's folder that are not trained, such as a vision tower's. A run keeps a copy for its
// exports.
#pragma once

#include <widegrad/apps/jobs/model_source.h>

namespace wg::train {

/// The folder that has them for this model, or an empty path. Refuses a run's copy that is missing or
/// damaged.
std::filesystem::path other_parts_of(const ModelSource& source);

/// Gives `run` its copy, in place of any earlier one. A LoRA run needs none, since its base has them.
void keep_other_parts(const ModelSource& source, const std::filesystem::path& run);

}  // namespace wg::train
