// The commands on the examples with experts and with state.
#include <algorithm>

#include <widegrad/core/safetensors.h>
#include <widegrad/optim/saved_state.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

struct ExpertsShop : Workshop {
  Exit own(const Words& words) const { return run(words, {.example = "mixture_of_experts"}); }
  /// Six steps with balancing by a bias.
  Exit balance(const std::string& out, const Words& more) const {
    return own(training(out) +
               Words{"--model", "experts-tiny", "--set", "balance=bias", "width=16", "experts=4",
                     "shared_hidden=16", "--seq-len", "8", "--batch", "6", "--steps", "6", "--precision",
                     "fp32"} +
               more);
  }
  std::vector<float> bias(const std::string& out) const {
    return optim::load_weights(path() / out).at("blocks.1.mlp.router.bias").to_vector();
  }
  void expect_alike(const std::string& out, const std::string& expected) const {
    const auto got = metrics(out), wanted = metrics(expected);
    ASSERT_EQ(got.size(), wanted.size());
    for (size_t i = 0; i < got.size(); ++i) {
      EXPECT_NEAR(got[i].loss, wanted[i].loss, 1e-4) << out;
      EXPECT_NEAR(got[i].named.at("balance"), wanted[i].named.at("balance"), 1e-4) << out;
    }
    const auto mine = bias(out), theirs = bias(expected);
    for (size_t i = 0; i < mine.size(); ++i) EXPECT_NEAR(mine[i], theirs[i], 1e-4) << out;
    EXPECT_GT(std::ranges::max(mine), 1e-3);
  }
};

TEST(ExpertsCommands, ABiasIsTheSameOnAnyLayoutAndResumesExactly) {
  const ExpertsShop shop;
  ASSERT_TRUE(exited(shop.balance("one", {}), 0));
  for (const auto& [out, layout] : std::map<std::string, Words>{
           {"parts", {"--micro-batch", "4", "--recompute"}},
           {"two", {"--ranks", "2", "--micro-batch", "1", "--zero", "2"}},
           {"three", {"--ranks", "3", "--zero", "3", "--recompute", "activations"}}}) {
    ASSERT_TRUE(exited(shop.balance(out, layout), 0));
    shop.expect_alike(out, "one");
  }
  ASSERT_TRUE(exited(shop.balance("resumed", {"--stop-after", "3"}), 0));
  ASSERT_TRUE(
      exited(shop.own({"train", "--out", "resumed", "--device", "cpu", "--threads", "1"}), 0, {"at step 3"}));
  EXPECT_EQ(shop.history("resumed"), shop.history("one"));
  EXPECT_EQ(shop.state("resumed"), shop.state("one"));
  EXPECT_EQ(shop.bias("resumed"), shop.bias("one"));
  EXPECT_TRUE(
      exited(shop.balance("graph", {"--cuda-graph"}), 2, {"blocks.0.mlp.routed.up", "the host reads"}));
}

TEST(ExpertsCommands, MuonAndFp8TakeTheStacks) {
  const ExpertsShop shop;
  ASSERT_TRUE(exited(shop.balance("one", {"--optimizer", "muon"}), 0));
  ASSERT_TRUE(exited(shop.balance("two", {"--optimizer", "muon", "--ranks", "2", "--zero", "3"}), 0));
  shop.expect_alike("two", "one");
  const optim::StateHeader header = optim::SavedState(shop / "one/checkpoints/step-00000006").header();
  for (const dist::ParameterSpec& each : header.parameters) {
    if (each.name.find(".mlp.") == std::string::npos) continue;
    EXPECT_EQ(header.rule_of(each).name, each.name.ends_with("router.weight") ? "adamw" : "muon")
        << each.name;
  }

  const Exit fp8 = shop.balance("fp8", {"--optimizer", "muon", "--precision", "fp8"});
  ASSERT_TRUE(exited(fp8, 0));
  EXPECT_EQ(fp8.err.find("warning"), std::string::npos) << fp8.err;
  EXPECT_NEAR(shop.metrics("fp8").back().loss, shop.metrics("one").back().loss, 0.05);
}

TEST(ExpertsCommands, AnAdapterHasEachExpertAndTheBiasThatItLearnedWith) {
  const ExpertsShop shop;
  ASSERT_TRUE(exited(shop.balance("base", {}), 0));
  const Words tune = {"--model", "base",    "--lora-rank", "2",     "--precision",
                      "fp32",    "--steps", "4",           "--val", "text.txt"};
  ASSERT_TRUE(exited(shop.own(shop.training("tuned") + tune), 0));
  ASSERT_TRUE(exited(shop.own(shop.training("two") + tune + Words{"--ranks", "2", "--zero", "3"}), 0));
  shop.expect_alike("two", "tuned");
  EXPECT_NE(shop.bias("tuned"), shop.bias("base"));
  const Tensor learned = optim::load_weights(shop / "tuned").at("blocks.0.mlp.routed.down.lora_b");
  EXPECT_EQ(learned.shape(), (Shape{4, 16, 2}));
  EXPECT_GT(std::ranges::max(learned.to_vector()), 0);

  const auto loss = [&](const Words& model) {
    return json_output(shop.own(Words{"eval", "--data", "text.txt", "--device", "cpu", "--json"} + model))
        .get<double>("loss");
  };
  const double expected = shop.metrics("tuned").back().val_loss.value_or(0);
  EXPECT_NEAR(loss({"--model", "tuned"}), expected, 1e-5);
  ASSERT_TRUE(exited(shop.own({"export", "tuned", "--out", "adapter", "--adapter-only"}), 0));
  EXPECT_NEAR(loss({"--model", "base", "--adapter", "adapter"}), expected, 1e-5);
  ASSERT_TRUE(
      exited(shop.own({"export", "tuned", "--out", "narrow", "--adapter-only", "--dtype", "bf16"}), 0));
  EXPECT_EQ(SafetensorsReader(shop / "narrow/adapter_model.safetensors")
                .read("base_model.model.blocks.1.mlp.router.bias")
                .to_vector(),
            shop.bias("tuned"));
}

TEST(VerifyCommand, PrintsEachCheck) {
  const Workshop shop;
  const Json result = json_output(shop.run({"verify", "--model", "model", "--device", "cpu", "--json"}));
  EXPECT_TRUE(result.get<bool>("ok"));
  EXPECT_EQ(result["checks"].elements().size(), 7);
  const Exit text =
      shop.run({"verify", "--model", "hybrid-tiny", "--device", "cpu"}, {.example = "stateful_layers"});
  EXPECT_TRUE(exited(text, 0));
  EXPECT_TRUE(text.out.starts_with("cache        passed\ndocuments    passed\n")) << text.out;
  EXPECT_TRUE(exited(shop.run({"verify"}), 2, {"--model"}));
}

}  // namespace
}  // namespace wg::testing
