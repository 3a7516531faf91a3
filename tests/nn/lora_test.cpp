// LoRA against the plain model with the same weights, and PEFT's folders.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/peft.h>
#include <widegrad/nn/vocabulary.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

/// With random values in B too, so that every gradient matters.
nn::Adapter add_random_lora(nn::Module& model, const nn::LoraConfig& config, const nn::ModelSpec& spec) {
  nn::add_lora(model, config, nn::peft_sites(spec));
  nn::Adapter adapter{config};
  for (const auto& [name, variable] : model.parameters()) {
    if (!variable.requires_grad()) continue;
    kernels::fill_normal(variable.value(), RandomKey(7).fork(name), 0, 0.2F);
    adapter.weights[name] = variable.value();
  }
  return adapter;
}

/// The adapter's gradients after one pass, which are then forgotten.
Gradients lora_gradients(nn::LanguageModel& model, const Tensor& tokens) {
  model.loss(tokens, tokens, Reduction::sum).backward();
  Gradients gradients;
  for (const auto& [name, variable] : model.parameters()) {
    EXPECT_EQ(variable.grad().defined(), name.find("lora_") != std::string::npos) << name;
    if (!variable.grad().defined()) continue;
    EXPECT_EQ(variable.grad().dtype(), DType::fp32);
    gradients[name] = variable.grad().to_vector<double>();
  }
  model.zero_grad();
  return gradients;
}

void expect_close_gradients(const Gradients& got, const Gradients& expected, double tolerance) {
  ASSERT_EQ(got.size(), expected.size());
  for (const auto& [name, values] : got)
    EXPECT_LE(relative_error(Tensor::from_vector(values), expected.at(name)), tolerance) << name;
}

WG_DEVICE_SUITE(LoraOnDevice);

TEST_P(LoraOnDevice, ComputesAndLearnsAsTheMergedModelDoes) {
  const std::pair<nn::GptConfig, std::vector<std::string>> cases[] = {
      {tiny_gpt2(), {}}, {tiny_qwen2(), {}}, {tiny_qwen3(), {"v_proj", "1.mlp.up_proj"}}};
  for (const auto& [config, targets] : cases) {
    nn::Gpt model = random_gpt(config, {.device = device()}),
            merged = random_gpt(config, {.device = device()});
    const nn::Adapter adapter = add_random_lora(model, {.rank = 3, .alpha = 5, .targets = targets}, config);
    const std::vector<nn::LoraSite> sites = nn::peft_sites(config);
    nn::merge_adapter(merged, adapter, sites);
    const Tensor tokens = random_tokens({2, 6}, device(), 1);
    EXPECT_LT(relative_error(model(tokens).value(), merged(tokens).value()), 1e-5);
    EXPECT_GT(relative_error(model(tokens).value(), random_gpt(config, {.device = device()})(tokens).value()),
              0.05);

    // With W + s B A in place of W, the chain rule gives s B' dW for A and s dW A' for B.
    const Gradients got = lora_gradients(model, tokens);
    merged.loss(tokens, tokens, Reduction::sum).backward();
    Gradients expected;
    for (const nn::LoraSite& site : nn::select_sites(sites, targets)) {
      const Variable whole = merged.parameter(site.linear + ".weight").grad();
      const Variable rows = slice(whole, 0, site.begin, site.end) * (5.0F / 3);
      expected[site.a()] = matmul(adapter.weights.at(site.b()).t(), rows).value().to_vector<double>();
      expected[site.b()] = matmul(rows, adapter.weights.at(site.a()).t()).value().to_vector<double>();
    }
    expect_close_gradients(got, expected, 1e-4);
  }
}

TEST_P(LoraOnDevice, StartsAsItsBaseAndKeepsThatInBf16) {
  const nn::GptConfig config = tiny_llama();
  nn::Gpt model = random_gpt(config, {.dtype = DType::bf16, .device = device()});
  const Tensor tokens = random_tokens({2, 6}, device(), 1);
  const Tensor before = model(tokens).value();
  const std::byte* const memory = model.parameter("blocks.0.mlp.up.weight").value().bytes();
  nn::add_lora(model, {.rank = 4});
  const Tensor after = model(tokens).value();
  // On a GPU the bare model's products add the stream before they round, and those with an adapter after.
  EXPECT_LE(relative_error(after, before), device().is_cuda() ? 0x1p-6 : 0);
  {
    const nn::WithoutAdapter base(model);
    EXPECT_EQ(model(tokens).value().to_vector(), after.to_vector());
  }
  EXPECT_EQ(model.parameter("blocks.0.mlp.up.weight").value().bytes(), memory);
  EXPECT_EQ(model.parameter("blocks.0.mlp.up.gate.lora_b").shape(), (Shape{24, 4}));

  // A gradient that had passed through bf16 would have no bits below the first eight.
  const std::vector<double> values = lora_gradients(model, tokens).at("blocks.0.mlp.up.gate.lora_b");
  const Tensor wide = Tensor::from_vector(values);
  EXPECT_GT(relative_error(Tensor::from_vector(values, wide.shape(), DType::bf16), values), 5e-4);
}

