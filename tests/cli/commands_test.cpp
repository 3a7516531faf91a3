// What the commands print, and how one's output feeds another.
#include <cmath>

#include <widegrad/core/file.h>
#include <widegrad/core/json.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

TEST(Commands, TrainingLearnsAndRecordsEveryStep) {
  const Workshop shop;
  const Words flags = {"--steps",       "60", "--warmup",  "4",     "--val-every", "25", "--diagnostics",
                       "--peak-tflops", "1",  "--profile", "--json"};
  const Exit exit = shop.train("run", flags);
  EXPECT_TRUE(exited(exit, 0, {"device cpu", "attention", "ms/step"}));
  EXPECT_EQ(json_output(exit).get<int>("step"), 60);
  const std::vector<train::StepMetrics> steps = shop.metrics("run");
  ASSERT_EQ(steps.size(), 60);
  for (int i = 1; i <= 60; ++i) {
    const train::StepMetrics& step = steps[i - 1];
    EXPECT_EQ(step.step, i);
    EXPECT_EQ(step.val_loss.has_value(), i % 25 == 0 || i == 60) << i;
    EXPECT_LT(step.lost_updates.value_or(1), 0.1) << i;
    EXPECT_GT(step.mfu.value_or(0), 0);
  }
  EXPECT_NEAR(steps[0].loss, std::log(256), 0.1);
  EXPECT_EQ(steps[1].lr, 0.005);
  EXPECT_LT(steps.back().val_loss.value_or(9), 2.5);
}

TEST(Commands, EvalCoversEachWindowOnceAndRepeatsValidation) {
  const Workshop shop;
  shop.write("val.txt", read_file(shop / "text.txt").substr(0, 8 * 11 + 5));
  ASSERT_TRUE(exited(shop.train("run", {"--val", "val.txt"}), 0));
  const Words eval = {"eval",     "--model", "run",       "--data", "val.txt",
                      "--device", "cpu",     "--threads", "1",      "--json"};
  const Json own = json_output(shop.run(eval + Words{"--micro-batch", "5"}));
  EXPECT_EQ(own.get<double>("loss"), shop.metrics("run").back().val_loss);
  EXPECT_DOUBLE_EQ(own.get<double>("perplexity"), std::exp(own.get<double>("loss")));
  EXPECT_EQ(own.get<int>("tokens"), 88);

  const Json one = json_output(shop.run(eval + Words{"--precision", "fp32"}));
  const Json three = json_output(shop.run(eval + Words{"--precision", "fp32", "--ranks", "3"}));
  EXPECT_NEAR(three.get<double>("loss"), one.get<double>("loss"), 1e-5);
  EXPECT_EQ(three.get<int>("tokens"), 88);
  EXPECT_TRUE(exited(shop.run(eval + Words{"--seq-len", "9"}), 2, {"--seq-len"}));
  EXPECT_TRUE(exited(shop.run(eval + Words{"--model", "model"}), 2, {"model", "no weights"}));
}

TEST(Commands, ARunIsSelfContainedAndItsExportIsTheSameModel) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("first", {"--steps", "40"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "first", "--out", "base"}), 0));
  // The export brings a tokenizer.json, so this run has one to keep.
  ASSERT_TRUE(exited(shop.train("tuned", {"--model", "base", "--steps", "2", "--lr", "1e-4"}), 0));
  EXPECT_LT(shop.metrics("tuned")[0].loss, 3);
  std::filesystem::remove_all(shop / "base");
  std::filesystem::rename(shop / "tuned", shop / "moved é");
  ASSERT_TRUE(exited(shop.run({"export", "moved é", "--out", "final"}), 0));

  for (const Words& command : {Words{"sample", "--prompt", "3 times", "--tokens", "30", "--seed", "5"},
                               Words{"eval", "--data", "text.txt", "--precision", "fp32", "--json"}}) {
    const Exit from_run = shop.run(command + Words{"--model", "moved é"});
    EXPECT_TRUE(exited(from_run, 0));
    EXPECT_EQ(shop.run(command + Words{"--model", "final"}).out, from_run.out);
  }
  EXPECT_TRUE(exited(shop.run({"export", "first", "--out", "moved é"}), 2, {"is a run"}));
  std::filesystem::remove_all(shop / "moved é/tokenizer");
  EXPECT_TRUE(exited(shop.run({"sample", "--model", "moved é"}), 2, {"tokenizer", "missing"}));
}

