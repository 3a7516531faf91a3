// Saving in the background, and which checkpoints stay.
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/train/loss_watch.h>
#include <widegrad/kernels/copy.h>

#include "tests/support/ranks.h"
#include "tests/support/testing.h"
#include "tests/train/fixtures.h"

namespace wg::train {
namespace {

using Steps = std::vector<int64_t>;

WG_DEVICE_SUITE(Saving);

TEST_P(Saving, TrainingGoesOnWhileASaveWaitsAndTheCheckpointIsOfItsOwnStep) {
  testing::on_ranks(2, device(), [](const Ranks& ranks) {
    const std::filesystem::path run = testing::shared_dir();
    Scaler model;
    model.to(ranks->device());
    optim::Optimizer optimizer(model.parameters(), optim::sgd(), {.recipe = optim::parse_recipe("fp32")},
                               ranks);
    const Tensor buffer = Tensor::full({}, 7, DType::fp32, ranks->device());
    std::promise<void> gate;
    CheckpointWriter writer(run, *ranks);
    writer.start({{.step = 1}, {}, {{"count", buffer}}, [&] { gate.get_future().wait(); }}, optimizer, true);

    optimizer.backward(sum(model.w));
    optimizer.step(0.5);
    kernels::fill(buffer, 8);
    EXPECT_EQ(writer.advance(false), std::nullopt);
    EXPECT_EQ(checkpoint_steps(run), Steps());
    ranks->all_gather_text("", "looking");
    gate.set_value();
    EXPECT_EQ(writer.advance(true), 1);
    EXPECT_EQ(writer.advance(true), std::nullopt);
    const OpenCheckpoint saved = open_newest_checkpoint(run);
    EXPECT_EQ(saved.state.weight("w").item(), 1);
    EXPECT_EQ(saved.buffers.read().at("count").item(), 7);
    EXPECT_EQ(optimizer.precise_weight("w").item(), 0.5);
  });
}

TEST_P(Saving, InTheBackgroundItWritesTheSameFiles) {
  testing::on_ranks(2, device(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}, {2}});
    const auto files_of = [&](bool background) {
      Scaler model;
      Options options = plain_sgd(7, 2);
      options.folder = testing::shared_dir() / fmt::to_string(background);
      options.save_every = 2;
      options.keep = 0;
      options.saves_in_background = background;
      Trainer(model, model.loss, data, nullptr, options, ranks).run();
      EXPECT_EQ(checkpoint_steps(options.folder), (Steps{7, 6, 4, 2}));
      std::string manifests;
      for (const int64_t step : checkpoint_steps(options.folder))
        manifests += to_json(open_checkpoint(checkpoint_folder(options.folder, step)).manifest);
      return manifests;
    };
    const std::string waited = files_of(false);
    EXPECT_EQ(files_of(true), waited);
  });
}

TEST_P(Saving, AWriteThatFailsOnOneRankStopsAllByName) {
  testing::on_ranks(2, device(), [](const Ranks& ranks) {
    Scaler model;
    Options options = plain_sgd(100'000, 2);
    options.folder = testing::shared_dir() / "run";
    options.save_every = 2;
    options.on_step = [&](const StepMetrics& step) {
      if (step.step == 3)
        create_directories(options.folder / "checkpoints/step-00000004.partial/rank-00001.safetensors");
    };
    const data::TensorDataset data = losses_of({{1}, {2}});
    Trainer trainer(model, model.loss, data, nullptr, options, ranks);
    EXPECT_TRUE(
        testing::refuses([&] { trainer.run(); }, {"could not save step 4", "rank-00001", "from step 2"}));
    EXPECT_LE(trainer.step(), 6);
    EXPECT_EQ(checkpoint_steps(options.folder), Steps{2});
  });
}

TEST(Retention, TheBestCheckpointOutlastsAResume) {
  const testing::ScratchDir dir;
  Scaler model;
  // Step s leaves w at 1 - s / 8, and validation likes 5 / 8 best.
  const auto loss = [&](const data::Batch& b) {
    return model.is_training() ? model.loss(b) : sum(pow(model.w - 0.625F, 2));
  };
  const data::TensorDataset data = losses_of({{1}});
  Options options = plain_sgd(8, 1);
  options.folder = dir / "run";
  options.save_every = options.val_every = options.keep = 1;
  options.validates_first = true;
  for (const int64_t stop : {5, 8}) {
    options.stop_after = stop;
    Trainer(model, loss, data, &data, options).run();
    EXPECT_EQ(checkpoint_steps(options.folder), (Steps{stop, 3}));
  }
  EXPECT_EQ(best_checkpoint(options.folder).value().step, 3);
  EXPECT_EQ(read_metrics(options.folder).at(0).initial_val_loss, 0.375 * 0.375);
  EXPECT_EQ(read_metrics(options.folder).at(1).initial_val_loss, std::nullopt);
}

/// Takes `count` more steps at that loss, each through a checkpoint's facts.
void take(LossWatch& watch, int64_t& step, int64_t count, double loss) {
  for (int64_t i = 0; i < count; ++i) {
    watch.add(++step, loss);
    watch = LossWatch(watch.facts());
  }
}

TEST(LossWatch, TellsABlowUpFromAnEasyStartAndFromASpike) {
  LossWatch watch;
  int64_t step = 0;
  take(watch, step, 1, 0.05);
  take(watch, step, 19, 2.5);
  take(watch, step, 40, 1);
  take(watch, step, 2, 500);
  EXPECT_FALSE(watch.blown_up());
  take(watch, step, 15, 1);
  take(watch, step, 3, 6);
  EXPECT_FALSE(watch.blown_up());
  take(watch, step, 20, 1);
  EXPECT_EQ(watch.sound_step(), 0);

  take(watch, step, 9, 40);
  take(watch, step, 1, 1);
  EXPECT_TRUE(watch.blown_up());
  EXPECT_EQ(watch.sound_step(), 99);
  // Under the limit is not yet back where it was.
  take(watch, step, 50, 3);
  EXPECT_FALSE(watch.blown_up());
  EXPECT_EQ(watch.sound_step(), 99);
  take(watch, step, 20, 1);
  EXPECT_EQ(watch.sound_step(), 0);
}

}  // namespace
}  // namespace wg::train
