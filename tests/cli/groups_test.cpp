// --group, each block's gradient norm, and what audit, study and plan advise.
#include <cmath>

#include <widegrad/core/safetensors.h>
#include <widegrad/optim/saved_state.h>

#include "tests/cli/program.h"
#include "tests/nn/families.h"

namespace wg::testing {
namespace {

Words tiny() {
  return {"--model", "tiny", "--seq-len", "16", "--steps", "2", "--keep", "0", "--save-every", "1"};
}

/// How far the second step moved each element of a parameter.
std::vector<double> second_change(const Workshop& shop, const std::string& run, const std::string& name) {
  const auto at = [&](int step) {
    return optim::SavedState(shop / fmt::format("{}/checkpoints/step-{:08}", run, step))
        .weight(name)
        .to_vector<double>();
  };
  std::vector<double> change = at(2);
  std::ranges::transform(change, at(1), change.begin(), std::minus());
  return change;
}

std::map<std::string, Json> inspected(const Workshop& shop, const std::string& run) {
  std::map<std::string, Json> tensors;
  for (const Json& tensor : json_output(shop.run({"inspect", run, "--json"}))["tensors"].elements())
    tensors[tensor.get<std::string>("name")] = tensor;
  return tensors;
}

TEST(Groups, EachSettingReachesItsParametersAndTheLastOneWins) {
  const Workshop shop;
  const Words groups = {"--group",
                        "blocks.0.*:frozen",
                        "*.mlp.*:lr-scale=0.5, grad-dtype=bf16",
                        "blocks.1.mlp.up.weight:lr-scale=0,param-dtype=fp32",
                        "*.attention.out.weight:optimizer=muon",
                        "final_norm.weight:optimizer=sgd,weight-decay=100"};
  ASSERT_TRUE(exited(shop.train("run", tiny() + groups + Words{"--lr", "1e-3", "--schedule", "constant"}), 0,
                     {"group blocks.0.*:frozen: 49,984 parameters in 12 tensors"}));
  const auto most = [&](const char* name) {
    return std::abs(
        std::ranges::max(second_change(shop, "run", name), {}, [](double x) { return std::abs(x); }));
  };
  EXPECT_EQ(most("blocks.0.mlp.down.weight"), 0);
  EXPECT_EQ(most("blocks.1.mlp.up.weight"), 0);
  EXPECT_NEAR(most("blocks.1.attention.qkv.weight"), 1e-3, 2e-5);
  EXPECT_NEAR(most("blocks.1.mlp.down.weight"), 0.5e-3, 1e-5);
  EXPECT_NEAR(most("final_norm.weight"), 1e-3 * (0.9 * 100 + 90), 1e-3);

  const std::map<std::string, Json> tensors = inspected(shop, "run");
  const auto shown = [&](const char* name, const char* key) { return tensors.at(name)[key].dump(); };
  EXPECT_EQ(shown("blocks.0.mlp.up.weight", "grad_dtype"), R"("frozen")");
  EXPECT_EQ(shown("blocks.1.mlp.up.weight", "grad_dtype"), R"("bf16")");
  EXPECT_EQ(shown("blocks.1.mlp.up.weight", "dtype"), R"("fp32")");
  EXPECT_EQ(shown("blocks.1.mlp.up.weight", "master"), R"("none")");
  EXPECT_EQ(shown("blocks.1.mlp.down.bias", "lr_scale"), "0.5");
  EXPECT_EQ(shown("blocks.1.attention.out.weight", "optimizer"), R"("muon")");

  const Json plan = json_output(shop.run(Words{"plan", "--model", "tiny", "--json"} + groups));
  const optim::StateHeader header = optim::SavedState(shop / "run/checkpoints/step-00000002").header();
  const optim::StateBytes bytes = optim::state_bytes(header.layout(), header.recipe);
  EXPECT_EQ(plan.get<int64_t>("trained_parameters"), 120'576 - 49'984);
  EXPECT_EQ(plan.get<int64_t>("weights_bytes"), bytes.weights);
  EXPECT_EQ(plan.get<int64_t>("gradients_bytes"), bytes.grads);
  EXPECT_EQ(plan.get<int64_t>("master_bytes"), bytes.master);
}

TEST(Groups, ARunRemembersThemOnAnyLayoutAndIsScoredInTheirDtypes) {
  const Workshop shop;
  shop.write("job.toml",
             "group = ['token_embedding.*:param-dtype=fp32', 'blocks.1.mlp.*:frozen,param-dtype=fp32']\n");
  const Words flags =
      tiny() + Words{"--config", "job.toml", "--precision", "bf16-lean,residual=fp32", "--val", "text.txt"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("parts", flags + Words{"--stop-after", "1"}), 0));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "parts", "--group", "blocks.0.*:frozen"}), 2,
                     {"was saved in fp32, not bf16"}));
  ASSERT_TRUE(exited(shop.run({"train", "--out", "parts", "--zero", "3"}), 0));
  const double loss = train::read_metrics(shop / "whole").back().val_loss.value_or(0);
  EXPECT_EQ(train::read_metrics(shop / "parts").back().val_loss, loss);
  for (const char* zero : {"1", "3"}) {
    EXPECT_NEAR(
        json_output(shop.run({"eval", "--model", "whole", "--data", "text.txt", "--zero", zero, "--json"}))
            .get<double>("loss"),
        loss, 2e-6);
  }
}