TEST_P(LoraOnDevice, DropsOutByPositionAndTheSameWhenRecomputed) {
  const nn::GptConfig config = tiny_llama();
  nn::Gpt model = random_gpt(config, {.device = device()});
  add_random_lora(model, {.rank = 2, .dropout = 0.5F}, config);
  const Tensor tokens = random_tokens({2, 6}, device(), 1);
  const auto gradients = [&](int64_t step) {
    const RandomScope masks({.seed = 3, .step = step});
    return lora_gradients(model, tokens);
  };
  const Gradients kept = gradients(1);
  EXPECT_NE(gradients(2), kept);
  model.set_recompute(true);
  expect_close_gradients(gradients(1), kept, 1e-6);

  const auto logits = [&](int64_t first_row) {
    const RandomScope masks({.seed = 3, .first_row = first_row});
    return model(tokens.slice(0, first_row, 2)).value();
  };
  EXPECT_LT(relative_error(logits(1), logits(0).slice(0, 1, 2)), 1e-6);
  model.eval();
  EXPECT_EQ(model(tokens).value().to_vector(), model(tokens).value().to_vector());
}

TEST_P(LoraOnDevice, KeepsDocumentsApartAndUsesTheCache) {
  const nn::GptConfig config = tiny_qwen2();
  nn::Gpt model = random_gpt(config, {.device = device()});
  add_random_lora(model, {.rank = 2}, config);
  // With the base thawed, its gradients are checked too.
  for (const NamedParameter& each : model.parameters()) each.variable.set_requires_grad(true);
  expect_documents_stay_apart(model);
  const Tensor tokens = random_tokens({1, 6}, device(), 1);
  nn::KvCache cache(8);
  model.next_logits(tokens.slice(1, 0, 5), &cache);
  EXPECT_LT(relative_error(model.next_logits(tokens.slice(1, 5, 6), &cache), model.next_logits(tokens)),
            1e-5);
}

TEST_P(LoraOnDevice, NewTokensGetTheMeanOfTheOldOnes) {
  const nn::ModelSpec stored = tiny_llama();
  const nn::Gpt old = random_gpt(tiny_llama(), {.device = device()});
  const auto model = stored.with("vocab_size", 68).build({.device = device(), .initialize = false});
  nn::load_with_new_tokens(*model, stored, [](nn::LanguageModel& smaller) { randomize(smaller); });
  EXPECT_EQ(nn::token_tables(stored), (std::vector<std::string>{"token_embedding.weight", "head.weight"}));
  for (const auto& [name, variable] : old.parameters()) {
    const Tensor now = model->parameter(name).value();
    EXPECT_EQ(now.slice(0, 0, variable.size(0)).to_vector(), variable.value().to_vector()) << name;
    for (int64_t row = variable.size(0); row < now.size(0); ++row)
      EXPECT_LT(relative_error(now.select(0, row), mean(variable, 0).value()), 1e-5) << name;
  }
}

TEST(Lora, NamesItsSitesAsPeftDoes) {
  const auto names = [](const std::vector<nn::LoraSite>& sites, size_t count) {
    std::string text;
    for (size_t i = 0; i < count; ++i)
      text += fmt::format("{} {}-{};", sites[i].name, sites[i].begin, sites[i].end);
    return text;
  };
  EXPECT_EQ(names(nn::peft_sites(tiny_gpt2()), 2),
            "transformer.h.0.attn.c_attn 0-48;transformer.h.0.attn.c_proj 0-16;");
  const std::vector<nn::LoraSite> sites = nn::peft_sites(tiny_llama());
  EXPECT_EQ(sites.size(), 14);
  EXPECT_EQ(names(nn::select_sites(sites, {"k_proj"}), 1), "model.layers.0.self_attn.k_proj 16-24;");
  EXPECT_EQ(names(nn::select_sites(nn::lora_sites(nn::Gpt(tiny_llama())), {"qkv"}), 2),
            "blocks.0.attention.qkv.q 0-16;blocks.0.attention.qkv.k 16-24;");
  EXPECT_TRUE(refuses(
      [&] {
        nn::select_sites(sites, {"q_proj", "proj"});
      },
      {"'proj'", "down_proj, gate_proj"}));
  EXPECT_TRUE(refuses([&] { nn::select_sites(sites, {"lm_head"}); }, {"'lm_head'"}));
}

