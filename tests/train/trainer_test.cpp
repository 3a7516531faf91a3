#include <atomic>
#include <cmath>
#include <semaphore>
#include <thread>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/model_facts.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/ops.h>

#include "tests/support/ranks.h"
#include "tests/support/testing.h"
#include "tests/train/fixtures.h"

namespace wg::train {
namespace {

using testing::CapturedLog;
using testing::on_ranks;
using testing::refuses;

WG_DEVICE_SUITE(Training);

TEST_P(Training, TheLossIsTheMeanOverTargetsInAnyLayout) {
  const auto check = [](const Ranks& ranks) {
    for (const int64_t masked_rows : {0, 2}) {
      std::vector<std::vector<float>> rows = {{4}, {1, 1, 1}};
      rows.resize(2 + masked_rows);
      const data::TensorDataset data = losses_of(rows);
      for (const int64_t micro_batch : {0, 1}) {
        Scaler model;
        Trainer trainer(model, model.loss, data, &data, plain_sgd(1, data.size(), micro_batch), ranks);
        const StepMetrics step = trainer.run().value_or(StepMetrics{});
        EXPECT_EQ(step.loss, 1.75);
        EXPECT_EQ(step.grad_norm, 1.75);
        EXPECT_EQ(model.w.item(), 1 - 0.125 * 1.75);
        EXPECT_EQ(step.val_loss, 1.75 * (1 - 0.125 * 1.75));
      }
    }
  };
  if (!testing::is_rank()) check(dist::Communicator::alone(device()));
  on_ranks(3, device(), check);
}

TEST_P(Training, AFullyMaskedStepWarnsAndChangesNothing) {
  const data::TensorDataset data = losses_of({{}, {}});
  Scaler model;
  const CapturedLog log;
  Trainer trainer(model, model.loss, data, nullptr, plain_sgd(1, 2), dist::Communicator::alone(device()));
  const StepMetrics step = trainer.run().value_or(StepMetrics{.loss = -1});
  EXPECT_EQ(step.loss, 0);
  EXPECT_EQ(step.grad_norm, 0);
  EXPECT_FALSE(step.skipped);
  EXPECT_EQ(model.w.item(), 1);
  EXPECT_EQ(log.count("every target is masked"), 1);
}

TEST_P(Training, AnInfinityOnOneRankSkipsTheStepOnAll) {
  on_ranks(2, device(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}, {1}});
    Scaler model;
    int calls = 0;
    const auto loss = [&](const data::Batch& batch) {
      return model.loss(batch) * (++calls == 2 && ranks->rank() == 1 ? INFINITY : 1.0F);
    };
    Options options = plain_sgd(3, 2);
    options.folder = testing::shared_dir() / "run";
    Trainer(model, loss, data, nullptr, options, ranks).run();
    EXPECT_EQ(model.w.item(), 1 - 2 * 0.125);
    const std::vector<StepMetrics> steps = read_metrics(options.folder);
    ASSERT_EQ(steps.size(), 3);
    EXPECT_EQ((std::vector{steps[0].skipped, steps[1].skipped, steps[2].skipped}),
              (std::vector{false, true, false}));
    EXPECT_TRUE(std::isnan(steps[1].loss));
    EXPECT_EQ(steps[2].loss, 1 - 0.125);
  });
}

TEST_P(Training, OneRankCanStopAllAndTheRunGoesOnLater) {
  on_ranks(2, device(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}, {1}});
    Scaler model;
    std::optional<Trainer> trainer;
    Options options = plain_sgd(8, 2);
    // Only rank 1 has a callback, so the ranks read their results at different times.
    if (ranks->rank() == 1) {
      options.on_step = [&](const StepMetrics& step) {
        EXPECT_EQ(model.w.item(), 1 - 0.125 * double(step.step));
        if (step.step == 2) trainer->request_stop();
      };
    }
    trainer.emplace(model, model.loss, data, nullptr, options, ranks).run();
    EXPECT_EQ(trainer->step(), 4);
    trainer->run();
    EXPECT_EQ(trainer->step(), 8);
    EXPECT_EQ(model.w.item(), 0);
    EXPECT_FALSE(trainer->run());
  });
}

