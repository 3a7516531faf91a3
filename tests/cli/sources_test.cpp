// Mixing, epochs, the held-out tenth, and the tokens that a run keeps in its folder.
#include <csignal>
#include <thread>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/core/file.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

/// Trains the workshop's model on exactly these flags' data, for as long as they say.
Words training_on(const std::string& out, const Words& flags) {
  return Words{"train", "--model", "model", "--out", out, "--device", "cpu", "--threads", "1"} + flags;
}

bool tokenized(const Exit& exit) { return exit.err.find("tokenizing") != std::string::npos; }

std::filesystem::path cache_file(const Workshop& shop, const std::string& extension) {
  for (const auto& entry : std::filesystem::directory_iterator(shop / "run/tokenized")) {
    if (entry.path().extension() == extension) return entry.path();
  }
  return {};
}

TEST(Mix, TheSharesHoldOverAThousandStepsOnOneRankAndOnThree) {
  const Workshop shop;
  // Every target of this source is masked, so a step of one example has a loss of zero just when it is its.
  shop.write("prompts.jsonl", R"({"prompt": ")" + std::string(3000, 'p') + R"(", "completion": "c"})");
  const Words flags = {"--data",      "text.txt", "prompts.jsonl", "--mix", "3",           "1",
                       "--batch",     "1",        "--steps",       "1000",  "--lr",        "0",
                       "--precision", "fp32",     "--save-every",  "0",     "--val-every", "0",
                       "--packing",   "stream"};
  ASSERT_TRUE(exited(shop.run(training_on("one", flags)), 0, {"75% of the examples", "25% of the examples"}));
  ASSERT_TRUE(exited(shop.run(training_on("three", flags + Words{"--ranks", "3"})), 0));
  const std::vector<train::StepMetrics> one = shop.metrics("one"), three = shop.metrics("three");
  ASSERT_EQ(three.size(), 1000);
  EXPECT_EQ(std::ranges::count(one, 0.0, &train::StepMetrics::loss), 250);
  for (size_t i = 0; i < one.size(); ++i) ASSERT_NEAR(three[i].loss, one[i].loss, 1e-5) << i + 1;
}

TEST(Mix, ResumesOnOtherRanksAndOnlyWithItsWeights) {
  const Workshop shop;
  shop.write("other.txt", std::string(300, 'x'));
  shop.write("run.toml", "mix = [2, 1.5]");
  const Words flags = {"--data", "other.txt", "--precision", "fp32", "--config", "run.toml"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--ranks", "3", "--stop-after", "5"}), 0));
  EXPECT_TRUE(exited(shop.train("run", flags + Words{"--mix", "1", "1"}), 2, {"other data", "share was"}));
  ASSERT_TRUE(exited(shop.train("run", flags), 0, {"at step 5"}));
  const std::vector<train::StepMetrics> got = shop.metrics("run"), expected = shop.metrics("whole");
  ASSERT_EQ(got.size(), 12);
  for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i].loss, expected[i].loss, 1e-4) << i + 1;
}

TEST(Mix, MistakesAreNamedAndLeaveNoFolder) {
  const Workshop shop;
  shop.write("bad.jsonl", "{\"text\": \"fine\"}\n{\"text\": 1}\n");
  const std::vector<std::pair<Words, Words>> cases = {
      {{"--mix", "1", "2"}, {"2 weights", "1 path"}},
      {{"--mix", "0"}, {"--mix", "above 0"}},
      {{"--data", "./text.txt", "--mix", "1", "2"}, {"./text.txt", "name it once"}},
      {{"--epochs", "1"}, {"--epochs", "--steps"}},
      {{"--val", "bad.jsonl"}, {"bad.jsonl"}},
      {{"--val", "bad.jsonl", "--ranks", "2"}, {"bad.jsonl"}}};
  for (const auto& [flags, fragments] : cases) {
    EXPECT_TRUE(exited(shop.train("runs/run", flags), 2, fragments));
    EXPECT_FALSE(exists(shop / "runs")) << flags[0];
  }
}

