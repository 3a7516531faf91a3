// A run knows its settings, can be branched, and keeps what cannot be made again.
#include <fstream>

#include <sys/stat.h>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/core/file.h>

#include "tests/cli/program.h"
#include "tests/data/samples.h"

namespace wg::testing {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<int64_t>;

std::string sums(int count) {
  std::string lines;
  for (int i = 0; i < count; ++i)
    lines += fmt::format(R"({{"q": "{}+1=", "a": "{}", "text": "no. {}"}})", i, i + 1, i) + "\n";
  return lines;
}

std::string greetings(int count) {
  std::string lines;
  for (int i = 0; i < count; ++i) {
    lines +=
        fmt::format(
            R"({{"messages": [{{"role": "user", "content": "{0}"}}, {{"role": "assistant", "content": "{0}!"}}]}})",
            i) +
        "\n";
  }
  return lines;
}

const Words kFields = {"--data", "sums.jsonl", "--prompt-field", "q", "--completion-field", "a"};

WG_DEVICE_SUITE(Remembering);

TEST_P(Remembering, AResumeAndABranchWithNoFlagsAreTheUnbrokenRun) {
  const Workshop shop(device());
  shop.write("sums.jsonl", sums(60));
  const Words flags =
      kFields + Words{"--mix",      "1",           "2",   "--seed",       "3",        "--dropout",
                      "0.1",        "--schedule",  "wsd", "--optimizer",  "muon",     "--precision",
                      "bf16-kahan", "--ranks",     "2",   "--zero",       "3",        "--micro-batch",
                      "2",          "--val-every", "5",   "--val-tokens", "16",       "--save-every",
                      "3",          "--keep",      "0",   "--set",        "layers=2", "--weight-decay",
                      "0"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("broken", flags + Words{"--stop-after", "4"}), 0));
  fs::remove_all(shop / "model");
  const Exit resumed = shop.run({"train", "--out", "broken"});
  ASSERT_TRUE(exited(resumed, 0, {"2 ranks"}));
  EXPECT_EQ(resumed.err.find("changed"), std::string::npos) << resumed.err;
  EXPECT_EQ(train::checkpoint_steps(shop / "broken"), (Steps{12, 9, 6, 4, 3}));
  const Words branch = {"train", "--from", "whole/checkpoints/step-00000006", "--out", "branch"};
  ASSERT_TRUE(exited(shop.run(branch + Words{"--stop-after", "7"}), 0, {"branched"}));
  ASSERT_TRUE(exited(shop.run(branch), 0, {"resumed"}));
  for (const char* run : {"broken", "branch"}) {
    EXPECT_EQ(shop.history(run), shop.history("whole")) << run;
    EXPECT_EQ(shop.state(run), shop.state("whole")) << run;
  }
}

TEST(Memory, ALoraRunOnChatsGoesOnAfterAMoveWithOrWithoutItsModel) {
  const Workshop shop;
  shop.write("here/chats.jsonl", greetings(40));
  ASSERT_TRUE(exited(shop.train("start", {"--set", "context_length=48", "--steps", "2"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "start", "--out", "here/base"}), 0));
  const Words tune = {"train",         "--model",  "here/base",   "--data",    "here/chats.jsonl",
                      "--chat-format", "chatml",   "--lora-rank", "2",         "--lora-dropout",
                      "0.1",           "--epochs", "0.25",        "--threads", "1",
                      "--out"};
  ASSERT_TRUE(exited(shop.run(tune + Words{"whole"}), 0));
  ASSERT_TRUE(exited(shop.run(tune + Words{"here/run", "--stop-after", "2"}), 0));
  fs::rename(shop / "here", shop / "there");
  ASSERT_TRUE(exited(shop.run({"train", "--out", "there/run", "--stop-after", "4"}), 0));
  ASSERT_TRUE(
      exited(shop.run({"train", "--out", "there/run", "--model", "there/base", "--stop-after", "5"}), 0));
  ASSERT_TRUE(exited(shop.run({"train", "--from", "there/run", "--out", "branch"}), 0));
  EXPECT_GT(shop.history("whole").size(), 5);
  EXPECT_EQ(shop.history("branch"), shop.history("whole"));
  fs::remove(shop / "there/chats.jsonl");
  EXPECT_TRUE(exited(shop.run({"train", "--out", "there/run"}), 2, {"chats.jsonl", "--data"}));
}

