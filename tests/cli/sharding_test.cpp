// --zero, --offload, --optimizer muon and --memory.
#include "tests/cli/program.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(ShardedRun);

/// Its "model" is a Llama with more blocks than stay gathered.
struct DeepShop : Workshop {
  explicit DeepShop(Device device) : Workshop(device) {
    write("model/config.json", R"({"model_type": "llama", "vocab_size": 256, "max_position_embeddings": 4,
        "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 1,
        "tie_word_embeddings": true})");
  }

  void expect_curves(const std::string& got, const std::string& expected) const {
    const std::vector<train::StepMetrics> a = metrics(got), b = metrics(expected);
    ASSERT_EQ(a.size(), 3) << got;
    for (size_t i = 0; i < a.size(); ++i) {
      EXPECT_NEAR(a[i].loss, b.at(i).loss, 1e-4) << got << ", step " << i + 1;
      EXPECT_NEAR(a[i].grad_norm, b[i].grad_norm, 1e-4) << got << ", step " << i + 1;
    }
    EXPECT_NEAR(a.back().val_loss.value_or(-1), b.back().val_loss.value_or(0), 1e-4) << got;
  }
};

const Words kShortRun = {"--precision", "fp32",    "--dropout", "0.2",          "--batch",
                         "3",           "--steps", "3",         "--val-tokens", "12"};

TEST_P(ShardedRun, EveryStageAgreesWithOneRankWithDropoutOn) {
  const DeepShop shop(device());
  ASSERT_TRUE(exited(shop.train("whole", kShortRun), 0));
  // Two ranks have unlike numbers of micro-batches, and of four one has no examples.
  std::vector<Words> layouts = {
      {"--zero", "3", "--ranks", "2", "--micro-batch", "1", "--offload", "--recompute", "--cuda-graph"},
      {"--zero", "2", "--ranks", "4"},
      {"--zero", "3", "--ranks", "2", "--recompute", "activations"}};
  if (device().is_cpu())
    layouts.insert(layouts.end(),
                   {{"--zero", "3"}, {"--zero", "3", "--ranks", "4"}, {"--zero", "2", "--ranks", "3"}});
  for (size_t i = 0; i < layouts.size(); ++i) {
    const Exit exit = shop.train(std::to_string(i), kShortRun + layouts[i]);
    ASSERT_TRUE(exited(exit, 0));
    EXPECT_EQ(exit.err.find("more than once"), std::string::npos) << exit.err;
    shop.expect_curves(std::to_string(i), "whole");
  }
}

TEST(ShardedCommands, MuonAndLoraResumeAtOtherStagesAndAreEvaluatedInShards) {
  const DeepShop shop({});
  const Words third = {"--zero", "3", "--ranks", "3"},
              muon = kShortRun + Words{"--optimizer", "muon", "--lr", "0.001"};
  ASSERT_TRUE(exited(shop.train("whole", muon), 0));
  ASSERT_TRUE(exited(shop.train("run", muon + third + Words{"--stop-after", "1"}), 0));
  EXPECT_TRUE(
      exited(shop.train("run", kShortRun + Words{"--optimizer", "adamw"}), 2, {"optimizer was adamw+muon"}));
  ASSERT_TRUE(exited(shop.train("run", muon + Words{"--zero", "2", "--ranks", "2"}), 0, {"at step 1"}));
  shop.expect_curves("run", "whole");

  const Words lora = kShortRun + Words{"--model", "run", "--lora-rank", "2"};
  ASSERT_TRUE(exited(shop.train("adapter", lora), 0));
  ASSERT_TRUE(exited(shop.train("sharded", lora + third + Words{"--stop-after", "2"}), 0));
  ASSERT_TRUE(exited(shop.train("sharded", lora), 0, {"at step 2"}));
  shop.expect_curves("sharded", "adapter");

  const Words eval = {"eval", "--model",  "sharded", "--data",    "text.txt", "--micro-batch",
                      "41",   "--device", "cpu",     "--threads", "1",        "--json"};
  EXPECT_NEAR(json_output(shop.run(eval + third)).get<double>("loss"),
              json_output(shop.run(eval)).get<double>("loss"), 1e-5);
  EXPECT_TRUE(exited(shop.run(eval + Words{"--offload"}), 2, {"--zero 3"}));
  EXPECT_TRUE(exited(shop.train("bad", {"--zero", "4"}), 2, {"--zero"}));
}

TEST(ShardedCommands, OtherProgramsModelsNeedNoChange) {
  for (const auto& [program, preset] :
       {std::pair{"custom_model", "modern-tiny"}, {"mixture_of_experts", "experts-tiny"}}) {
    const DeepShop shop({});
    const Words flags = kShortRun + Words{"--model", preset, "--seq-len",     "8", "--dropout", "0",
                                          "--ranks", "2",    "--micro-batch", "1"};
    ASSERT_TRUE(exited(shop.run(shop.training("first") + flags, {.example = program}), 0));
    const Exit third = shop.run(shop.training("third") + flags + Words{"--zero", "3"}, {.example = program});
    ASSERT_TRUE(exited(third, 0));
    EXPECT_EQ(third.err.find("more than once"), std::string::npos) << third.err;
    shop.expect_curves("third", "first");
  }
}

TEST(ShardedCommands, PlanSaysWhatFits) {
  const Workshop shop;
  shop.write("8b/config.json", kLlama8BConfig);
  const Words command = {"plan", "--model", "8b", "--seq-len", "2048", "--json"};
  const auto plan = [&](const Words& flags) { return json_output(shop.run(command + flags)); };
  const Json unfit = plan({"--memory", "16GiB"});
  EXPECT_FALSE(unfit.get<bool>("fits"));
  EXPECT_EQ(unfit.get<std::string>("suggestion"), "--zero 3 --recompute --offload");
  EXPECT_EQ(unfit.get<std::string>("device"), "cpu");
  const Exit advice = shop.run({"plan", "--model", "8b", "--seq-len", "2048", "--memory", "16GiB"});
  EXPECT_NE(advice.out.find("That pins 134.6"), std::string::npos) << advice.out;  // 18 bytes x 8.03 billion
  EXPECT_TRUE(exited(shop.run(command + Words{"--memory", ""}), 2, {"--memory"}));
  const Json fit = plan({"--memory", "16GiB", "--zero", "3", "--recompute", "--offload"});
  EXPECT_TRUE(fit.get<bool>("fits"));
  EXPECT_NEAR(fit.get<double>("host_bytes") / fit.get<double>("parameters"), 18, 1e-3);
  EXPECT_EQ(plan({"--memory", "48GB", "--ranks", "8", "--device", "cuda"}).get<std::string>("suggestion"),
            "--zero 2");
  EXPECT_FALSE(plan({"--memory", "1GiB"}).has("suggestion"));
  EXPECT_TRUE(exited(shop.run(command + Words{"--memory", "24 cards"}), 2, {"such as 24GiB"}));
}

}  // namespace
}  // namespace wg::testing
