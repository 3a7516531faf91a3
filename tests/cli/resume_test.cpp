// Stopping a run, in every way, and going on from there.
#include <csignal>
#include <random>
#include <thread>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/core/file.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(Resuming);

TEST_P(Resuming, IsBitIdenticalToAnUnbrokenRun) {
  const Workshop shop(device());
  const Words others = {"bf16-master", "bf16-kahan", "fp16-master"};
  for (const std::string& recipe : Words{"bf16-stochastic"} + (device().is_cpu() ? others : Words{})) {
    const Words flags = {"--precision", recipe,      "--steps", "20",          "--warmup",
                         "10",          "--dropout", "0.1",     "--val-every", "15"};
    const std::string whole = recipe + "-whole";
    ASSERT_TRUE(exited(shop.train(whole, flags), 0));
    ASSERT_TRUE(
        exited(shop.train(recipe, flags + Words{"--stop-after", "7"}), 0, {"stopped at step 7 of 20"}));
    ASSERT_EQ(shop.metrics(recipe).size(), 7);
    ASSERT_TRUE(exited(shop.train(recipe, flags), 0, {"resumed", "at step 7"}));
    EXPECT_EQ(shop.history(recipe), shop.history(whole));
    EXPECT_EQ(shop.state(recipe), shop.state(whole));
  }
}

TEST(Resume, FollowsTheSameCurveOnTwoThenThreeThenOneRank) {
  const Workshop shop;
  const Words flags = {"--precision", "fp32", "--dropout", "0.1"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--ranks", "2", "--stop-after", "4"}), 0));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--ranks", "3", "--stop-after", "8"}), 0,
                     {"ranks was 2 and is now 3"}));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--ranks", "1"}), 0, {"ranks was 3 and is now 1"}));
  const std::vector<train::StepMetrics> got = shop.metrics("run"), expected = shop.metrics("whole");
  ASSERT_EQ(got.size(), 12);
  for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i].loss, expected[i].loss, 1e-4) << i + 1;
}

TEST(Resume, KeepsEveryBitOnTwoThenThreeThenOneRank) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--ranks", "2", "--stop-after", "3"}), 0));
  std::map<std::string, std::string> before = shop.state("run");
  // A step with these settings changes no weight or moment, so the next checkpoint holds what was loaded.
  const Words idle = {"--lr",           "0",      "--beta1", "0.999999999999", "--beta2",
                      "0.999999999999", "--clip", "1e-30"};
  for (const auto& [ranks, step] : {std::pair{"3", "4"}, {"1", "5"}}) {
    ASSERT_TRUE(exited(shop.train("run", idle + Words{"--ranks", ranks, "--stop-after", step}), 0));
    std::map<std::string, std::string> after = shop.state("run");
    EXPECT_NE(after["counters"], before["counters"]);
    before["counters"] = after["counters"];
    EXPECT_EQ(after, before) << ranks << " ranks";
  }
}

TEST(Resume, FiftyKillsLoseOnlyTheStepsSinceTheLastCheckpoint) {
  const Workshop shop;
  const Words flags = {"--steps", "1000000",      "--warmup", "10",     "--dropout",
                       "0.1",     "--save-every", "1",        "--keep", "1"};
  std::mt19937 random(1);
  int64_t saved = 0;
  for (int kill = 0; kill < 50; ++kill) {
    Process process(shop.path(), shop.training("run") + flags);
    // One kill in five falls during start-up, and the others around a save.
    const bool early = kill % 5 == 0;
    if (!early) {
      ASSERT_TRUE(shop.reaches(process, "run", saved + 3)) << process.wait().err;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (early ? 40000 : 8000)));
    process.send(SIGKILL);
    const Exit exit = process.wait();
    ASSERT_TRUE(exited(exit, -SIGKILL));
    ASSERT_EQ(exit.err.find("damaged"), std::string::npos) << exit.err;
    if (!exists(shop / "run/metrics.jsonl")) continue;
    const std::vector<int64_t> steps = train::checkpoint_steps(shop / "run");
    const int64_t newest = steps.empty() ? 0 : steps[0], recorded = std::ssize(shop.metrics("run"));
    ASSERT_GE(newest, saved);
    // One step may be being saved while the next is taken.
    ASSERT_TRUE(recorded >= newest && recorded <= newest + 2) << recorded << " against " << newest;
    saved = newest;
  }
  const Words end = {"--stop-after", std::to_string(saved + 2)};
  ASSERT_TRUE(exited(shop.train("run", flags + end), 0));
  ASSERT_TRUE(exited(shop.train("whole", flags + end), 0));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
  EXPECT_EQ(shop.files("run/checkpoints"), shop.files("whole/checkpoints"));
}

