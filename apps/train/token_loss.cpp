#include <widegrad/apps/train/token_loss.h>

namespace wg::train {

LossFunction token_loss(nn::LanguageModel& model) {
  return
      [&model](const data::Batch& batch) { return model.loss(batch.inputs, batch.targets, Reduction::sum); };
}

}  // namespace wg::train
