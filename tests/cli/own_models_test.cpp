// The commands on models that another program defines.
#include <widegrad/apps/data/token_dataset.h>
#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/apps/train/model_facts.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/file.h>
#include <widegrad/nn/gpt.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

TEST(OwnArchitecture, HasEveryCommand) {
  const Workshop shop;
  const auto own = [&](const Words& words) { return shop.run(words, {.example = "custom_model"}); };
  const Words preset = {"--model", "modern-tiny", "--seq-len", "24", "--precision", "fp32"};
  ASSERT_TRUE(exited(own(shop.training("whole") + preset), 0));
  ASSERT_TRUE(exited(own(shop.training("run") + preset + Words{"--ranks", "2", "--stop-after", "6"}), 0));
  ASSERT_TRUE(exited(own(shop.training("run") + preset + Words{"--recompute"}), 0, {"at step 6"}));
  const train::StepMetrics last = shop.metrics("run").back();
  EXPECT_NEAR(last.loss, shop.metrics("whole").back().loss, 1e-3);

  ASSERT_TRUE(
      exited(own(shop.training("tuned") + Words{"--model", "run", "--val", "text.txt", "--steps", "1"}), 0));
  EXPECT_NEAR(
      json_output(own({"eval", "--model", "tuned", "--data", "text.txt", "--device", "cpu", "--json"}))
          .get<double>("loss"),
      shop.metrics("tuned").back().val_loss.value_or(0), 1e-6);
  const Words greedy = {"sample",        "--model", "run",      "--prompt", "3 times 4 is 12.",
                        "--temperature", "0",       "--tokens", "30",       "--json"};
  EXPECT_EQ(json_output(own(greedy)).dump(), json_output(own(greedy + Words{"--no-cache"})).dump());
  const Json inspected = json_output(own({"inspect", "run", "--json"}));
  EXPECT_EQ(inspected["model"].get<std::string>("architecture.name"), "modern");
  EXPECT_EQ(json_output(own({"plan", "--model", "run", "--json"})).get<int64_t>("parameters"),
            inspected.get<int64_t>("parameters"));
  const Exit report = own({"report", "run", "whole", "--out", "page.html"});
  EXPECT_TRUE(exited(report, 0));
  EXPECT_EQ(report.err.find("no sample"), std::string::npos) << report.err;

  EXPECT_TRUE(exited(own({"plan", "--bogus"}), 2, {"See custom_model plan --help"}));
  EXPECT_TRUE(exited(own({"export", "run", "--out", "exported"}), 2, {"'modern'", "no mapping"}));
  EXPECT_TRUE(exited(own(shop.training("dropped") + preset + Words{"--dropout", "0.1"}), 2,
                     {"'modern' has no dropout"}));
  for (const Words& words :
       {Words{"eval", "--model", "run", "--data", "text.txt"}, Words{"sample", "--model", "run"},
        Words{"export", "run", "--out", "exported"}, Words{"plan", "--model", "run"}}) {
    EXPECT_TRUE(exited(shop.run(words), 2, {"no architecture 'modern'"}));
  }
  EXPECT_TRUE(exited(shop.train("run"), 2, {"was modern and is now gpt"}));
  EXPECT_FALSE(std::filesystem::exists(shop / "exported"));
}

TEST(OwnArchitecture, LogsItsMetricsAlikeOnAnyLayout) {
  const Workshop shop;
  const auto balance = [&](const std::string& out, const Words& layout) {
    const Words preset = {"--model", "experts-tiny", "--seq-len", "16",    "--precision",
                          "fp32",    "--steps",      "2",         "--json"};
    return json_output(shop.run(shop.training(out) + preset + Words{"--lr", "1e-4"} + layout,
                                {.example = "mixture_of_experts"}))
        .get<double>("balance");
  };
  const double alone = balance("one", {});
  EXPECT_NEAR(alone, 1, 0.5);
  EXPECT_NEAR(balance("two", {"--ranks", "2", "--micro-batch", "2", "--recompute"}), alone, 1e-4);
}

/// It has the standard layer's parameters, and other mathematics.
struct ReluSquared : nn::Layer {
  explicit ReluSquared(int64_t width)
      : up(add_module<nn::Linear>("up", width, 4 * width)),
        down(add_module<nn::Linear>("down", 4 * width, width)) {}
  Variable forward(const Variable& x) override { return down(pow(relu(up(x)), 2)); }
  nn::Linear &up, &down;
};

TEST(OwnLayers, AreNeverReadBackAsTheStandardOnes) {
  const Workshop shop;
  const nn::GptConfig config = {.vocab_size = 256, .context_length = 8, .layers = 1, .width = 16, .heads = 2};
  const auto data = data::TokenDataset::from_text(read_file(shop / "text.txt"), {.seq_len = 8});
  const auto train_to = [&](const char* run, bool custom, int64_t steps) {
    nn::Gpt model(config, {.make_mlp = [=](const nn::GptConfig& c, int64_t /*block*/) {
                    return custom ? std::make_unique<ReluSquared>(c.width) : nullptr;
                  }});
    const auto loss = [&](const data::Batch& batch) {
      return model.loss(batch.inputs, batch.targets, Reduction::sum);
    };
    const train::Options options{.schedule = {.steps = steps},
                                 .folder = shop / run,
                                 .model_facts = train::gpt_facts(config),
                                 .verbose = false};
    return train::Trainer(model, loss, data, &data, options).run().value().val_loss.value();
  };
  const double standard = train_to("standard", false, 3);
  EXPECT_NEAR(json_output(shop.run({"eval", "--model", "standard", "--data", "text.txt", "--device", "cpu",
                                    "--json"}))
                  .get<double>("loss"),
              standard, 1e-6);
  EXPECT_EQ(train::load_model(shop / "standard")->vocab_size(), 256);

  train_to("custom", true, 3);
  const auto expect_refusals = [&] {
    EXPECT_TRUE(exited(shop.run({"eval", "--model", "custom", "--data", "text.txt"}), 2, {"blocks.0.mlp"}));
    EXPECT_TRUE(exited(shop.run({"export", "custom", "--out", "exported"}), 2, {"blocks.0.mlp"}));
    EXPECT_TRUE(refuses([&] { train_to("custom", false, 9); }, {"was blocks.0.mlp and is now none"}));
  };
  expect_refusals();

  // A run from before these facts resumes, and has them from then on.
  train::Manifest manifest = train::open_newest_checkpoint(shop / "custom").manifest;
  ASSERT_EQ(
      std::erase_if(manifest.model, [](const auto& fact) { return fact.first.starts_with("architecture."); }),
      2);
  write_file(train::checkpoint_folder(shop / "custom", 3) / "manifest.json", to_json(manifest));
  train_to("custom", true, 4);
  expect_refusals();
}

}  // namespace
}  // namespace wg::testing
