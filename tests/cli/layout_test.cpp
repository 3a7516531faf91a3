// Results do not depend on how a step is laid out over ranks, micro-batches and graphs.
#include <thread>

#include <widegrad/core/json.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(Layouts);

void expect_same_curves(const Workshop& shop, const std::string& got, const std::string& expected) {
  const std::vector<train::StepMetrics> a = shop.metrics(got), b = shop.metrics(expected);
  ASSERT_EQ(a.size(), b.size()) << got;
  for (size_t i = 0; i < a.size(); ++i) {
    EXPECT_NEAR(a[i].loss, b[i].loss, 1e-4) << got << ", step " << i + 1;
    EXPECT_NEAR(a[i].grad_norm, b[i].grad_norm, 1e-4) << got << ", step " << i + 1;
  }
  EXPECT_NEAR(a.back().val_loss.value_or(-1), b.back().val_loss.value_or(0), 1e-4) << got;
}

TEST_P(Layouts, RanksAndMicroBatchesAgreeWithDropoutOn) {
  const Workshop shop(device());
  const Words common = {"--precision", "fp32", "--dropout", "0.2", "--batch", "7"};
  ASSERT_TRUE(exited(shop.train("whole", common), 0));
  ASSERT_EQ(shop.metrics("whole").size(), 12);
  std::vector<std::pair<int, int>> layouts = {{1, 3}, {2, 3}, {3, 2}};
  if (device().is_cpu()) layouts.insert(layouts.end(), {{1, 1}, {4, 1}});
  for (const auto& [ranks, micro_batch] : layouts) {
    const std::string out = fmt::format("{}x{}", ranks, micro_batch);
    const Words layout = {"--ranks", std::to_string(ranks), "--micro-batch", std::to_string(micro_batch)};
    ASSERT_TRUE(exited(shop.train(out, common + layout), 0));
    expect_same_curves(shop, out, "whole");
  }
}

TEST(Dropout, ChangesTheGradientAndSurvivesRecomputation) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("off"), 0));
  ASSERT_TRUE(exited(shop.train("on", {"--dropout", "0.2"}), 0));
  ASSERT_TRUE(exited(shop.train("recomputed", {"--dropout", "0.2", "--recompute"}), 0));
  EXPECT_GT(std::abs(shop.metrics("on")[0].grad_norm - shop.metrics("off")[0].grad_norm), 1e-3);
  EXPECT_EQ(shop.history("recomputed"), shop.history("on"));
}

TEST(RecomputeFlag, TakesALevelOrWhatASwitchTakes) {
  const Workshop shop;
  const auto activations = [&](const Words& flags) {
    const Exit exit =
        shop.run(Words{"plan", "--model", "small", "--micro-batch", "8"} + flags + Words{"--json"});
    return Json::parse(exit.out, "the plan").get<int64_t>("activations_bytes");
  };
  const int64_t none = activations({}), some = activations({"--recompute", "activations"}),
                all = activations({"--recompute"});
  EXPECT_LT(some, 0.75 * none);
  EXPECT_LT(all, 0.75 * some);
  EXPECT_EQ(activations({"--recompute", "blocks"}), all);
  EXPECT_EQ(activations({"--recompute=true"}), all);
  EXPECT_EQ(activations({"--recompute=activations", "--recompute"}), all);
  EXPECT_EQ(activations({"--recompute", "--recompute=false"}), none);
  EXPECT_TRUE(exited(shop.run({"plan", "--model", "small", "--recompute", "activation"}), 2,
                     {"Did you mean activations"}));
}

TEST_P(Layouts, ARankMayGetNoExamples) {
  const Workshop shop(device());
  const Words common = {"--precision", "fp32",     "--batch",      "2", "--steps", "4",
                        "--val",       "text.txt", "--val-tokens", "16"};
  ASSERT_TRUE(exited(shop.train("one", common), 0, {"validation is capped at 2 of"}));
  ASSERT_TRUE(exited(shop.train("three", common + Words{"--ranks", "3", "--cuda-graph"}), 0));
  expect_same_curves(shop, "three", "one");
}