class PeftFiles : public ::testing::Test {
 protected:
  void SetUp() override {
    nn::Gpt model(tiny_llama());
    adapter_ = add_random_lora(model, {.rank = 2, .alpha = 3, .targets = {"q_proj", "v_proj"}}, spec_);
    nn::write_peft_folder(adapter_, spec_, folder_.path(),
                          {.files = {{"tokenizer.json", "{}"}}, .origin = "a"});
  }

  /// Reads the folder with these settings in place of its own.
  nn::Adapter read(const std::string& settings) const {
    const Json::Members own =
        Json::parse(R"({"peft_type": "LORA", "r": 2, "lora_alpha": 3})", "own").members();
    std::map<std::string, Json> all(own.begin(), own.end());
    for (const auto& [key, value] : Json::parse("{" + settings + "}", "settings").members()) all[key] = value;
    folder_.write(nn::kPeftConfig, Json(all).dump());
    return nn::read_peft_folder(folder_.path(), spec_).adapter;
  }

  const nn::ModelSpec spec_ = tiny_llama();
  const ScratchDir folder_;
  nn::Adapter adapter_;
};

TEST_F(PeftFiles, ReadAsTheyWereWritten) {
  const nn::Adapter back = nn::read_peft_folder(folder_.path(), spec_).adapter;
  EXPECT_EQ(back.config.scale(), 1.5F);
  ASSERT_EQ(back.weights.size(), 8);
  for (const auto& [name, value] : adapter_.weights)
    EXPECT_EQ(back.weights.at(name).to_vector(), value.to_vector());
  EXPECT_FLOAT_EQ(read(R"("use_rslora": true)").config.scale(), 3 / std::sqrt(2.0F));
  for (const char* same :
       {R"("target_modules": ".*\\.[qv]_proj", "init_lora_weights": "gaussian")",
        R"("target_modules": ["q_proj", "k_proj", "v_proj"], "exclude_modules": ["k_proj"])",
        R"("layers_to_transform": [0, 1], "layers_pattern": "layers", "later": false)"}) {
    EXPECT_EQ(read(same).config.targets, adapter_.config.targets) << same;
  }
}

TEST_F(PeftFiles, RefuseByNameWhatIsNotImplemented) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("peft_type": "IA3")", "peft_type"},
      {R"("task_type": "SEQ_CLS")", "task_type"},
      {R"("bias": "all")", "bias"},
      {R"("lora_bias": true)", "lora_bias"},
      {R"("use_dora": true)", "use_dora"},
      {R"("rank_pattern": {"q_proj": 4})", "rank_pattern"},
      {R"("alpha_pattern": {"q_proj": 4})", "alpha_pattern"},
      {R"("layer_replication": [[0, 1]])", "layer_replication"},
      {R"("target_parameters": ["a"])", "target_parameters"},
      {R"("trainable_token_indices": {"norm": [0]})", "trainable_token_indices"},
      {R"("trainable_token_indices": [0])", "trainable_tokens_delta"},
      {R"("init_lora_weights": "pissa")", "init_lora_weights"},
      {R"("later": 0)", "later"},
      {R"("lora_alpha": 0)", "lora_alpha"},
      {R"("target_modules": "(")", "target_modules"},
      {R"("target_modules": ["c_attn"])", "target_modules"},
      {R"("r": 4)", "has shape"},
      {R"("target_modules": "all-linear")", "k_proj.lora_A"},
      {R"("modules_to_save": ["lm_head"])", "lm_head.weight"},
      {R"("layers_to_transform": 1)", "no place for 'base_model.model.model.layers.0"}};
  for (const auto& each : cases) EXPECT_TRUE(refuses([&] { read(each.first); }, {each.second})) << each.first;
}

TEST_F(PeftFiles, ReplaceOnlyTheirOwn) {
  const auto write = [&](const nn::PeftOptions& options) {
    nn::write_peft_folder(adapter_, spec_, folder_.path(), options);
  };
  EXPECT_TRUE(refuses([&] { write({.origin = "b"}); }, {"another run", "overwrite"}));
  write({.origin = "a"});
  EXPECT_FALSE(std::filesystem::exists(folder_ / "tokenizer.json"));
  folder_.write("tokenizer.json", "mine");
  EXPECT_TRUE(refuses(
      [&] {
        write({.files = {{"tokenizer.json", "{}"}}, .overwrite = true});
      },
      {"would be lost"}));
  write({.overwrite = true});
  EXPECT_EQ(read_file(folder_ / "tokenizer.json"), "mine");
  save_safetensors(folder_ / nn::kPeftWeights, {});
  EXPECT_TRUE(refuses([&] { write({.overwrite = true}); }, {"did not export"}));
  folder_.write("config.json", "{}");
  EXPECT_TRUE(refuses([&] { write({.overwrite = true}); }, {"holds a model's config.json"}));
}

}  // namespace
}  // namespace wg::testing