TEST(Groups, WhatCannotBeMeantIsRefused) {
  const Workshop shop;
  const std::map<std::string, std::string> cases = {{"mlp:frozen", "matches no parameter"},
                                                    {"blocks.0.*", "PATTERN:SETTING"},
                                                    {"*:", "is no setting"},
                                                    {"*:lr=1", "'lr' is no setting"},
                                                    {"*:lr-scale=-1", "from 0 up"},
                                                    {"*:weight-decay", "from 0 up"},
                                                    {"*:param-dtype=int8", "fp32, bf16 or fp16"},
                                                    {"*:grad-dtype=fp16", "loss scaling"},
                                                    {"*:param-dtype=fp16", "loss scaling"},
                                                    {"*:optimizer=muon", "Muon is for matrices"},
                                                    {"*:frozen", "nothing is left"}};
  for (const auto& [group, reason] : cases) {
    EXPECT_TRUE(exited(shop.train("run", {"--group", group}), 2, {reason})) << group;
    EXPECT_TRUE(exited(shop.run({"plan", "--model", "tiny", "--group", group}), 2, {reason})) << group;
    EXPECT_FALSE(path_exists(shop / "run")) << group;
  }
  EXPECT_TRUE(
      exited(shop.train("run", {"--lora-rank", "2", "--group", "*lora_a:frozen"}), 2, {"--lora-targets"}));
  EXPECT_TRUE(exited(shop.train("run", {"--lora-rank", "2", "--group", "*lora_b:lr-scale=16"}), 0));
}

TEST(Groups, UnderLoraAnFp32TableStartsUnrounded) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("base", {"--steps", "1"}), 0));
  shop.write("job.toml", "group = ['[t]oken_embedding.*:param-dtype=fp32,lr-scale=0']\n");
  const Words flags = {"--model", "base", "--steps", "1", "--lora-rank", "2", "--lora-embeddings"};
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--config", "job.toml"}), 0));
  const auto table = [&](const std::string& run) {
    return optim::SavedState(shop / (run + "/checkpoints/step-00000001"))
        .weight("token_embedding.weight")
        .to_vector();
  };
  EXPECT_EQ(table("run"), table("base"));
  EXPECT_TRUE(
      exited(shop.run({"train", "--out", "base", "--group", "*:lr-scale=2"}), 2, {"no step is left"}));
}

TEST(Groups, ARecurrencesDecayStaysInFp32ThroughTrainingAndExport) {
  const Workshop shop;
  shop.write("qwen/config.json", tiny_family_file("qwen3_5_text", {{"vocab_size", 256}}).dump());
  ASSERT_TRUE(exited(shop.train("run", tiny() + Words{"--model", "qwen", "--precision", "bf16-pure"}), 0));
  EXPECT_EQ(inspected(shop, "run").at("blocks.0.delta.a_log").get<std::string>("dtype"), "fp32");
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "export", "--dtype", "bf16"}), 0));
  const SafetensorsReader file(shop / "export/model.safetensors");
  EXPECT_EQ(file.at("model.layers.0.linear_attn.A_log").dtype, DType::fp32);
  EXPECT_EQ(file.at("model.norm.weight").dtype, DType::bf16);
}

WG_DEVICE_SUITE(BlockNorms);

