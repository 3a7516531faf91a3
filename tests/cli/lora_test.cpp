// LoRA through the commands.
#include <widegrad/apps/jobs/model_source.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/core/file.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/peft.h>

#include "tests/cli/program.h"
#include "tests/nn/models.h"

namespace wg::testing {
namespace {

namespace fs = std::filesystem;

/// A workshop with "base", a small Llama with weights.
class LoraShop : public Workshop {
 public:
  explicit LoraShop(Device device = {}) : Workshop(device) {
    nn::export_hf_model(base(), base().config(), path() / "base");
  }

  static nn::Gpt base() {
    nn::GptConfig config = tiny_llama();
    config.vocab_size = 256;
    config.context_length = 8;
    return random_gpt(config);
  }
  Exit tune(const std::string& out, const Words& more = {}) const {
    return train(out, Words{"--model", "base", "--lora-rank", "2", "--steps", "4"} + more);
  }
  Exit sample(const Words& model) const {
    return run(
        Words{"sample", "--prompt", "3", "--tokens", "6", "--device", "cpu", "--threads", "1", "--model"} +
        model);
  }
  Tensor logits(const std::string& model, const std::string& adapter = "") const {
    train::ModelSource source = train::ModelSource::open_trained(path() / model);
    if (!adapter.empty()) source.use_adapter(path() / adapter);
    return source.build({})->forward(random_tokens({2, 8}, {}, 1)).value();
  }
};

WG_DEVICE_SUITE(LoraRun);

TEST_P(LoraRun, ResumesBitForBitOnABaseThatHasMoved) {
  const LoraShop shop(device());
  const Words flags = {"--lora-dropout", "0.2", "--batch", "2", "--val-tokens", "8"};
  ASSERT_TRUE(exited(shop.tune("whole", flags), 0, {"LoRA of rank 2 and alpha 4"}));
  const Words otherwise = flags + Words{"--recompute", "--cuda-graph"};
  ASSERT_TRUE(exited(shop.tune("run", otherwise + Words{"--stop-after", "1"}), 0));
  fs::rename(shop / "base", shop / "moved");
  ASSERT_TRUE(exited(shop.tune("run", otherwise + Words{"--model", "moved"}), 0, {"at step 1"}));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
  EXPECT_EQ(shop.state("run"), shop.state("whole"));
  const std::map<std::string, Tensor> saved = optim::load_weights(shop / "run");
  EXPECT_EQ(saved.size(), 2 * 7 * 2);
  for (const auto& entry : saved) EXPECT_NE(entry.first.find(".lora_"), std::string::npos);
}

TEST(LoraCommands, FindTheBaseOrSayHowAndRefuseAnother) {
  const LoraShop shop;
  ASSERT_TRUE(exited(shop.tune("run", {"--stop-after", "2"}), 0));
  const Exit before = shop.sample({"run"});
  ASSERT_TRUE(exited(before, 0));
  fs::create_directory(shop / "both");
  for (const char* name : {"run", "base"}) fs::rename(shop / name, shop / "both" / name);
  EXPECT_EQ(shop.sample({"both/run"}).out, before.out);
  fs::rename(shop / "both" / "run", shop / "run");
  EXPECT_TRUE(exited(shop.sample({"run"}), 2, {"--base DIR"}));
  EXPECT_EQ(shop.sample({"run", "--base", "both/base"}).out, before.out);

  // Its last value differs by less than bf16 could show.
  const nn::Gpt other = LoraShop::base();
  const Tensor weight = other.parameter("head.weight").value();
  weight.mutable_data<float>()[weight.numel() - 1] *= 1.000001F;
  nn::export_hf_model(other, other.config(), shop / "base");
  EXPECT_TRUE(exited(shop.sample({"run"}), 2, {"is not the base", "--base DIR"}));
  EXPECT_TRUE(exited(shop.tune("run"), 2, {"another model", "lora_base"}));
  EXPECT_TRUE(
      exited(shop.train("run", {"--model", "run", "--base", "both/base", "--steps", "4"}), 0, {"at step 2"}));
  EXPECT_TRUE(exited(shop.sample({"run"}), 0));
}

TEST(LoraCommands, ExportMergedOrAsAnAdapterAndGoOnFromEither) {
  const LoraShop shop;
  const Words flags = {"--precision", "fp32", "--lora-targets", "v_proj", "up_proj"};
  ASSERT_TRUE(exited(shop.tune("run", flags), 0));
  ASSERT_TRUE(exited(shop.tune("ranks", flags + Words{"--ranks", "2"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "merged"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "adapter", "--adapter-only"}), 0));
  const Tensor tuned = shop.logits("run");
  EXPECT_GT(relative_error(shop.logits("base"), tuned), 1e-2);
  EXPECT_LT(relative_error(shop.logits("ranks"), tuned), 1e-5);
  EXPECT_LT(relative_error(shop.logits("merged"), tuned), 1e-5);
  EXPECT_EQ(shop.logits("base", "adapter").to_vector(), tuned.to_vector());
  EXPECT_EQ(
      json_output(shop.run({"inspect", "adapter", "--json"})).get<int64_t>("parameters"),
      json_output(shop.run(Words{"plan", "--model", "run", "--json"})).get<int64_t>("trained_parameters"));

  const Words step = {"--precision", "fp32", "--steps", "1"};
  ASSERT_TRUE(exited(shop.train("a", step + Words{"--model", "base", "--adapter", "adapter"}), 0));
  ASSERT_TRUE(exited(shop.train("b", step + Words{"--model", "run"}), 0));
  EXPECT_EQ(shop.state("a"), shop.state("b"));

  EXPECT_TRUE(exited(shop.train("c", {"--model", "run", "--lora-rank", "3"}), 2, {"has --lora-rank 2"}));
  EXPECT_TRUE(exited(shop.train("c", {"--lora-alpha", "3"}), 2, {"need --lora-rank"}));
  EXPECT_TRUE(exited(shop.train("run", {"--model", "base", "--lora-rank", "3"}), 2, {"lora_rank was 2"}));
  EXPECT_TRUE(exited(shop.sample({"adapter"}), 2, {"--adapter adapter"}));
  EXPECT_TRUE(exited(shop.sample({"run", "--adapter", "adapter"}), 2, {"of its own"}));
  EXPECT_TRUE(exited(shop.sample({"merged", "--adapter", "adapter"}), 0, {"trained on other weights"}));
  EXPECT_TRUE(exited(shop.run({"export", "run", "--out", "adapter"}), 2, {"holds an adapter"}));
  EXPECT_TRUE(exited(shop.run({"export", "base", "--out", "c", "--adapter-only"}), 2, {"not a LoRA run"}));
}

TEST(LoraCommands, TakeARunOfAnotherArchitectureAsTheBase) {
  const Workshop shop;
  const auto own = [&](const Words& words) { return shop.run(words, {.example = "custom_model"}); };
  const Words small = {"--seq-len", "8", "--steps", "2"};
  ASSERT_TRUE(exited(own(shop.training("base") + small + Words{"--model", "modern-tiny"}), 0));
  ASSERT_TRUE(
      exited(own(shop.training("run") + small +
                 Words{"--model", "base", "--lora-rank", "2", "--lora-targets", "v", "down", "--recompute"}),
             0));
  ASSERT_TRUE(exited(own({"export", "run", "--out", "adapter", "--adapter-only"}), 0));
  const Words sample = {"sample", "--prompt", "3", "--tokens", "6", "--device", "cpu", "--json", "--model"};
  EXPECT_EQ(json_output(own(sample + Words{"run"}))["ids"].dump(),
            json_output(own(sample + Words{"base", "--adapter", "adapter"}))["ids"].dump());
}

TEST(LoraCommands, KeepTheirBaseFromBeingRemovedOrReplaced) {
  const LoraShop shop;
  ASSERT_TRUE(exited(shop.train("full", {"--stop-after", "1"}), 0));
  ASSERT_TRUE(exited(shop.tune("run", {"--model", "full", "--lora-targets", "c_attn,c_fc"}), 0));
  ASSERT_TRUE(exited(shop.train("full", {"--keep", "1"}), 0));
  EXPECT_TRUE(exited(shop.sample({"run"}), 0));
  ASSERT_TRUE(exited(shop.tune("other"), 0));
  EXPECT_TRUE(exited(shop.run({"export", "other", "--out", "base", "--overwrite"}), 2, {"adapter's base"}));
}

TEST(LoraCommands, DrawABaseWithoutWeightsAgain) {
  const Workshop shop;
  ASSERT_TRUE(
      exited(shop.train("run", {"--lora-rank", "2", "--seed", "5", "--steps", "1"}), 0, {"adapts random"}));
  manual_seed(5);
  const auto drawn = nn::read_hf_spec(shop / "model").build();
  const auto opened = train::ModelSource::open_trained(shop / "run").build({});
  for (const auto& [name, variable] : drawn->parameters())
    EXPECT_EQ(opened->parameter(name).value().to_vector(), variable.value().to_vector()) << name;
}

TEST(LoraCommands, NewTokensTrainAndGoWithTheAdapter) {
  const LoraShop shop;
  train::ModelSource source = train::ModelSource::open_trained(shop / "base");
  source.lora.emplace();
  source.grow_vocabulary(259);
  source.train_token_tables();
  const auto model = source.build({});
  nn::Adapter adapter = *source.lora;
  for (const auto& [name, variable] : model->parameters()) {
    if (!variable.requires_grad()) continue;
    kernels::fill_normal(variable.value(), RandomKey(2).fork(name), 0, 0.2F);
    adapter.weights[name] = variable.value();
  }
  ASSERT_EQ(adapter.weights.at("head.weight").size(0), 259);
  nn::write_peft_folder(adapter, source.spec, shop / "adapter");
  ASSERT_TRUE(exited(shop.train("run", {"--model", "base", "--adapter", "adapter", "--lr", "0", "--steps",
                                        "1", "--precision", "fp32"}),
                     0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "merged"}), 0));
  EXPECT_LT(relative_error(shop.logits("merged"), model->forward(random_tokens({2, 8}, {}, 1)).value()),
            1e-5);
}

TEST(LoraCommands, PlanLlama3For24GiB) {
  const Workshop shop;
  shop.write("8b/config.json", kLlama8BConfig);
  const Json plan = json_output(shop.run({"plan", "--model", "8b", "--lora-rank", "16", "--seq-len", "2048",
                                          "--recompute", "--device", "cuda", "--json"}));
  const int64_t base = 8'030'261'248, adapter = 41'943'040;
  EXPECT_EQ(plan.get<int64_t>("trained_parameters"), adapter);
  EXPECT_EQ(plan.get<int64_t>("state_bytes"), 2 * base + 18 * adapter);
  EXPECT_LT(plan.get<int64_t>("total_bytes"), int64_t{22} << 30);
}

}  // namespace
}  // namespace wg::testing
