// The loss that `widegrad train` and `widegrad eval` take of a language model.
#pragma once

#include <widegrad/apps/train/options.h>
#include <widegrad/nn/language_model.h>

namespace wg::train {

/// The summed cross-entropy of a batch's targets, with each record of a packed row on its own. The model has
/// to outlive it.
LossFunction token_loss(nn::LanguageModel& model);

}  // namespace wg::train
