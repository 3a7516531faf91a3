// The families, as far as that needs no transformers. tests/peers compares their arithmetic with it.
#include "tests/nn/families.h"

#include <widegrad/autograd/modes.h>
#include <widegrad/core/safetensors.h>
#include <widegrad/nn/generate.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/peft.h>
#include <widegrad/nn/verify.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/optimizer.h>

#include "tests/nn/models.h"
#include "tests/nn/own_family.h"

namespace wg::testing {
namespace {

nn::ModelSpec spec_of_file(const Json& file) {
  const ScratchDir dir;
  dir.write("config.json", file.dump());
  return nn::read_hf_spec(dir.path());
}

nn::ModelSpec tiny_spec(const std::string& type, const Json::Members& changes = {}) {
  return spec_of_file(tiny_family_file(type, changes));
}

std::unique_ptr<nn::LanguageModel> random_model(const nn::ModelSpec& spec, Device device = {}) {
  std::unique_ptr<nn::LanguageModel> model = spec.build({.device = Device::cpu()});
  randomize(*model);
  model->to(device);
  return model;
}

Json parsed(std::string_view text) { return Json::parse(text, "test"); }

std::vector<double> logits_of(nn::LanguageModel& model, const Tensor& tokens) {
  return model(tokens).value().to_vector<double>();
}

TEST(Families, EachIsTestedHereAndPassesVerify) {
  for (const nn::Family& family : nn::families::others()) {
    for (const auto& check : nn::verify(tiny_spec(family.type)).checks)
      EXPECT_EQ(check.status, nn::Verification::Status::passed) << family.type << ": " << check.text;
  }
}

/// Texts end at different times, share a start, and outgrow the window.
void expect_batches_as_alone(nn::LanguageModel& model, double temperature) {
  std::vector<std::vector<int32_t>> prompts;
  for (const int64_t length : {9, 1, 3, 3, 15}) {
    prompts.push_back(random_tokens({length + 2}, {}, prompts.size()).to_vector<int32_t>());
    prompts.back()[0] = prompts.back()[1] = 5;
  }
  nn::GenerateOptions options = {.max_tokens = 6, .sampling = {temperature}, .seed = 4, .window = 20};
  options.stop_ids = {
      nn::generate(model, prompts[1], {.max_tokens = 3, .sampling = {temperature}, .seed = 5}).back()};
  int64_t done = 0;
  const auto made = nn::generate_batch(model, prompts, options,
                                       {.most_texts = 4, .on_progress = [&](int64_t now) { done = now; }});
  EXPECT_EQ(done, 5);
  EXPECT_LT(made[1].size(), 3);
  EXPECT_EQ(nn::generate_batch(model, prompts, options), made);
  for (size_t i = 0; i < prompts.size(); ++i, ++options.seed)
    EXPECT_EQ(made[i], nn::generate(model, prompts[i], options)) << i;
}

WG_DEVICE_SUITE(BatchOfTexts);

TEST_P(BatchOfTexts, IsWhatEachGivesAlone) {
  for (const char* type : {"gemma3_text", "lfm2", "phi3", "qwen3_5_moe_text"}) {
    SCOPED_TRACE(type);
    expect_batches_as_alone(*random_model(tiny_spec(type), device()), 1);
  }
  nn::GptConfig gpt2 = tiny_gpt2();
  gpt2.context_length = 20;
  expect_batches_as_alone(*random_model(gpt2, device()), 0);
}

TEST(Families, AnExportComesBackAsTheSameModel) {
  for (const auto& entry : tiny_family_keys()) {
    SCOPED_TRACE(entry.first);
    const ScratchDir dir;
    const nn::ModelSpec spec = tiny_spec(entry.first);
    const auto model = random_model(spec);
    nn::export_hf_model(*model, spec, dir.path());
    const nn::ModelSpec again = nn::read_hf_spec(dir.path());
    const auto copy = again.build();
    nn::load_hf_weights(*copy, again, dir.path());
    const Tensor tokens = random_tokens({1, 20}, {}, 1);
    EXPECT_EQ(logits_of(*copy, tokens), logits_of(*model, tokens));
  }
}

TEST(Families, ThePresetsHaveThePublishedSizes) {
  EXPECT_EQ(nn::ModelSpec::preset("qwen3.5-0.8b-shape").outline()->parameter_count(), 752'393'024);
  EXPECT_EQ(nn::ModelSpec::preset("qwen3-30b-a3b-shape").outline()->parameter_count(), 30'532'122'624);
  const Json fewer = nn::ModelSpec::preset("qwen3.5-0.8b-shape").changed({{"layers", 4}}).config();
  EXPECT_EQ(fewer["layer_types"].line(),
            R"(["linear_attention", "linear_attention", "linear_attention", "full_attention"])");
}

TEST(Families, RefuseByNameWhatTheyDoNotCompute) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"gemma3_text", "attn_logit_softcapping", "50"},
      {"gemma3_text", "use_bidirectional_attention", "true"},
      {"gemma3_text", "hidden_activation", R"("gelu")"},
      {"granite", "logits_scaling", "0"},
      {"granite", "partial_rotary_factor", "0.5"},
      {"granite", "num_key_value_heads", "3"},
      {"lfm2", "layer_types", R"(["conv"])"},
      {"ministral3", "quantization_config", R"({"quant_method": "fp8"})"},
      {"olmo3", "rope_theta", "10000"},
      {"olmo3", "rope_parameters", R"({"rope_type": "default"})"},
      {"phi3", "rope_scaling", R"({"type": "linear", "factor": 2})"},
      {"phi3", "rope_scaling", R"({"type": "longrope", "short_factor": [1], "long_factor": [1]})"},
      {"qwen3_moe", "output_router_logits", "true"},
      {"qwen3_moe", "num_experts_per_tok", "4"},
      {"qwen3_moe", "num_experts_per_tok", "1"},
      {"qwen3_5_text", "linear_num_key_heads", "3"},
      {"smollm3", "no_rope_layers", "[1]"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refuses(
        [&] {
          tiny_spec(test[0], {{test[1], parsed(test[2])}}).outline();
        },
        {"config.json", test[1]}))
        << test[0];
  }
}