TEST(Memory, ARunThatNeverSavedStartsAgainByItselfWithANewId) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run"), 0));
  const Words whole = shop.history("run");
  const auto id = [&] { return json_output(shop.run({"inspect", "run", "--json"})).get<std::string>("id"); };
  const std::string first = id();
  for (int again = 0; again < 2; ++again) {
    fs::remove_all(shop / "run/checkpoints");
    ASSERT_TRUE(exited(
        shop.run(Words{"train", "--out", "run"} + (again == 0 ? Words() : Words{"--data", "text.txt"})), 0,
        {"starts again"}));
  }
  EXPECT_EQ(shop.history("run"), whole);
  EXPECT_EQ(shop.metrics("run/metrics.old.jsonl").size(), 24);
  EXPECT_NE(id(), first);
  EXPECT_TRUE(exited(shop.run({"train", "--out", "new"}), 2, {"--data is required"}));
}

TEST(Memory, AFlagWinsEvenAtItsDefaultAndNeedsAStepToActOn) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run"), 0));
  const auto files = shop.files("run");
  EXPECT_TRUE(
      exited(shop.train("run", {"--lr", "0.02", "--json"}), 2, {"lr was 0.01 and is now 0.02", "--steps"}));
  EXPECT_TRUE(
      exited(shop.run({"train", "--from", "run", "--out", "b", "--lr", "0.02"}), 2, {"no step is left"}));
  EXPECT_FALSE(exists(shop / "b"));
  EXPECT_EQ(shop.files("run").size(), files.size());
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run", "--steps", "13", "--batch", "16"}), 0,
                     {"13 steps of 16 x 8"}));
  EXPECT_TRUE(
      exited(shop.run({"train", "--out", "run", "--steps", "14"}), 0, {"14 steps of 16 x 8", "lr 0.01"}));
}

TEST(Memory, AFieldOfTheRecipeLeavesTheRestOfIt) {
  const Workshop shop;
  ASSERT_TRUE(
      exited(shop.train("run", {"--precision", "fp32", "--moment-dtype", "bf16", "--stop-after", "1"}), 0));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run", "--moment-dtype", "bf16"}), 0, {"at step 1"}));
}

TEST(Branch, CoolsDownOnOtherDataAndOutlivesItsParent) {
  const Workshop shop;
  shop.write("better.txt", std::string(500, 'b'));
  ASSERT_TRUE(exited(shop.train("run", {"--schedule", "constant"}), 0));
  const Words cool = {"train", "--from", "run", "--out", "cool", "--steps", "16"};
  EXPECT_TRUE(exited(shop.run(cool + Words{"--precision", "fp32"}), 2, {"--from", "precision", "--model"}));
  EXPECT_FALSE(exists(shop / "cool"));
  ASSERT_TRUE(exited(shop.run(cool + Words{"--schedule", "wsd", "--decay-fraction", "0.25", "--data",
                                           "better.txt", "--stop-after", "13"}),
                     0, {"other data"}));
  EXPECT_TRUE(exited(shop.run({"train", "--from", "cool", "--out", "run"}), 2, {"is a run already"}));

  // Data that it was not told of may not have changed.
  shop.write("text.txt", std::string(1000, 'x'));
  EXPECT_TRUE(exited(shop.run({"train", "--from", "run", "--out", "b", "--steps", "16"}), 2, {"other data"}));
  fs::remove_all(shop / "run");
  ASSERT_TRUE(exited(shop.run({"train", "--out", "cool"}), 0));
  const auto metrics = shop.metrics("cool");
  ASSERT_EQ(metrics.size(), 16);
  EXPECT_DOUBLE_EQ(metrics[11].lr, 0.01);
  EXPECT_EQ(metrics[11].val_loss, std::nullopt);  // it was of other data, so it cannot be the best
  EXPECT_NEAR(metrics[15].lr, 0.001, 1e-12);
  EXPECT_TRUE(shop.state("cool")["counters"].starts_with("16 20 16 "));
}

