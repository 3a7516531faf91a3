// From a job's choices for LoRA to its model's adapter. Internal.
#pragma once

#include <widegrad/apps/jobs/job.h>
#include <widegrad/apps/jobs/model_source.h>

namespace wg::train {

/// Gives `source` a new adapter, or refuses choices that contradict the one that it has.
void apply_lora(const LoraChoice& choice, ModelSource& source);

}  // namespace wg::train