TEST_P(Layouts, AGraphRepeatsThePlainRunExactly) {
  if (device().is_cpu()) GTEST_SKIP() << "graphs need a GPU";
  const Workshop shop(device());
  for (const std::string ranks : {"1", "2"}) {
    const Words common = {"--precision",
                          "bf16-stochastic",
                          "--dropout",
                          "0.2",
                          "--micro-batch",
                          "2",
                          "--steps",
                          "7",
                          "--val-every",
                          "3",
                          "--save-every",
                          "4",
                          "--recompute",
                          "--ranks",
                          ranks};
    ASSERT_TRUE(exited(shop.train("plain" + ranks, common), 0));
    ASSERT_TRUE(exited(shop.train("graph" + ranks, common + Words{"--cuda-graph"}), 0));
    EXPECT_EQ(shop.history("graph" + ranks), shop.history("plain" + ranks));
    EXPECT_EQ(shop.state("graph" + ranks), shop.state("plain" + ranks));
  }
}

TEST_P(Layouts, AutotunedChoicesAreSavedWithTheRun) {
  if (device().is_cpu()) GTEST_SKIP() << "tuning needs a GPU";
  const Workshop shop(device());
  const auto tuning = [&](int step) {
    return Json::read(shop / fmt::format("run/checkpoints/step-{:08}/manifest.json", step))
        .get<std::string>("tuning");
  };
  ASSERT_TRUE(exited(shop.train("run", {"--autotune", "--stop-after", "1"}), 0));
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "2"}), 0));
  EXPECT_NE(tuning(1), "");
  EXPECT_EQ(tuning(2), tuning(1));
}

// Rank 1 reaches the run through a link that appears late, as a new folder does on another machine under NFS.
TEST(Ranks, WaitForARunThatTheirMachineDoesNotSeeYet) {
  const Workshop shop;
  const auto start = [&](const std::string& rank, const std::string& out) {
    return Process(shop.path(), shop.training(out),
                   {.variables = {{"RANK", rank}, {"WORLD_SIZE", "2"}, {"WIDEGRAD_RUN_ID", shop.path()}}});
  };
  Process first = start("0", "run"), second = start("1", "seen");
  while (first.running() && !std::filesystem::exists(shop / "run/run.json")) std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  std::filesystem::create_directory_symlink("run", shop / "seen");
  EXPECT_TRUE(exited(second.wait(), 0));
  EXPECT_TRUE(exited(first.wait(), 0));
  EXPECT_EQ(shop.metrics("run").size(), 12);
}

TEST(Ranks, StepsWithOnlyPromptsWarnAndStayFinite) {
  const Workshop shop;
  std::string lines;
  for (int i = 0; i < 4; ++i) {
    lines += "{\"prompt\": \"A prompt that fills several windows of its own:\", \"completion\": \" yes\"}\n";
  }
  shop.write("chat.jsonl", lines);
  const Words common = {"train",     "--data",      "chat.jsonl", "--val",    "text.txt",
                        "--model",   "model",       "--batch",    "3",        "--steps",
                        "8",         "--precision", "fp32",       "--device", "cpu",
                        "--threads", "1",           "--packing",  "stream"};
  ASSERT_TRUE(exited(shop.run(common + Words{"--out", "one"}), 0, {"every target is masked"}));
  ASSERT_TRUE(exited(shop.run(common + Words{"--out", "two", "--ranks", "2", "--micro-batch", "1"}), 0));
  expect_same_curves(shop, "two", "one");
}

TEST(Ranks, ADivergedRunSkipsStepsAndThenFails) {
  const Workshop shop;
  const Words flags = {"--lr", "1e30", "--clip", "0", "--steps", "40", "--warmup", "0", "--ranks", "2"};
  EXPECT_TRUE(exited(shop.train("run", flags), 1, {"in a row"}));
  EXPECT_FALSE(shop.metrics("run").front().skipped);
  EXPECT_TRUE(shop.metrics("run").back().skipped);
}

}  // namespace
}  // namespace wg::testing