TEST(Trainer, AnEpochVisitsEachExampleOnceAcrossAChangeOfBatch) {
  std::vector<std::vector<float>> rows(10);
  for (int i = 0; i < 10; ++i) rows[i] = {float(1 << i)};
  const data::TensorDataset data = losses_of(rows);
  const testing::ScratchDir folder;
  double seen = 0;
  for (const auto& [steps, batch] : {std::pair{2, 2}, {4, 3}}) {
    Scaler model;
    Options options = plain_sgd(steps, batch, 2);
    options.folder = folder.path();
    options.on_step = [&](const StepMetrics& step) { seen += step.grad_norm * double(options.batch); };
    Trainer(model, model.loss, data, nullptr, options).run();
  }
  EXPECT_NEAR(seen, 1023, 1e-3);
}

TEST(Trainer, StopsAtOnceWhenItsCallbackAsksAndSaves) {
  const data::TensorDataset data = losses_of({{1}});
  const testing::ScratchDir folder;
  Options options = plain_sgd(8, 1);
  options.folder = folder.path();
  Scaler model, other;
  std::optional<Trainer> trainer;
  options.on_step = [&](const StepMetrics& step) {
    if (step.step == 3) trainer->request_stop();
  };
  trainer.emplace(model, model.loss, data, nullptr, options).run();
  EXPECT_EQ(trainer.emplace(other, other.loss, data, nullptr, options).step(), 3);
  EXPECT_EQ(other.w.item(), 1 - 3 * 0.125);
}

TEST(Trainer, RefusesRanksWithDifferentData) {
  on_ranks(2, Device::cpu(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}, {float(ranks->rank())}});
    Scaler model;
    EXPECT_TRUE(refuses([&] { Trainer(model, model.loss, data, nullptr, plain_sgd(1, 2), ranks).run(); },
                        {"same settings and data", "rank 1"}));
  });
}

TEST(Trainer, RefusesWhatItCannotTrain) {
  const data::TensorDataset data = losses_of({{1}});
  Scaler model;
  const auto unsummed = [&](const data::Batch& batch) { return Variable(batch.inputs) * model.w; };
  EXPECT_TRUE(
      refuses([&] { Trainer(model, unsummed, data, nullptr, plain_sgd(1, 1)).run(); }, {"[1, 3]", "sum"}));
  EXPECT_TRUE(refuses([&] { Trainer(model, model.loss, data, nullptr, plain_sgd(1, 0)).run(); }, {"batch"}));
  EXPECT_TRUE(refuses([&] { Trainer(model, LossFunction(), data, nullptr, plain_sgd(1, 1)).run(); },
                      {"loss function"}));
}

TEST(Evaluate, ACapTakesEvenlySpacedExamples) {
  std::vector<std::vector<float>> rows(9);
  for (int i = 0; i < 9; ++i) rows[i] = {float(i)};
  Scaler model;
  const Evaluation result = evaluate(model, model.loss, losses_of(rows), *dist::Communicator::alone(),
                                     {.micro_batch = 2, .max_examples = 3});
  EXPECT_EQ(result.loss, (0 + 3 + 6) / 3.0);
  EXPECT_EQ(result.targets, 3);
}

TEST(Trainer, ReportsNoValidationLossOverNoTargets) {
  const data::TensorDataset data = losses_of({{1}}), masked = losses_of({{}});
  Scaler model;
  const CapturedLog log;
  const StepMetrics step =
      Trainer(model, model.loss, data, &masked, plain_sgd(1, 1)).run().value_or(StepMetrics{});
  EXPECT_EQ(step.step, 1);
  EXPECT_FALSE(step.val_loss);
  EXPECT_EQ(log.count("every validation target is masked"), 1);
}

/// Reads so many examples, and then none.
struct FailingData : data::TensorDataset {
  explicit FailingData(int reads) : TensorDataset(losses_of({{1}, {1}})), left(reads) {}
  void read(int64_t index, const Tensor& input, const Tensor& target) const override {
    WG_REQUIRE(left-- > 0, "the data has changed");
    TensorDataset::read(index, input, target);
  }
  data::Fingerprint fingerprint() const override { return {}; }
  mutable std::atomic<int> left;
};

TEST_P(Training, DataThatFailsCostsNoFinishedStep) {
  const testing::ScratchDir dir;
  const FailingData data(3);
  Scaler model;
  Options options = plain_sgd(9, 1);
  options.folder = dir / "run";
  Trainer trainer(model, model.loss, data, nullptr, options, dist::Communicator::alone(device()));
  EXPECT_TRUE(refuses([&] { trainer.run(); }, {"the data has changed"}));
  EXPECT_EQ(checkpoint_steps(options.folder), std::vector<int64_t>{3});
  EXPECT_EQ(read_metrics(options.folder).size(), 3);
}

