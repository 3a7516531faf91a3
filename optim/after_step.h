// The end of a step for the modules that have work of their own to do then.
#pragma once

#include <widegrad/dist/communicator.h>
#include <widegrad/nn/module.h>

namespace wg::optim {

/// Adds up the model's step sums over the ranks, calls each module's after_step(), and clears the sums.
/// Returns what the modules logged there, as a mean over those that did. A Trainer calls it after
/// Optimizer::step(), and so does a loop of your own. A GPU's host does not wait. Collective.
std::map<std::string, Tensor> after_step(nn::Module& model, dist::Communicator& communicator);

}  // namespace wg::optim
