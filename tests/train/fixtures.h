// A model, data and options whose losses and gradients can be worked out by hand.
#pragma once

#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/optim/sgd.h>

namespace wg::train {

using Ranks = std::shared_ptr<dist::Communicator>;

/// Its loss is w times the sum of the inputs, so with w = 1 the inputs are the targets' losses and gradients.
struct Scaler : nn::Module {
  Variable w = add_parameter("w", {1}, nn::Init::constant(1));
  LossFunction loss = [this](const data::Batch& batch) { return sum(Variable(batch.inputs) * w); };
};

/// A row for each list of losses, padded with masked targets.
inline data::TensorDataset losses_of(const std::vector<std::vector<float>>& rows) {
  std::vector<float> inputs;
  std::vector<int32_t> targets;
  for (const std::vector<float>& row : rows) {
    for (size_t i = 0; i < 3; ++i) {
      inputs.push_back(i < row.size() ? row[i] : 0);
      targets.push_back(i < row.size() ? 0 : -100);
    }
  }
  const Shape shape = {std::ssize(rows), 3};
  return {Tensor::from_vector(inputs, shape), Tensor::from_vector(targets, shape)};
}

inline Options plain_sgd(int64_t steps, int64_t batch, int64_t micro_batch = 0) {
  return {.schedule = {.kind = optim::ScheduleKind::constant, .lr = 0.125, .steps = steps},
          .batch = batch,
          .micro_batch = micro_batch,
          .rule = optim::sgd(),
          .optimizer = {.recipe = optim::parse_recipe("fp32")},
          .verbose = false};
}

}  // namespace wg::train
