// What a job relies on in a program's own architecture, checked before it does. Internal.
#pragma once

#include <widegrad/apps/jobs/open_job.h>

namespace wg::train {

/// What rows of `examples` need of a model.
std::vector<nn::Claim> claims_of(const data::Dataset& examples);

/// Refuses a model that fails one of these checks, or the adapter's if it has one. A result that depends on
/// the micro-batch is only worth a warning, which a `verbose` rank gives. Built-in models are not checked.
void require_claims(const ModelSource& source, std::vector<nn::Claim> claims, Device device,
                    bool verbose = true);

/// The same for the job's model and companions, with what rows of `examples` need. `claims` are the model's.
void require_claims(const OpenJob& open, const data::Dataset& examples, std::vector<nn::Claim> claims,
                    const dist::Communicator& communicator);

}  // namespace wg::train
