// Knowing, finding and keeping the base of a LoRA adapter, whose weights a run does not hold. Internal.
#pragma once

#include <widegrad/apps/jobs/model_source.h>

namespace wg::train {

/// A LoRA run's, where it is now. Otherwise `source` is the base, and its weights are read in full, or drawn
/// from `seed` if it has none.
LoraBase base_of(const ModelSource& source, uint64_t seed = 0);

/// For PEFT: ORG/NAME if it lies in the hub's cache, and otherwise the folder.
std::string hub_name(const LoraBase& base);

/// If the base of `source` is a run's checkpoint, puts a file into it, which keeps that run from removing it.
void pin_base(const ModelSource& source);

/// The base of a LoRA run that has stored weights. Refuses any other than the one that it was trained on.
ModelSource open_base(const ModelSource& run);

}  // namespace wg::train