TEST_P(BlockNorms, TheyAddUpToTheWholeOnAnyLayout) {
  const Workshop shop(device());
  const Words flags = {"--diagnostics", "--steps", "3", "--precision", "fp16-master"};
  ASSERT_TRUE(exited(shop.train("one", flags + Words{"--cuda-graph"}), 0));
  ASSERT_TRUE(exited(shop.train("two", flags + Words{"--ranks", "2", "--zero", "2"}), 0));
  const train::StepMetrics one = train::read_metrics(shop / "one").back(),
                           two = train::read_metrics(shop / "two").back();
  EXPECT_TRUE(one.named.contains("grad_norm/blocks.0") && one.named.contains("grad_norm/other"));
  double squares = 0;
  for (const auto& [name, norm] : one.named) {
    squares += norm * norm;
    EXPECT_NEAR(two.named.at(name) / norm, 1, 1e-2) << name;
  }
  EXPECT_NEAR(std::sqrt(squares) / one.grad_norm, 1, 1e-5);
}

TEST(AuditSources, EachRoundingShowsOnlyWhereTheRecipeHasIt) {
  const Workshop shop;
  const auto audit = [&](const Words& more) {
    return json_output(shop.run(Words{"audit", "--model", "tiny", "--set", "layers=12", "--data", "text.txt",
                                      "--seq-len", "16", "--json"} +
                                more));
  };
  const auto rounded = [&](const Words& more) {
    const Json result = audit(more);
    std::string names;
    double squares = 0;
    for (const auto& [name, error] : result["sources"].members()) {
      if (error.as<double>() > 0) names += name + " ";
      squares += error.as<double>() * error.as<double>();
    }
    EXPECT_NEAR(std::sqrt(squares), result.get<double>("error"), 0.15 * result.get<double>("error")) << names;
    return names;
  };
  EXPECT_EQ(rounded({"--precision", "fp32"}), "");
  EXPECT_EQ(rounded({"--precision", "fp32", "--grad-dtype", "bf16", "--micro-batch", "1"}), "micro_batches ");
  EXPECT_EQ(rounded({}), "activations logits residual weights ");
  EXPECT_EQ(rounded({"--precision", "bf16-wide"}), "activations logits weights ");
  EXPECT_LT(audit({"--residual-dtype", "fp32"}).get<double>("error"), audit({}).get<double>("error"));

  const Json adapter = audit({"--lora-rank", "2", "--group", "*lora_b:grad-dtype=bf16"});
  for (const auto& [name, parameter] : adapter["parameters"].members()) {
    EXPECT_EQ(parameter.get<std::string>("grad_dtype"), name.ends_with("lora_b") ? "bf16" : "fp32");
    EXPECT_NE(name.find("lora_"), std::string::npos);
  }
}

TEST(StudyAdvice, ItNamesASoundRecipeThatFits) {
  const Workshop shop;
  const Words study = {"study", "--data",    "text.txt",    "--out",     "study",    "--steps",
                       "150",   "--seq-len", "8",           "--batch",   "2",        "--depth",
                       "2",     "--recipes", "bf16-master", "bf16-lean", "bf16-pure"};
  const auto advice = [&](const Words& more) {
    return json_output(shop.run(study + more + Words{"--json"}))["advice"];
  };
  EXPECT_EQ(advice({"--memory"}).get<std::string>("recipe"), "bf16-master");
  EXPECT_FALSE(advice({"--memory", "100KiB", "--steps", "1"}).has("recipe"));
  const std::string text = shop.run(study + Words{"--memory", "1.5MiB"}).out,
                    last = text.substr(text.rfind("\nUse "));
  for (const char* words : {"Use bf16-lean", "The default, bf16-master, needs", "bf16-pure is smaller"})
    EXPECT_NE(last.find(words), std::string::npos) << last;
  // The base takes two bytes for each parameter.
  EXPECT_EQ(advice({"--memory", "1MiB", "--lora-rank", "2", "--steps", "3"}).get<std::string>("recipe"),
            "bf16-master");
}

TEST(PlanAdvice, TheLeanRecipeAndLoraComeBeforeOffloading) {
  const Workshop shop;
  const auto plan = [&](const char* memory, const Words& more) {
    return json_output(shop.run(Words{"plan", "--model", "qwen2.5-7b-shape", "--seq-len", "2048",
                                      "--recompute", "--device", "cuda", "--json", "--memory", memory} +
                                more));
  };
  EXPECT_EQ(plan("72GiB", {}).get<std::string>("suggestion"), "--precision bf16-lean");
  EXPECT_TRUE(plan("72GiB", {"--precision", "bf16-lean"}).get<bool>("fits"));
  EXPECT_EQ(plan("72GiB", {"--precision", "bf16-split"}).get<std::string>("suggestion"), "--offload");
  EXPECT_EQ(plan("24GiB", {})["ways_to_fit"].line(), R"(["--lora-rank 16", "--zero 2 --offload"])");
}

}  // namespace
}  // namespace wg::testing