TEST(Memory, EvalReadsDataAsTheRunDid) {
  const Workshop shop;
  shop.write("sums.jsonl", sums(30));
  shop.write("other.jsonl", R"({"text": "no question here"})");
  const Words train = {"train", "--model", "model", "--steps", "2", "--out"};
  const auto score = [&](const char* run, const Words& flags) {
    return json_output(shop.run(Words{"eval", "--json", "--model", run} + flags)).dump();
  };
  ASSERT_TRUE(exited(shop.run(train + Words{"fields"} + kFields), 0));
  EXPECT_EQ(score("fields", {"--data", "sums.jsonl"}), score("fields", kFields));
  EXPECT_NE(score("fields", {"--data", "sums.jsonl", "--text-field", "text"}), score("fields", kFields));
  EXPECT_EQ(score("fields", {"--data", "other.jsonl"}),
            score("fields", {"--data", "other.jsonl", "--text-field", "text"}));
  const Words packed = {"--data", "sums.jsonl", "--packing", "records"};
  ASSERT_TRUE(exited(shop.run(train + Words{"packed"} + packed), 0));
  EXPECT_EQ(score("packed", {"--data", "sums.jsonl"}), score("packed", packed));
  EXPECT_NE(score("packed", {"--data", "sums.jsonl", "--packing", "stream"}), score("packed", packed));
}

TEST(BlowUp, FailsTheRunAndKeepsTheCheckpointsFromBefore) {
  const Workshop shop;
  // No checkpoint has a val_loss before the last, so none stays as the best.
  const Words flags = {"--steps", "1000",         "--schedule", "constant",    "--warmup",
                       "0",       "--save-every", "10",         "--val-every", "0"};
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--stop-after", "45"}), 0));
  const Exit blown = shop.run({"train", "--out", "run", "--lr", "30", "--clip", "0", "--weight-decay", "0"});
  ASSERT_TRUE(exited(blown, 1, {"blew up at step 47", "run/checkpoints/step-00000045", "--from"}));
  EXPECT_EQ(train::checkpoint_steps(shop / "run"), (Steps{250, 240, 45, 40}));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run", "--stop-after", "250"}), 1, {"has diverged"}));
  EXPECT_TRUE(exited(
      shop.run({"train", "--from", "run/checkpoints/step-00000045", "--out", "again", "--steps", "60"}), 0));
}

TEST(Best, IsKeptNamedAndTaken) {
  const Workshop shop;
  shop.write("other.txt", "QUITE ANOTHER TEXT, IN CAPITALS, WHICH GETS WORSE AS THE FIRST IS LEARNT");
  const Exit exit = shop.train(
      "run", {"--val", "other.txt", "--val-every", "1", "--save-every", "1", "--keep", "1", "--lr", "0.05"});
  ASSERT_TRUE(exited(exit, 0));
  const auto metrics = shop.metrics("run");
  const train::StepMetrics best = std::ranges::min(metrics, {}, &train::StepMetrics::val_loss);
  ASSERT_LT(best.step, 12);
  EXPECT_EQ(train::checkpoint_steps(shop / "run"), (Steps{12, best.step}));
  EXPECT_NE(exit.out.find(fmt::format("step-{:08} is better", best.step)), std::string::npos) << exit.out;
  EXPECT_NEAR(json_output(shop.run({"eval", "--model", "run", "--best", "--data", "other.txt", "--json"}))
                  .get<double>("loss"),
              best.val_loss.value(), 1e-4);
  EXPECT_NE(
      shop.run({"export", "run", "--best", "--out", "e"}).out.find(fmt::format("at step {} ", best.step)),
      std::string::npos);
  EXPECT_TRUE(
      exited(shop.run({"sample", "--model", "run", "--best", "--tokens", "1"}), 0, {"best checkpoint"}));
  EXPECT_TRUE(exited(shop.run({"sample", "--model", "e", "--best"}), 2, {"--best", "not a run"}));
}

TEST(SmallSet, FromTrainedWeightsGetsThreeEpochsOfManyStepsAndIsValidatedInEach) {
  const Workshop shop;
  shop.write("chats.jsonl", greetings(50));
  ASSERT_TRUE(exited(shop.train("base", {"--set", "context_length=256", "--steps", "1"}), 0,
                     {"from random weights"}));
  const Exit exit = shop.run(
      {"train", "--model", "base", "--data", "chats.jsonl", "--chat-format", "chatml", "--out", "run"});
  ASSERT_TRUE(exited(exit, 0, {"135 steps of 1 x 32 tokens (3 epochs)"}));
  const auto metrics = shop.metrics("run");
  EXPECT_GT(metrics.at(0).initial_val_loss.value(), metrics.back().val_loss.value());
  for (const train::StepMetrics& each : metrics)
    EXPECT_EQ(each.val_loss.has_value(), each.step % 45 == 0) << each.step;
  // A longer chat is still scored whole.
  shop.write(
      "long.jsonl",
      fmt::format(
          R"({{"messages": [{{"role": "user", "content": "?"}}, {{"role": "assistant", "content": "{}"}}]}})",
          std::string(99, 'a')));
  EXPECT_EQ(
      json_output(shop.run({"eval", "--model", "run", "--data", "long.jsonl", "--json"})).get<int>("tokens"),
      100);
}

