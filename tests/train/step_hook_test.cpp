// A module's after_step(), with its sums over micro-batches and ranks.
#include <cmath>

#include <widegrad/apps/run/buffers.h>
#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/optim/after_step.h>

#include "tests/support/ranks.h"
#include "tests/support/testing.h"
#include "tests/train/fixtures.h"

namespace wg::train {
namespace {

/// Keeps the number of its steps, the sum of all inputs so far, and the weight as the last step left it.
struct Bookkeeper : Scaler {
  void after_step() override {
    kernels::copy_into({inputs, true}, counted);
    log_metric("inputs", counted);
    kernels::copy_into({steps, true}, (counted * 0.0F + 1.0F).value());
    kernels::copy_into(weight, w.value());
  }

  LossFunction counting = [this](const data::Batch& batch) {
    return recompute([this, batch] {
      add_to(counted, sum(Variable(batch.inputs)));
      return loss(batch);
    });
  };
  const Tensor& counted = add_step_sum({});
  const Tensor &steps = add_buffer("steps", Tensor::zeros({})),
               &inputs = add_buffer("inputs", Tensor::zeros({})),
               &weight = add_buffer("weight", Tensor::zeros({1}));
};

void check_hook(const Ranks& ranks) {
  const data::TensorDataset data = losses_of({{1, 2}, {4}});
  // Of three ranks, one has no example.
  for (const auto& [micro_batch, stage, graph] : {std::tuple{0, 1, true}, {1, 3, false}}) {
    Options options = plain_sgd(4, 2, micro_batch);
    options.optimizer.sharding.zero = stage;
    options.cuda_graph = graph;
    options.val_every = options.save_every = 1;
    options.folder = testing::shared_dir() / fmt::format("{}-{}", ranks->size(), stage);
    Bookkeeper model, saved;
    const StepMetrics last = Trainer(model, model.counting, data, &data, options, ranks).run().value();
    EXPECT_NEAR(last.named.at("inputs"), 7, 1e-5);
    EXPECT_EQ(model.steps.item(), 4);
    EXPECT_EQ(model.inputs.item(), 28);
    load_buffers(saved, read_run(options.folder));
    EXPECT_EQ(saved.inputs.item(), 28);
    EXPECT_NEAR(saved.weight.item(), 1 - 4 * 0.125 * 7 / 3, 1e-6);
  }
}

WG_DEVICE_SUITE(StepHook);

TEST_P(StepHook, RunsOnceAStepOnWholeSumsBeforeTheCheckpoint) {
  if (!testing::is_rank()) check_hook(dist::Communicator::alone(device()));
  testing::on_ranks(3, device(), check_hook);
}

TEST_P(StepHook, ChangesNoBufferFromSumsThatAreNotFinite) {
  Bookkeeper model;
  model.to(device());
  for (const float input : {2.0F, HUGE_VALF, 3.0F}) {
    const NoGrad as_a_layer_may;
    model.counting({.inputs = Tensor::full({1}, input, DType::fp32, device())});
    optim::after_step(model, *dist::Communicator::alone(device()));
  }
  EXPECT_EQ(model.steps.item(), 2);
  EXPECT_EQ(model.inputs.item(), 5);
}

TEST(UnequalBuffers, AreNamedAtASave) {
  testing::on_ranks(2, {}, [](const Ranks& ranks) {
    for (const bool differ : {false, true}) {
      const testing::CapturedLog log;
      Bookkeeper model;
      Options options = plain_sgd(3, 2);
      options.save_every = 1;
      options.folder = testing::shared_dir() / fmt::to_string(differ);
      options.on_step = [&](const StepMetrics&) { kernels::fill(model.inputs, differ ? ranks->rank() : 0); };
      const data::TensorDataset data = losses_of({{1}});
      Trainer(model, model.counting, data, nullptr, options, ranks).run();
      EXPECT_EQ(log.count("the buffer 'inputs' differs between ranks 0 and 1"), differ && ranks->rank() == 0);
    }
  });
}

}  // namespace
}  // namespace wg::train