TEST(Commands, SamplingFollowsItsFlags) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--steps", "40"}), 0));
  const Words sample = {"sample", "--model", "run", "--prompt", "2 ti", "--tokens", "40"};
  const Json json = json_output(shop.run(sample + Words{"--json"}));
  EXPECT_EQ(json["ids"].elements().size(), 40);
  const std::string text = shop.run(sample).out, greedy = shop.run(sample + Words{"--temperature", "0"}).out;
  EXPECT_EQ(text, fmt::format("2 ti{}\n", json.get<std::string>("text")));
  EXPECT_NE(shop.run(sample + Words{"--seed", "1"}).out, text);
  EXPECT_NE(greedy, text);
  EXPECT_EQ(shop.run(sample + Words{"--top-k", "1"}).out, greedy);
  EXPECT_EQ(shop.run(sample + Words{"--top-p", "0.0001"}).out, greedy);
  EXPECT_TRUE(exited(shop.run(sample + Words{"--prompt", ""}), 0));
  EXPECT_TRUE(exited(shop.run(sample, {.closed_output = true}), 1, {"standard output"}));
  EXPECT_TRUE(exited(shop.run(sample + Words{"--model", "gpt2"}), 2, {"gpt2", "no such folder"}));
}

TEST(Commands, InspectDescribesRunsModelsAndData) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--steps", "1", "--ranks", "2", "--master", "split"}), 0));
  const Json run = json_output(shop.run({"inspect", "run", "--json"}));
  const Json model = json_output(shop.run({"inspect", "model", "--json"}));
  EXPECT_EQ(run.get<int>("parameters"), 256 * 16 + 8 * 16 + 12 * 16 * 16 + 13 * 16 + 2 * 16);
  EXPECT_EQ(model.get<int>("parameters"), run.get<int>("parameters"));
  EXPECT_FALSE(model.get<bool>("weights"));
  const Json first = run["tensors"].elements().at(0);
  EXPECT_EQ(first.get<std::string>("name"), "token_embedding.weight");
  EXPECT_EQ(first.get<std::string>("dtype"), "bf16");
  EXPECT_EQ(first.get<std::string>("grad_dtype"), "fp32");
  EXPECT_EQ(first.get<std::string>("master"), "split");
  EXPECT_NE(first["ranks"].dump(), run["tensors"].elements().back()["ranks"].dump());
  EXPECT_NE(shop.run({"inspect", "run"}).out.find("blocks.0.mlp.up.weight"), std::string::npos);
  EXPECT_EQ(json_output(shop.run({"inspect", "text.txt", "--json"})).get<uint64_t>("tokens"),
            file_size(shop / "text.txt"));
  EXPECT_TRUE(exited(shop.run({"inspect", "missing"}), 2, {"missing"}));
}

TEST(Commands, PlanGivesEachRecipesBytes) {
  const Workshop shop;
  const Words plan = {"plan", "--model", "gpt2", "--json"};
  const std::vector<std::pair<Words, double>> cases = {
      {{}, 18},
      {{"--ranks", "8"}, 6 + 12.0 / 8},
      {{"--precision", "bf16-kahan", "--ranks", "4"}, 4 + 6.0 / 4},
      {{"--grad-dtype", "bf16", "--master", "none"}, 12},
      {{"--precision", "fp32", "--optimizer", "sgd"}, 12}};
  for (const auto& [flags, bytes] : cases) {
    const Json json = json_output(shop.run(plan + flags));
    EXPECT_EQ(json.get<int64_t>("parameters"), 124'439'808);
    EXPECT_NEAR(json.get<double>("state_bytes_per_parameter"), bytes, 0.01);
  }
}

}  // namespace
}  // namespace wg::testing