TEST(SmallSet, OfTextGetsShorterWindowsAndKeepsThemOnAResume) {
  const Workshop shop;
  const Words flags = {"train",    "--data", "text.txt",  "--model", "model", "--set", "context_length=512",
                       "--epochs", "2",      "--threads", "1",       "--out"};
  ASSERT_TRUE(exited(shop.run(flags + Words{"whole"}), 0, {"steps of 1 x 16 tokens (2 epochs)"}));
  ASSERT_TRUE(exited(shop.run(flags + Words{"run", "--stop-after", "9"}), 0));
  ASSERT_TRUE(exited(shop.run(flags + Words{"run"}), 0));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
}

TEST(SmallSet, TheLastClassOfASortedFileIsLearnt) {
  const Workshop shop;
  std::string lines;
  for (int i = 0; i < 100; ++i)
    lines += fmt::format(R"({{"prompt": "{}{}", "completion": "{}"}})", i, i < 91 ? '+' : '-',
                         i < 91 ? 'y' : 'n') +
             "\n";
  shop.write("sorted.jsonl", lines);
  ASSERT_TRUE(exited(shop.run({"train", "--model", "model", "--data", "sorted.jsonl", "--out", "run",
                               "--steps", "150", "--lr", "0.01"}),
                     0));
  EXPECT_EQ(
      shop.run({"sample", "--model", "run", "--prompt", "95-", "--tokens", "1", "--temperature", "0"}).out,
      "95-n\n");
}

TEST(Set, ChangesAShapeWithWhatFollowsFromItAndRefusesToMisfitWeights) {
  const Workshop shop;
  const auto parameters = [&](const Words& model) {
    return json_output(shop.run(Words{"plan", "--json", "--model"} + model)).get<int64_t>("parameters");
  };
  EXPECT_EQ(parameters({"gpt2", "--set", "layers=24", "width=1024", "heads=16"}),
            parameters({"gpt2-medium"}));
  EXPECT_TRUE(
      exited(shop.run({"plan", "--model", "tiny", "--set", "depth=3"}), 2, {"--set", "'depth'", "layers"}));
  EXPECT_TRUE(exited(shop.run({"plan", "--model", "tiny", "--set", "layers"}), 2, {"KEY=VALUE"}));
  ASSERT_TRUE(exited(shop.train("run", {"--set", "positions=rotary"}), 0));
  EXPECT_TRUE(
      exited(shop.train("longer", {"--model", "run", "--set", "context_length=32", "--seq-len", "32"}), 0));
  EXPECT_TRUE(
      exited(shop.train("deeper", {"--model", "run", "--set", "layers=2"}), 2, {"--set", "no longer fit"}));
  shop.write("half/config.json", R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64})");
  EXPECT_TRUE(exited(shop.train("new", {"--model", "half"}), 2, {"intermediate_size", "--set"}));
}

TEST(Privacy, TokensAreNoMoreReadableThanTheirText) {
  const Workshop shop;
  const mode_t before = umask(022);
  fs::permissions(shop / "text.txt", fs::perms::owner_read);
  EXPECT_TRUE(exited(shop.train("run"), 0));
  EXPECT_TRUE(
      exited(shop.run({"tokenize", "text.txt", "--out", "shards/a.bin", "--shard-tokens", "600"}), 0));
  umask(before);
  for (const char* folder : {"run/tokenized", "shards"}) {
    EXPECT_EQ(shop.files(folder).size(), 2);
    for (const auto& file : fs::directory_iterator(shop / folder))
      EXPECT_EQ(file.status().permissions(), fs::perms::owner_read | fs::perms::owner_write) << file;
  }
}

