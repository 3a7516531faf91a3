// A tiny config.json of each family that is an architecture of its own.
#pragma once

#include <widegrad/nn/config_keys.h>

namespace wg::testing {

inline const std::map<std::string, std::string>& tiny_family_keys() {
  static const std::string delta =
      R"("full_attention_interval": 2, "linear_num_key_heads": 1, "linear_key_head_dim": 8, "linear_num_value_heads": 2, "linear_value_head_dim": 8, "partial_rotary_factor": 0.5)";
  static const std::string experts =
      R"("num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16)";
  static const std::map<std::string, std::string> keys = {
      {"gemma3_text",
       R"("sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5, "rope_scaling": {"rope_type": "linear", "factor": 8})"},
      {"granite",
       R"("embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2)"},
      {"lfm2", R"("full_attn_idxs": [1], "conv_bias": true, "block_multiple_of": 16)"},
      {"ministral3",
       R"("rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 3, "llama_4_scaling_beta": 0.5})"},
      {"olmo2", R"("attention_bias": true)"},
      {"olmo3",
       R"("sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16})"},
      {"phi3",
       R"("partial_rotary_factor": 0.5, "original_max_position_embeddings": 16, "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 5]})"},
      {"qwen3_moe", experts + R"(, "mlp_only_layers": [0], "norm_topk_prob": true)"},
      {"qwen3_5_text", delta},
      {"qwen3_5_moe_text", delta + ", " + experts + R"(, "shared_expert_intermediate_size": 16)"},
      {"smollm3", R"("no_rope_layer_interval": 2, "use_sliding_window": true, "sliding_window": 4)"}};
  return keys;
}

inline Json tiny_family_file(const std::string& type, const Json::Members& changes = {}) {
  nn::ConfigKeys file(Json::parse(
      R"({"vocab_size": 65, "max_position_embeddings": 64, "num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 32, )" +
          tiny_family_keys().at(type) + "}",
      "config.json"));
  file.set("model_type", type);
  for (const auto& [key, value] : changes) file.set(key, value);
  return file.values;
}

}  // namespace wg::testing