TEST(Resume, SignalsSaveAndStopOnAllRanks) {
  const Workshop shop;
  for (const std::string ranks : {"1", "2"}) {
    const Words flags = {"--steps", "1000000", "--save-every", "0", "--val-every", "0", "--ranks", ranks};
    int64_t done = 0;
    for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGHUP}) {
      Process process(shop.path(), shop.training(ranks) + flags);
      ASSERT_TRUE(shop.reaches(process, ranks, done + 2));
      process.send(signal);
      process.send(signal);
      ASSERT_TRUE(exited(process.wait(), 0, {"stopped at step"})) << signal;
      done = std::ssize(shop.metrics(ranks));
      EXPECT_EQ(train::checkpoint_steps(shop / ranks).at(0), done);
    }
    ASSERT_TRUE(exited(shop.train(ranks + "-whole", flags + Words{"--stop-after", std::to_string(done)}), 0));
    EXPECT_EQ(shop.history(ranks), shop.history(ranks + "-whole"));
    EXPECT_EQ(shop.state(ranks), shop.state(ranks + "-whole"));
  }
}

TEST(Resume, AFinishedRunIsLeftAloneUntilItGetsMoreSteps) {
  const Workshop shop;
  const Exit first = shop.train("run", {"--json"});
  const auto files = shop.files("run");
  const Exit again = shop.train("run", {"--json"});
  EXPECT_TRUE(exited(again, 0, {"nothing to do", "--steps"}));
  EXPECT_EQ(again.out, first.out);
  EXPECT_TRUE(exited(shop.train("run", {"--steps", "3"}), 0, {"nothing to do"}));
  EXPECT_EQ(shop.files("run"), files);

  const Words more = {"--steps", "14", "--batch", "2"};
  EXPECT_TRUE(exited(shop.train("run", more), 0, {"steps was 12 and is now 14", "batch was 5 and is now 2"}));
  EXPECT_EQ(shop.metrics("run").size(), 14);
  EXPECT_EQ(train::open_checkpoint(train::checkpoint_folder(shop / "run", 14)).manifest.position,
            12 * 5 + 2 * 2);
}

TEST(Resume, AnotherModelOrOtherDataIsRefusedByName) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "2"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "trained"}), 0));
  shop.write("more.txt", "Some more text.");
  const auto files = shop.files("run");
  const std::vector<std::pair<Words, Words>> cases = {
      {{"--model", "tiny", "--seq-len", "8"}, {"another model", "layers was 1 and is now 2"}},
      {{"--model", "trained", "--tokenizer", "bytes"}, {"another model", "initial_weights was random"}},
      {{"--seq-len", "4"}, {"other data", "was 8 and is now 4"}},
      {{"--data", "more.txt"}, {"other data", "tokens was"}},
      {{"--seed", "1"}, {"seed was 0 and is now 1"}},
      {{"--precision", "fp32", "--ranks", "2"}, {"precision was bf16-master and is now fp32"}},
      {{"--optimizer", "sgd"}, {"optimizer was adamw and is now sgd"}},
  };
  for (const auto& [flags, fragments] : cases)
    EXPECT_TRUE(exited(shop.train("run", flags), 2, fragments)) << flags[0];

  std::string text = read_file(shop / "text.txt");
  text[500] ^= 1;
  shop.write("text.txt", text);
  EXPECT_TRUE(exited(shop.train("run"), 2, {"other data", "checksum was"}));
  EXPECT_EQ(shop.files("run"), files);
}

TEST(Resume, AFineTuneGoesOnWithoutTheModelThatItStartedFrom) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("base", {"--stop-after", "2"}), 0));
  ASSERT_TRUE(exited(shop.train("whole", {"--model", "base"}), 0));
  ASSERT_TRUE(exited(shop.train("run", {"--model", "base", "--stop-after", "5"}), 0));
  ASSERT_TRUE(exited(shop.train("base"), 0));
  EXPECT_TRUE(exited(shop.train("run", {"--model", "base"}), 2, {"initial_weights", "name the run itself"}));

  Words own = shop.training("run") + Words{"--model", "run"};
  const auto rate = std::ranges::find(own, "--lr");
  own.erase(rate, rate + 2);
  ASSERT_TRUE(exited(shop.run(own), 0, {"at step 5"}));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
  EXPECT_EQ(shop.state("run"), shop.state("whole"));
}

TEST(Resume, ARunMayLieInsideTheFolderOfItsData) {
  const Workshop shop;
  const Words command = {"train", "--data", ".", "--model", "model", "--out", "run", "--steps", "2"};
  ASSERT_TRUE(exited(shop.run(command + Words{"--stop-after", "1"}), 0));
  EXPECT_TRUE(exited(shop.run(command), 0, {"resumed"}));
}

}  // namespace
}  // namespace wg::testing