TEST(LargeShard, AnyEditIsRefusedOnAResumeThoughItsTimeIsPutBack) {
  const Workshop shop;
  const fs::path shard = shop.write("a.bin", "");
  fs::resize_file(shard, int64_t{1} << 26);
  const Words train = {"train", "--model", "model", "--data",       "a.bin", "--out",
                       "run",   "--steps", "4",     "--val-tokens", "8",     "--stop-after"};
  ASSERT_TRUE(exited(shop.run(train + Words{"1"}), 0));
  const auto written = fs::last_write_time(shard);
  const auto put = [&](char id) {
    std::fstream(shard, std::ios::in | std::ios::out).seekp(20'000) << id;
    fs::last_write_time(shard, written);
  };
  put(1);
  EXPECT_TRUE(exited(shop.run(train + Words{"2"}), 2, {"other data", "tokens_checksum"}));
  put(0);
  EXPECT_TRUE(exited(shop.run(train + Words{"2"}), 0));
}

TEST(TokenFiles, ARunThatWasNotGivenTheirTokenizerDoesNotPassForOneOnBytes) {
  const Workshop shop;
  shop.write("bpe/tokenizer.json", tokenizer_json({{"i", "s"}}));
  ASSERT_TRUE(exited(shop.run({"tokenize", "text.txt", "--tokenizer", "bpe", "--out", "bpe.bin"}), 0));
  const Words train = {"train", "--vocab-size", "300", "--steps", "1", "--batch",
                       "1",     "--out",        "run", "--data"};
  EXPECT_TRUE(exited(shop.run(train + Words{"text.txt", "bpe.bin"}), 2, {"bpe.bin", "another tokenizer"}));
  ASSERT_TRUE(exited(shop.run(train + Words{"bpe.bin"}), 0));
  EXPECT_TRUE(exited(shop.run({"sample", "--model", "run"}), 2, {"--tokenizer"}));
  EXPECT_TRUE(exited(shop.run({"sample", "--model", "run", "--tokenizer", "bpe", "--tokens", "1"}), 0));
  EXPECT_TRUE(exited(shop.run({"eval", "--model", "run", "--data", "bpe.bin"}), 0));
  EXPECT_TRUE(exited(shop.run({"export", "run", "--out", "e"}), 0, {"no tokenizer files"}));
  EXPECT_FALSE(exists(shop / "e/tokenizer.json"));
}

TEST(Help, HasGroupsKeepsItsExamplesAndKnowsOtherTrainersFlags) {
  const Workshop shop;
  const std::string help = shop.run({"train", "--help"}).out;
  EXPECT_LT(help.find("\nData:"), help.find("  --val PATH"));
  EXPECT_LT(help.find("  --val PATH"), help.find("\nOptimizer:"));
  EXPECT_NE(help.find("\nOptimizer:"), std::string::npos);
  EXPECT_NE(shop.run({"tokenize", "--help"}).out.find("  cat part-*.jsonl.zst | widegrad tokenize"),
            std::string::npos);
  const std::pair<const char*, const char*> misses[] = {{"--batch-size", "--batch?"},
                                                        {"--learning_rate", "--lr?"},
                                                        {"--warmup-steps", "--warmup?"},
                                                        {"--num-train-epochs", "--epochs?"},
                                                        {"--micro-batch-size", "--micro-batch?"}};
  for (const auto& [typed, meant] : misses) EXPECT_TRUE(exited(shop.train("run", {typed, "4"}), 2, {meant}));
}

TEST(Plan, KeepsItsDeviceAndCountsTheCopyThatASaveTakes) {
  const Workshop shop;
  const auto plan = [&](const char* precision) {
    return json_output(
        shop.run({"plan", "--model", "gpt2", "--precision", precision, "--memory", "1500MiB", "--json"},
                 {.variables = {{"CUDA_VISIBLE_DEVICES", ""}}}));
  };
  const Json master = plan("bf16-master"), pure = plan("bf16-pure");
  EXPECT_EQ(master.get<std::string>("device"), "cpu");
  EXPECT_EQ(pure.get<std::string>("device"), "cpu");
  EXPECT_TRUE(pure.get<bool>("fits"));
  EXPECT_NE(master.get<std::string>("suggestion").find("--offload"), std::string::npos);
  EXPECT_NEAR(master.get<double>("saving_bytes") / master.get<double>("parameters"), 14, 0.01);
}

}  // namespace
}  // namespace wg::testing