TEST(Families, ThePaddingTokenGetsNoGradientAsAnInput) {
  const auto model = random_model(tiny_spec("olmo2", {{"pad_token_id", 3}}));
  const Tensor tokens = Tensor::from_vector<int32_t>({3, 4, 3}, {1, 3}, DType::int32);
  model->loss(tokens, tokens).backward();
  const Tensor gradient = model->parameter("token_embedding.weight").grad();
  EXPECT_EQ(gradient.select(0, 3).to_vector(), std::vector<float>(16));
  EXPECT_NE(gradient.select(0, 4).to_vector(), std::vector<float>(16));
}

TEST(Families, ATopLevelOriginalContextWins) {
  const nn::GptConfig config =
      nn::gpt_config(spec_of_file(parsed(R"({"model_type": "llama", "original_max_position_embeddings": 512,
      "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}})")));
  EXPECT_EQ(std::get<nn::Llama3Scaling>(config.rope_scaling.value()).original_context_length, 512);
}

TEST(Families, TheConfigMayNameTheFileOfWeights) {
  const ScratchDir dir;
  const nn::ModelSpec spec = tiny_spec("granite");
  const auto model = random_model(spec), copy = spec.build();
  nn::export_hf_model(*model, spec, dir / "named");
  nn::export_hf_model(*copy, spec, dir.path());
  std::filesystem::rename(dir / "named/model.safetensors", dir / "tuned.safetensors");
  dir.write("config.json",
            tiny_family_file("granite", {{"transformers_weights", "tuned.safetensors"}}).dump());
  nn::load_hf_weights(*copy, spec, dir.path());
  expect_same_weights(*copy, *model);
  dir.write("config.json",
            tiny_family_file("granite", {{"transformers_weights", "../tuned.safetensors"}}).dump());
  EXPECT_TRUE(refuses([&] { nn::load_hf_weights(*copy, spec, dir.path()); }, {"transformers_weights"}));
}

TEST(Families, ExpertsAreReadStackedOrOneByOne) {
  const ScratchDir dir;
  const nn::ModelSpec spec = tiny_spec("qwen3_moe");
  const auto model = random_model(spec), copy = spec.build();
  nn::export_hf_model(*model, spec, dir / "apart");
  const Tensor up =
      SafetensorsReader(dir / "apart/model.safetensors").read("model.layers.1.mlp.experts.2.up_proj.weight");
  EXPECT_EQ(
      up.to_vector(),
      model->parameter("blocks.1.mlp.routed.up.weight").value().select(0, 2).slice(0, 16, 32).to_vector());

  std::map<std::string, Tensor> stacked;
  for (const auto& [name, view] : spec.architecture().hugging_face.value().tensors(*model, spec.config()))
    stacked[name] = view;
  ASSERT_TRUE(stacked.contains("model.layers.1.mlp.experts.gate_up_proj"));
  save_safetensors(dir / "model.safetensors", stacked);
  nn::load_hf_weights(*copy, spec, dir.path());
  expect_same_weights(*copy, *model);
}

