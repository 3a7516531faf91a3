// From a job's settings to its Trainer's, with the defaults that depend on the model. Internal.
#pragma once

#include <widegrad/apps/jobs/open_job.h>

namespace wg::train {

/// All but what depends on the data and the ranks. Refuses settings that contradict each other.
Options trainer_options(const OpenJob& open);

/// The job's schedule over that many steps.
optim::Schedule schedule_of(const OpenJob& open, int64_t steps);

/// Whether the job names its own run as its model. It then resumes without whatever the run started from,
/// which may be gone.
bool is_own_model(const OpenJob& open);

}  // namespace wg::train
