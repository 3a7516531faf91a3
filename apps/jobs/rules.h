// A job's update rules and groups, applied to its model. Internal.
#pragma once

#include <widegrad/apps/jobs/job.h>

namespace wg::train {

/// The rule of the parameters that have no other.
optim::Rule update_rule(const Job& job);
/// Refuses bad hyperparameters of any rule that the job uses, and returns them for a run to record.
Facts rule_settings(const Job& job);

/// Freezes the model's parameters and chooses their dtypes as the job's groups say. Returns the optimizer's
/// groups, with Muon's. Refuses a pattern that matches nothing.
std::vector<optim::ParameterGroup> apply_groups(const Job& job, const nn::LanguageModel& model);

/// What one of a job's groups matches.
struct GroupSize {
  Group group;
  int64_t tensors = 0, parameters = 0;
};
std::vector<GroupSize> group_sizes(const Job& job, const nn::LanguageModel& model);
/// One line.
std::string to_string(const GroupSize& size);

}  // namespace wg::train