TEST(Families, AnAdapterOnExpertsComesBackFromPeftsFiles) {
  const ScratchDir dir;
  const nn::ModelSpec spec = tiny_spec("qwen3_5_moe_text");
  const auto model = spec.build();
  nn::Adapter adapter{.config = {.rank = 2}};
  nn::add_lora(*model, adapter.config, nn::peft_sites(spec));
  randomize(*model);
  for (const auto& [name, variable] : model->parameters())
    if (variable.requires_grad()) adapter.weights[name] = variable.value();
  nn::write_peft_folder(adapter, spec, dir.path());
  const SafetensorsReader file(dir / nn::kPeftWeights);
  EXPECT_EQ(file.at("base_model.model.model.layers.0.mlp.experts.base_layer.lora_B.weight").shape,
            Shape({32, 6}));

  const nn::Adapter back = nn::read_peft_folder(dir.path(), spec).adapter;
  ASSERT_EQ(back.weights.size(), adapter.weights.size());
  for (const auto& [name, value] : adapter.weights)
    EXPECT_EQ(back.weights.at(name).to_vector(), value.to_vector()) << name;

  nn::ConfigKeys settings(Json::read(dir / nn::kPeftConfig));
  settings.set("peft_version", "0.18.1");
  dir.write(nn::kPeftConfig, Json(settings.values).dump());
  EXPECT_TRUE(refuses([&] { nn::read_peft_folder(dir.path(), spec); }, {"target_parameters", "0.19"}));
}

TEST(Families, AProgramAddsItsOwn) {
  if (nn::find_architecture("gemma") == nullptr) register_gemma();
  const nn::ModelSpec spec = tiny_spec("granite", {{"model_type", "gemma"}});
  EXPECT_FALSE(nn::is_built_in(spec.architecture()));
  EXPECT_EQ(spec.build()->parameter("final_norm.weight").value().to_vector(), std::vector<float>(16));
  EXPECT_EQ(nn::peft_sites(spec).at(0).name, "model.layers.0.self_attn.q_proj");
}

WG_DEVICE_SUITE(FamilyOn);

TEST_P(FamilyOn, AStepAgreesWithTheCpus) {
  if (device().is_cpu()) GTEST_SKIP() << "it is what the others are held to";
  const auto step = [](const nn::ModelSpec& spec, Device on, const char* recipe) {
    const auto model = random_model(spec, on);
    optim::Optimizer optimizer(model->parameters(), optim::adamw(),
                               {.recipe = optim::parse_recipe(recipe), .clip = 1});
    const Tensor tokens = random_tokens({1, 8}, on, 1), targets = random_tokens({1, 8}, on, 2);
    const Documents documents(
        Tensor::from_vector<int32_t>({0, 0, 0, 0, 0, 1, 1, 1}, {1, 8}, DType::int32, on));
    const Variable loss = model->loss(tokens, targets, Reduction::mean, documents);
    optimizer.backward(loss);
    const double norm = optimizer.step(1e-2).get().grad_norm;
    return std::array<double, 3>{loss.item(), norm,
                                 model->loss(tokens, targets, Reduction::mean, documents).item()};
  };
  for (const auto& entry : tiny_family_keys()) {
    const nn::ModelSpec spec = tiny_spec(entry.first);
    for (const auto& [recipe, tolerance] : {std::pair("fp32", 1e-5), {"bf16-master", 2e-2}}) {
      const auto got = step(spec, device(), recipe), expected = step(spec, Device::cpu(), recipe);
      for (size_t i = 0; i < got.size(); ++i)
        EXPECT_NEAR(got[i] / expected[i], 1, tolerance) << entry.first << ", " << recipe << ", " << i;
    }
  }
}

TEST_P(FamilyOn, UnderLongRopeEachDocumentGoesByItsOwnLength) {
  expect_documents_stay_apart(
      *random_model(tiny_spec("phi3", {{"original_max_position_embeddings", 4}}), device()));
}

TEST_P(FamilyOn, UnderLongRopeACacheFollowsATextAcrossTheOriginalContextAndBack) {
  const auto model = random_model(tiny_spec("phi3", {{"original_max_position_embeddings", 4}}), device());
  const Tensor tokens = random_tokens({2, 7}, device(), 1);
  nn::KvCache cache(7);
  const auto expect_next = [&](int64_t end) {
    const Tensor cached = model->next_logits(tokens.slice(1, cache.length(), end), &cache);
    EXPECT_LT(relative_error(cached, model->next_logits(tokens.slice(1, 0, end)).to_vector<double>()), 1e-5)
        << end;
    EXPECT_EQ(cache.length(), end);
  };
  for (const int64_t end : {3, 4, 5, 7}) expect_next(end);
  cache.truncate(2);
  for (const int64_t end : {3, 6}) expect_next(end);
}

}  // namespace
}  // namespace wg::testing
