// A job on records with a chosen and a rejected answer. Internal.
#pragma once

#include <widegrad/apps/jobs/open_job.h>

namespace wg::train {

/// Settles the job's objective, which is `dpo` by default, and what its reading makes of such records.
void choose_objective(OpenJob& open, bool dpo_by_default);

/// Whether a trained model has a reference: its base, or the model that its run began as.
bool has_reference(const ModelSource& model);
/// Without LoRA, makes the reference the job's companion. Refuses a model that has none.
void open_reference(OpenJob& open, OpenJob::Purpose purpose);

}  // namespace wg::train
