#include <pty.h>
#include <unistd.h>

#include <widegrad/config.h>
#include <widegrad/core/file.h>
#include <widegrad/core/json.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

TEST(Usage, HelpAndVersionGoToStandardOutput) {
  const Workshop shop;
  EXPECT_TRUE(shop.run({"--version"}).out.starts_with("widegrad " WG_VERSION));
  const Exit help = shop.run({"--help"});
  ASSERT_TRUE(exited(help, 0));
  for (const std::string command : {"train", "eval", "sample", "export", "tokenize", "inspect", "plan"}) {
    EXPECT_NE(help.out.find("\n  " + command), std::string::npos) << command;
    const Exit own = shop.run({command, "--help"});
    EXPECT_TRUE(exited(own, 0));
    EXPECT_NE(own.out.find("Examples:\n  widegrad " + command), std::string::npos) << own.out;
  }
  EXPECT_TRUE(exited(shop.run({}), 2, {"Usage"}));
  EXPECT_TRUE(exited(shop.run({"trian"}), 2, {"trian", "Did you mean train?"}));
}

TEST(Usage, BadInputIsNamedAndLeavesNoRun) {
  const Workshop shop;
  shop.write("empty.txt", "");
  shop.write("short.txt", "abc");
  const std::vector<std::pair<Words, Words>> cases = {
      {{"--stpes", "3"}, {"--stpes", "Did you mean --steps?"}},
      {{"--steps", "3", "4"}, {"'4'"}},
      {{"--steps"}, {"--steps"}},
      {{"--out", "--recompute"}, {"--out needs a value"}},
      {{"--out=", "--steps=3"}, {"--out needs a value"}},
      {{"--steps", "0"}, {"--steps", "at least 1"}},
      {{"--steps", "1.5"}, {"--steps", "whole number"}},
      {{"--steps", "99999999999999999999"}, {"--steps", "out of range"}},
      {{"--batch", "-1"}, {"--batch", "at least 1"}},
      {{"--seed", "-1"}, {"--seed"}},
      {{"--lr", "nan"}, {"--lr", "finite"}},
      {{"--lr", "0,001"}, {"--lr", "0,001"}},
      {{"--lr", "1e300"}, {"--lr", "at most 3.4e+38"}},
      {{"--steps", "0x10"}, {"--steps", "plain digits"}},
      {{"--val", ""}, {"--val", "empty"}},
      {{"--val", "x\x1b[31m\nerror: forged"}, {"x\\x1B[31m\\nerror: forged"}},
      {{"--dropout", "1"}, {"--dropout"}},
      {{"--beta2", "1"}, {"beta2"}},
      {{"--schedule", "cosin"}, {"--schedule", "Did you mean cosine?"}},
      {{"--precision", "bf17"}, {"--precision", "bf16-master"}},
      {{"--precision", "fp32", "--master", "split"}, {"--precision", "split"}},
      {{"--device", "tpu"}, {"tpu"}},
      {{"--model", "gpt5"}, {"gpt5", "gpt2-medium"}},
      {{"--seq-len", "9"}, {"--seq-len 9", "8 or less"}},
      {{"--tokenizer", "nowhere"}, {"nowhere"}},
      {{"--val", "missing.txt"}, {"missing.txt"}},
      {{"--val", "empty.txt"}, {"empty.txt", "empty"}},
      {{"--val", "short.txt"}, {"short.txt", "--seq-len"}},
      {{"--val", "missing.txt", "--ranks", "2"}, {"missing.txt"}},
      {{"--cuda-graph", "--profile"}, {"--cuda-graph", "--profile"}},
      {{"--out", "text.txt"}, {"text.txt", "is a file"}},
      {{"--out", "text.txt/run"}, {"text.txt/run"}},
  };
  for (const auto& [flags, fragments] : cases) {
    const Exit exit = shop.train("run", flags);
    EXPECT_TRUE(exited(exit, 2, fragments)) << flags[0];
    EXPECT_EQ(exit.out, "");
    EXPECT_FALSE(exists(shop / "run")) << flags[0];
  }
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run"}), 2, {"--data", "required"}));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run", "--data", "missing.txt"}), 2, {"missing.txt"}));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run", "--data", "empty.txt"}), 2, {"empty.txt", "empty"}));
}

TEST(Usage, AskingForAGpuThatIsNotThereSaysWhy) {
  if (cuda_device_count() > 0) GTEST_SKIP() << "this machine has one";
  EXPECT_TRUE(exited(Workshop().train("run", {"--device", "cuda"}), 2, {cuda_unavailable_reason()}));
}

