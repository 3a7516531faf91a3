#include <widegrad/nn/architecture.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

nn::GptConfig parse_hf_config(std::string_view text) {
  const Json file = Json::parse(text, "config.json");
  return nn::GptConfig::from_json(
      nn::find_architecture("gpt")->hugging_face.value().read_config(file).dump());
}

nn::GptConfig parse_hf_fields(std::string_view type, std::string_view fields) {
  return parse_hf_config(fmt::format(R"({{"model_type": "{}", {}}})", type, fields));
}

TEST(HfConfig, BothSpellingsGiveLlama3sFrequencies) {
  const std::string sizes = R"("hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32,
      "num_key_value_heads": 8, "intermediate_size": 8192, "vocab_size": 128256, "tie_word_embeddings": true,)";
  const std::string scaling = R"("factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
      "original_max_position_embeddings": 8192})";
  for (const char* rope : {R"("rope_theta": 500000, "rope_scaling": {"rope_type": "llama3", )",
                           R"("rope_theta": 5e5, "rope_scaling": {"type": "llama3", )",
                           R"("rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, )"}) {
    const nn::GptConfig config = parse_hf_fields("llama", fmt::format("{}{}{}", sizes, rope, scaling));
    EXPECT_EQ(nn::ModelSpec(config).outline()->parameter_count(), 1'235'814'400);
    const std::vector<double> frequencies = config.rope().frequencies();
    EXPECT_NEAR(frequencies[14] / 3.211446e-3, 1, 1e-6);
    EXPECT_NEAR(frequencies[15] / 1.290548e-3, 1, 1e-6);
    EXPECT_NEAR(frequencies[17] / 9.708286e-5, 1, 1e-6);
    EXPECT_NEAR(frequencies[31] / 9.418306e-8, 1, 1e-6);
  }
}

TEST(HfConfig, EachFamilyHasItsOwnDefaults) {
  EXPECT_EQ(parse_hf_fields("gpt2", R"("n_inner": null)"), nn::GptConfig::preset("gpt2"));
  EXPECT_EQ(parse_hf_fields("gpt2", R"("num_hidden_layers": 3)").layers, 3);

  const char* const sizes = R"("hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": null)";
  const nn::GptConfig llama = parse_hf_fields("llama", sizes);
  EXPECT_EQ(std::tuple(llama.kv_heads, llama.head_dim, llama.norm_epsilon, llama.rope_theta),
            std::tuple(4, 8, 1e-6, 1e4));
  EXPECT_FALSE(llama.tie_embeddings || llama.qkv_bias || llama.out_bias || llama.mlp_bias || llama.qk_norm);
  const nn::GptConfig qwen2 = parse_hf_fields("qwen2", sizes), qwen3 = parse_hf_fields("qwen3", sizes);
  EXPECT_TRUE(qwen2.qkv_bias && !qwen2.out_bias);
  EXPECT_TRUE(qwen3.qk_norm && qwen3.head_dim == 128);
  EXPECT_EQ(parse_hf_fields("mistral", sizes).sliding_window, 4096);
  EXPECT_FALSE(parse_hf_fields("mistral", R"("sliding_window": null)").has_window());
}

TEST(HfConfig, RefusesByNameWhatChangesTheMathematics) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"gemma", R"("vocab_size": 8)", "model_type"},
      {"gpt2", R"("activation_function": "gelu")", "activation_function"},
      {"gpt2", R"("scale_attn_weights": false)", "scale_attn_weights"},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "scale_attn_by_inverse_layer_idx"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
      {"gpt2", R"("pruned_heads": {"0": [1]})", "pruned_heads"},
      {"gpt2", R"("n_head": 7)", "n_head"},
      {"gpt2", R"("n_head": 0)", "n_head"},
      {"gpt2", R"("n_layer": 1000000000)", "n_layer"},
      {"gpt2", R"("n_embd": "768")", "n_embd"},
      {"gpt2", R"("layer_norm_epsilon": -1)", "layer_norm_epsilon"},
      {"llama", R"("hidden_act": "relu")", "relu"},
      {"llama", R"("rope_scaling": {"type": "yarn", "factor": 4, "beta": 1})", "rope_scaling.beta"},
      {"llama", R"("rope_parameters": {"rope_type": "dynamic"})", "dynamic"},
      {"llama", R"("rope_scaling": {"factor": 4})", "rope_type"},
      {"llama", R"("rope_scaling": {"rope_type": "llama3", "factor": 4})", "low_freq_factor"},
      {"llama", R"("rope_theta": 10, "rope_parameters": {"rope_theta": 20})", "disagrees"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_interleaved": true)", "rope_interleaved"},
      {"llama", R"("num_key_value_heads": 5)", "num_key_value_heads"},
      {"llama", R"("head_dim": 7)", "head_dim"},
      {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"qwen2", R"("layer_types": ["full_attention"])", "layer_types"},
      {"llama", R"("layer_types": ["sliding_attention"])", "layer_types"},
      {"llama", R"("per_layer_config": {"0": {"head_dim": 8}})", "per_layer_config"},
      {"qwen3", R"("num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"])",
       "sliding_attention"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refuses([&] { parse_hf_fields(test[0], test[1]); }, {"config.json", test[2]})) << test[1];
  }
  EXPECT_TRUE(refuses([] { parse_hf_config("{}"); }, {"model_type"}));
  EXPECT_TRUE(refuses([] { parse_hf_config("[]"); }, {"config.json"}));
}

}  // namespace
}  // namespace wg::testing
