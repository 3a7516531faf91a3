// Opening the runs of earlier releases. Nothing else knows what they lacked.
#pragma once

#include <widegrad/apps/run/manifest.h>
#include <widegrad/nn/module.h>
#include <widegrad/optim/optimizer.h>
#include <widegrad/optim/saved_state.h>

namespace wg::train {

/// Gives a stored manifest the facts that its release did not record, at the values that it ran with. Refuses
/// one whose data a later release read by other rules. `source` names it in errors, and its run has that many
/// `checkpoints`.
void migrate(Manifest& saved, const std::string& source, int64_t checkpoints = 0);

/// The id of a run that was given none. Its first metrics, with their timing, are its own wherever it goes.
std::string id_without_marker(const std::filesystem::path& run);

/// Of large data, only a sample was checked. This takes from `now` the lacking facts whose names end in
/// `kind`.
void gain_checksums(Manifest& saved, const Manifest& now, std::string_view kind);

/// For a run that goes on as `now` says: takes from `now` what a migrated manifest cannot know. Returns a
/// line for the log if the run's tokens or rows change, because it began under earlier rules for data.
std::string carry_over(Manifest& saved, const Manifest& now);

/// Routers and depthwise kernels once counted as hidden matrices. Those that were saved under a group's rule
/// for matrices go back into that group, since their moments are that rule's.
void keep_matrix_rules(std::vector<optim::ParameterGroup>& groups, const nn::Module& model,
                       const optim::StateHeader& saved);

}  // namespace wg::train