TEST_P(Training, ValidationThatFailsOnOneRankStillSavesOnAll) {
  on_ranks(2, device(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}, {1}});
    const FailingData validation(ranks->rank() == 0 ? 100 : 0);
    Scaler model;
    Options options = plain_sgd(9, 2);
    options.folder = testing::shared_dir() / "run";
    options.val_every = 4;
    Trainer trainer(model, model.loss, data, &validation, options, ranks);
    EXPECT_TRUE(refuses([&] { trainer.run(); }, {"the data has changed"}));
    EXPECT_EQ(checkpoint_steps(options.folder), std::vector<int64_t>{4});
  });
}

TEST(Trainer, ALastValidationThatFailedIsRunAgain) {
  const testing::ScratchDir dir;
  const data::TensorDataset data = losses_of({{1}});
  Options options = plain_sgd(2, 1);
  options.folder = dir / "run";
  const auto run = [&](int reads) {
    const FailingData validation(reads);
    Scaler model;
    Trainer(model, model.loss, data, &validation, options).run();
  };
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_TRUE(refuses([&] { run(0); }, {"the data has changed"}));
  run(2);
  run(0);
  const std::vector<StepMetrics> steps = read_metrics(options.folder);
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[1].loss, 0.875);
  EXPECT_EQ(steps[1].val_loss, 0.75);
}

TEST_P(Training, DataThatFailsOnOneRankCostsNoFinishedStepOnAny) {
  on_ranks(2, device(), [](const Ranks& ranks) {
    for (const int readable : {0, 1, 2, 5, 8}) {
      const FailingData data(ranks->rank() == 0 ? 100 : readable);
      Scaler model;
      Options options = plain_sgd(9, 2);
      options.folder = testing::shared_dir() / std::to_string(readable);
      Trainer trainer(model, model.loss, data, nullptr, options, ranks);
      EXPECT_TRUE(refuses([&] { trainer.run(); }, {"the data has changed"}));
      EXPECT_EQ(checkpoint_steps(options.folder), std::vector<int64_t>(readable > 0 ? 1 : 0, readable));
      EXPECT_EQ(model.w.item(), 1 - 0.125 * readable);
    }
  });
}

TEST(Trainer, OnOneRankDataMayWaitForTheStepBefore) {
  struct Waiting : FailingData {
    Waiting() : FailingData(100) {}
    void read(int64_t index, const Tensor& input, const Tensor& target) const override {
      WG_REQUIRE(allowed.try_acquire_for(std::chrono::seconds(20)), "the step before never ended");
      FailingData::read(index, input, target);
    }
    mutable std::counting_semaphore<> allowed{1};
  } const data;
  Scaler model;
  Options options = plain_sgd(4, 1);
  options.on_step = [&](const StepMetrics& /*step*/) { data.allowed.release(); };
  Trainer(model, model.loss, data, nullptr, options).run();
  EXPECT_EQ(model.w.item(), 0.5);
}

TEST(Trainer, TheSpeedCountsTheWaitForData) {
  struct Slow : FailingData {
    Slow() : FailingData(100) {}
    int64_t target_count(int64_t index) const override {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      return FailingData::target_count(index);
    }
  } const data;
  Scaler model;
  Options options = plain_sgd(3, 1);
  // A slow machine only lowers the speed.
  options.on_step = [&](const StepMetrics& step) { EXPECT_LE(step.tokens_per_s, 3 / 0.010); };
  Trainer(model, model.loss, data, nullptr, options).run();
}

TEST(Trainer, AFactThatIsRecordedOnlyNowHasItsDefaultInEarlierRuns) {
  const testing::ScratchDir dir;
  const data::TensorDataset data = losses_of({{1}});
  Options options = plain_sgd(1, 1);
  options.folder = dir / "run";
  const auto run = [&] {
    Scaler model;
    Trainer trainer(model, model.loss, data, nullptr, options);
    trainer.run();
  };
  options.model_facts = gpt_facts({});
  options.model_facts["gpt.variant"] = "a program's own";
  run();
  options.default_facts = {{"window", "0"}};
  options.model_facts["window"] = "64";
  EXPECT_TRUE(refuses(run, {"window was 0 and is now 64"}));
  options.model_facts["window"] = "0";
  EXPECT_NO_THROW(run());
}

}  // namespace
}  // namespace wg::train