TEST(Usage, AClosedPipeIsAnErrorAndNotASignal) {
  EXPECT_TRUE(exited(Workshop().run({"--help"}, {.closed_output = true}), 1, {"standard output"}));
}

TEST(Usage, LogLinesDoNotLandInAFileWhenTheStreamsAreClosed) {
  const Workshop shop;
  EXPECT_TRUE(exited(shop.run(shop.training("run"), {.no_streams = true}), 1));
  EXPECT_EQ(std::ranges::count(read_file(shop / "run/metrics.jsonl"), '\n'), 12);
  EXPECT_EQ(shop.metrics("run").size(), 12);
}

TEST(Usage, AStudyRefusesWhatCannotFitAndOutlivesADivergence) {
  const Workshop shop;
  const Words study = {"study", "--data", "text.txt", "--out", "study", "--seq-len", "8", "--json"};
  EXPECT_TRUE(exited(shop.run(study + Words{"--model", "gpt2-xl", "--batch", "16000000"}), 2,
                     {"of memory", "--batch"}));
  const Exit diverged = shop.run(study + Words{"--steps", "30", "--batch", "1", "--depth", "2", "--lr",
                                               "1e30", "--recipes", "fp32", "bf16-master"});
  EXPECT_TRUE(exited(diverged, 0, {"fp32 diverged", "bf16-master diverged"}));
  EXPECT_TRUE(Json::parse(diverged.out, "output")["recipes"]["fp32"]["val_loss"].is_null());
}

TEST(Usage, AModelThatCannotFitIsRefusedWithThePlan) {
  const Workshop shop;
  shop.write("huge/config.json", R"({"model_type": "gpt2", "n_embd": 65536, "n_layer": 40, "n_head": 64})");
  EXPECT_TRUE(
      exited(shop.train("run", {"--model", "huge"}), 2, {"moments", "TiB", "--precision bf16-split"}));
  const Words long_batch = {"--model", "tiny", "--batch", "16000000", "--seq-len", "1000000"};
  EXPECT_TRUE(exited(shop.train("run", long_batch), 2, {"--batch"}));
}

constexpr std::string_view kConfigText = R"(# A comment
data = [
  "text.txt",  # another
]
model = 'model'
out = "run #1"
steps = 1_0
lr = 2e-3
schedule = "constant"
micro_batch = 3
recompute = true
device = "cpu"
threads = 1
)";

TEST(ConfigFile, GivesTheSameRunAsFlagsWhichWinOverIt) {
  const Workshop shop;
  shop.write("run.toml", kConfigText);
  ASSERT_TRUE(exited(shop.run({"train", "--config", "run.toml", "--lr", "0.01", "--batch", "5"}), 0));
  const Words flags = {"--steps", "10", "--schedule", "constant", "--micro-batch", "3", "--recompute"};
  ASSERT_TRUE(exited(shop.train("flags", flags), 0));
  EXPECT_EQ(shop.history("run #1"), shop.history("flags"));
  EXPECT_EQ(shop.metrics("run #1").back().lr, 0.01);
}

TEST(ConfigFile, ReadsAsWindowsSavesIt) {
  const Workshop shop;
  std::string crlf = "\xef\xbb\xbf", utf16 = "\xff\xfe";
  for (const char c : kConfigText) {
    crlf += c == '\n' ? "\r\n" : std::string(1, c);
    utf16 += {c, '\0'};
  }
  for (const auto& [name, bytes] :
       {std::pair{"plain", std::string(kConfigText)}, {"crlf", crlf}, {"utf16", utf16}}) {
    ASSERT_TRUE(exited(shop.run({"train", "--config", shop.write("run.toml", bytes), "--out", name}), 0));
    EXPECT_EQ(shop.history(name), shop.history("plain"));
  }
}

TEST(ConfigFile, MistakesAreNamedWithTheirLine) {
  const Workshop shop;
  const auto nested = [](int depth) {
    std::string key;
    for (int i = 0; i < depth; ++i) key += "a.";
    return key + "b = 1";
  };
  const std::vector<std::pair<std::string, Words>> cases = {
      {nested(5000), {"top level"}},
      {nested(400000), {"dots"}},
      {"seed = 1\nwarmpu = 3", {"line 2", "warmpu", "unknown key", "Did you mean warmup?"}},
      {"[train]\nseed = 1", {"line 1", "top level"}},
      {"seed = 1\nseed = 2", {"line 2"}},
      {"seq-len = 4\nseq_len = 4", {"twice"}},
      {"\nwarmup = 1.5", {"line 2", "whole number"}},
      {"warmup = [1, 2]", {"one value"}},
      {"recompute = \"maybe\"", {"recompute", "maybe"}},
      {"tokenizer = some/path", {"line 1", "TOML"}},
      {"config = \"run.toml\"", {"unknown key"}},
  };
  for (const auto& [text, fragments] : cases) {
    shop.write("run.toml", text);
    EXPECT_TRUE(exited(shop.train("run", {"--config", "run.toml"}), 2, fragments + Words{"run.toml"}))
        << text.substr(0, 40);
  }
  EXPECT_TRUE(exited(shop.train("run", {"--config", "missing.toml"}), 2, {"missing.toml"}));
}

