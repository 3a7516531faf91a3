// A Trainer's options, checked and written down: for checkpoints, and for comparing the ranks. Internal.
#pragma once

#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/run/manifest.h>
#include <widegrad/apps/train/options.h>

namespace wg::train {

/// `options` with the defaults that depend on the ranks and the device filled in. Refuses what cannot run,
/// and warns of what is probably a mistake.
Options resolve_options(Options options, const dist::Communicator& communicator);

/// The manifest's sections of facts.
Manifest describe_run(const Options& options, const data::Dataset& data, const data::Dataset* validation,
                      const dist::Communicator& communicator);

/// Ranks that disagree would train on a mixture, or wait for each other in different places. Collective.
void require_same_on_all_ranks(const Manifest& manifest, const Options& options,
                               dist::Communicator& communicator);

}  // namespace wg::train