TEST(Epochs, CountExamplesAlsoWhenTheBatchChanges) {
  const Workshop shop;
  shop.write("a.txt", std::string(81, 'a'));  // ten windows
  const auto steps = [&](const std::string& out, const Words& flags) {
    EXPECT_TRUE(exited(shop.run(training_on(out, Words{"--data", "a.txt", "--val", "text.txt"} + flags)), 0));
    return shop.metrics(out).size();
  };
  EXPECT_EQ(steps("exact", {"--epochs", "1.1", "--batch", "1"}), 11);
  EXPECT_EQ(steps("run", {"--epochs", "2.5", "--batch", "4", "--stop-after", "2"}), 2);
  EXPECT_EQ(steps("run", {"--epochs", "2.5", "--batch", "2"}), 2 + 9);
  EXPECT_EQ(steps("run", {"--epochs", "2.5", "--batch", "2"}), 2 + 9);
  EXPECT_TRUE(
      exited(shop.run(training_on("long", {"--data", "a.txt", "--epochs", "1e30"})), 2, {"--epochs"}));
}

TEST(HeldOut, ASmallSecondSourceIsTrainedOnAndAFileNamedTwiceCountsOnce) {
  const Workshop shop;
  shop.write("small.txt", std::string(50, 's'));
  EXPECT_TRUE(
      exited(shop.train("two", {"--data", "small.txt"}), 0,
             {"source text.txt (text)", "small.txt (text): 45 tokens to train on, 5 to validate on"}));
  ASSERT_TRUE(exited(shop.train("once"), 0));
  ASSERT_TRUE(exited(shop.train("twice", {"--data", "./text.txt"}), 0, {"named more than once"}));
  EXPECT_EQ(shop.history("twice"), shop.history("once"));
}

TEST(HeldOut, ASmallSetTrainsAndEvaluatesWithoutFurtherFlags) {
  const Workshop shop;
  std::string lines;
  for (int i = 0; i < 12; ++i)
    lines += fmt::format("{{\"prompt\": \"{0}?\", \"completion\": \" {0}!\"}}\n", i);
  shop.write("few.jsonl", lines);
  ASSERT_TRUE(exited(shop.run({"train", "--data", "few.jsonl", "--out", "run", "--epochs", "20"}), 0,
                     {"packed 11 records in 6 rows", "validation: 1 record in 1 row"}));
  EXPECT_TRUE(shop.metrics("run").back().val_loss.has_value());
  EXPECT_TRUE(exited(shop.run({"eval", "--model", "run", "--data", "few.jsonl"}), 0));
}

TEST(Tokens, AreMadeOnceAndAgainOnlyIfLostOrDamaged) {
  namespace fs = std::filesystem;
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("whole"), 0));
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "1"}), 0, {"tokenizing"}));
  const auto cache = shop.files("run/tokenized");
  const auto flip = [&](const std::string& extension) {
    std::string bytes = read_file(cache_file(shop, extension));
    bytes[3] ^= 1;
    write_file(cache_file(shop, extension), bytes);
  };
  const std::vector<std::function<void()>> faults = {[&] { fs::remove_all(shop / "run/tokenized"); },
                                                     [&] { fs::remove(cache_file(shop, ".ids")); },
                                                     [&] { fs::resize_file(cache_file(shop, ".ids"), 100); },
                                                     [&] { fs::resize_file(cache_file(shop, ".index"), 0); },
                                                     [&] { flip(".ids"); },
                                                     [&] { flip(".index"); }};
  int step = 1;
  for (const auto& harm : faults) {
    harm();
    ASSERT_TRUE(exited(shop.train("run", {"--stop-after", std::to_string(++step)}), 0, {"tokenizing"}));
    EXPECT_EQ(shop.files("run/tokenized"), cache);
  }
  // The data is moved and touched, and the run is moved too.
  shop.write("elsewhere/copy.txt", read_file(shop / "text.txt"));
  fs::rename(shop / "run", shop / "moved");
  Words command = shop.training("moved");
  *std::ranges::find(command, "text.txt") = "elsewhere";
  const Exit exit = shop.run(command);
  ASSERT_TRUE(exited(exit, 0, {"resumed"}));
  EXPECT_FALSE(tokenized(exit)) << exit.err;
  EXPECT_EQ(shop.history("moved"), shop.history("whole"));
}