TEST(Usage, NumbersAreDecimalAndNamesMayLookLikeAnything) {
  const Workshop shop;
  // Read through long double, this rate would be one bit off.
  const Words flags = {"--steps", "010", "--lr", "0.002877", "--schedule", "constant"};
  ASSERT_TRUE(exited(shop.train("eval", flags), 0));
  EXPECT_EQ(shop.metrics("eval").size(), 10);
  EXPECT_EQ(shop.metrics("eval").back().lr, 0.002877);
  EXPECT_TRUE(exited(shop.run({"inspect", "eval"}), 0));
  EXPECT_EQ(
      shop.run({"sample", "--model", "eval", "--prompt", "--help", "--tokens", "x", "--tokens", "0"}).out,
      "--help\n");
  std::filesystem::copy(shop / "text.txt", shop / "[x]");
  shop.write("run.toml", "val = ['[x]']");
  EXPECT_TRUE(exited(shop.train("run", {"--config", "run.toml"}), 0));
  shop.write("-a.txt", "b");
  shop.write("train", "a");
  EXPECT_EQ(shop.run({"tokenize", "--json", "train", "--", "-a.txt"}).out, "{\"ids\":[97,98]}\n");
}

TEST(Usage, TheLargestValuesMeanNoLimit) {
  const Workshop shop;
  const std::string most = std::to_string(INT64_MAX);
  ASSERT_TRUE(exited(shop.train("run", {"--micro-batch", most, "--val-tokens", most, "--keep", most}), 0));
  const Words eval = {"eval", "--model", "run", "--data", "text.txt", "--micro-batch"};
  const Exit unlimited = shop.run(eval + Words{most});
  EXPECT_TRUE(exited(unlimited, 0));
  EXPECT_EQ(unlimited.out, shop.run(eval + Words{"1000"}).out);
}

TEST(Usage, AScheduleThatNeverReachesItsRateIsPointedOut) {
  const Workshop shop;
  EXPECT_TRUE(exited(shop.train("a", {"--warmup", "30", "--steps", "10"}), 0,
                     {"never reaches 0.01", "0.00333", "--warmup"}));
  EXPECT_TRUE(exited(shop.train("b", {"--steps", "1"}), 0, {"never reaches 0.01", "0.001", "1 step of"}));
  EXPECT_EQ(shop.train("c").err.find("warning"), std::string::npos);
}

TEST(Usage, ThreadsThatCannotStartAreRefusedByTheirFlag) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "ASan cannot start under a limit on the address space";
#endif
  const Workshop shop;
  const Exit exit =
      shop.run(shop.training("run") + Words{"--threads", "1000"}, {.memory_limit = rlim_t{3} << 30});
  EXPECT_TRUE(exited(exit, 2, {"of 1000 threads", "fewer threads", "ulimit"}));
}

TEST(Usage, ATerminalGetsControlCharactersEscapedAndAPipeTheExactBytes) {
  const Workshop shop;
  const std::string name = "r\x1b[2J\nun";
  const Exit trained = shop.train(name);
  ASSERT_TRUE(exited(trained, 0));
  EXPECT_EQ((trained.out + trained.err).find('\x1b'), std::string::npos);
  EXPECT_TRUE(trained.out.starts_with(R"(r\x1B[2J\nun: step 12)")) << trained.out;

  const Words sample = {"sample", "--model", name, "--prompt", "\x1b[31m", "--tokens", "0"};
  EXPECT_EQ(shop.run(sample).out, "\x1b[31m\n");
  int terminal = -1, other_end = -1;
  ASSERT_EQ(openpty(&terminal, &other_end, nullptr, nullptr, nullptr), 0);
  EXPECT_TRUE(exited(shop.run(sample, {.output = other_end}), 0));
  char shown[64] = {};
  EXPECT_GT(read(terminal, shown, sizeof shown - 1), 0);
  EXPECT_TRUE(std::string_view(shown).starts_with(R"(\x1B[31m)")) << shown;
  close(terminal);
  close(other_end);
}

}  // namespace
}  // namespace wg::testing
