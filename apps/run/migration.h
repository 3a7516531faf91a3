// Opening the runs of earlier releases. Nothing else knows what they lacked.
#pragma once

#include <widegrad/apps/run/manifest.h>

namespace wg::train {

/// Gives a stored manifest the facts that its release did not record, at the values that it ran with. Refuses
/// one whose data a later release read by other rules. `source` names it in errors.
void migrate(Manifest& saved, const std::string& source);

/// For a run that goes on as `now` says: takes from `now` what a migrated manifest cannot know. Returns a
/// line for the log if the run's tokens or rows change, because it began under the first rules for data.
std::string carry_over(Manifest& saved, const Manifest& now);

}  // namespace wg::train