TEST(Tokens, DoNotHideAnEditThatKeepsTheSizeAndTheTime) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "1"}), 0));
  const auto time = last_write_time(shop / "text.txt");
  shop.write("text.txt", "X" + read_file(shop / "text.txt").substr(1));
  last_write_time(shop / "text.txt", time);
  EXPECT_TRUE(exited(shop.train("run"), 2, {"other data"}));
}

TEST(Tokens, TheReadingFlagsReachEveryCommandAndAResumeNamesAChange) {
  const Workshop shop;
  std::string lines;
  for (int i = 0; i < 30; ++i) lines += fmt::format(R"({{"text": "aaaaa", "body": "{:010}"}})", i) + "\n";
  shop.write("a.jsonl", lines);
  shop.write("body.toml", "data = ['a.jsonl']\ntext-field = 'body'");
  const Words body = {"--config", "body.toml"};
  const std::string all = "a.jsonl (JSON Lines): 270 tokens to train on, 30 to";
  ASSERT_TRUE(exited(shop.run(training_on("run", body + Words{"--stop-after", "1"})), 0, {all}));
  EXPECT_TRUE(exited(shop.run(training_on("run", {"--data", "a.jsonl", "--text-field", "text"})), 2,
                     {"text-field was body and is now text", "other data"}));
  EXPECT_NE(shop.run(Words{"eval", "--model", "run"} + body).out.find("over 296 tokens"), std::string::npos);
  const Words study = {"study", "--out",   "study", "--steps",   "1",   "--batch",
                       "1",     "--depth", "1",     "--recipes", "fp32"};
  EXPECT_TRUE(exited(shop.run(study + body), 0, {all}));
}

/// Waits until the run has begun to write its tokens. False if the process ends first.
bool starts_tokenizing(const Workshop& shop, Process& process) {
  for (std::error_code missing; process.running(); std::this_thread::yield()) {
    if (!std::filesystem::is_empty(shop / "set/run/tokenized", missing) && !missing) return true;
  }
  return false;
}

TEST(Tokens, AnInterruptionAKillOrAFullDiskLeavesNothingInTheWay) {
  const Workshop shop;
  shop.write("set/long.txt", std::string(16 << 20, 'a'));
  const Words command = training_on("set/run", {"--data", "set", "--steps", "1", "--val-tokens", "8"});
  EXPECT_TRUE(exited(shop.run(command, {.file_size_limit = 1 << 20}), 1, {"set/run/tokenized/", "written"}));
  EXPECT_FALSE(exists(shop / "set/run"));
  for (const int signal : {SIGINT, SIGKILL}) {
    Process process(shop.path(), command);
    ASSERT_TRUE(starts_tokenizing(shop, process));
    process.send(SIGSTOP);
    EXPECT_TRUE(exited(shop.run(command), 2, {"in use"}));
    process.send(signal);
    process.send(SIGCONT);
    process.wait();
    if (signal == SIGKILL || !exists(shop / "set/run")) continue;
    // The signal came so late that the tokens were whole.
    for (const auto& file : shop.files("set/run/tokenized")) EXPECT_FALSE(file.first.starts_with('.'));
    std::filesystem::remove_all(shop / "set/run");
  }
  const Exit exit = shop.run(command);
  EXPECT_TRUE(exited(exit, 0, {"source set (text): 16,777,207 tokens"}));
  EXPECT_EQ(shop.files("set/run/tokenized").size(), 2);
  // As a shell's set/* names them.
  EXPECT_TRUE(exited(shop.run(training_on("set/run", {"--data", "set/long.txt", "set/run", "--steps", "1"})),
                     0, {"nothing to do"}));
}

TEST(Rules, ARunOfLaterRulesIsRefused) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "1", "--format", "text"}), 0));
  train::Checkpoint checkpoint = train::open_newest_checkpoint(shop / "run");
  EXPECT_EQ(checkpoint.manifest.settings["format"], "text");
  EXPECT_EQ(std::exchange(checkpoint.manifest.settings["data-rules"], "99"), "3");
  write_file(checkpoint.folder / "manifest.json", to_json(checkpoint.manifest));
  EXPECT_TRUE(exited(shop.train("run"), 2, {"version 99", "newer"}));
}

}  // namespace
}  // namespace wg::testing
