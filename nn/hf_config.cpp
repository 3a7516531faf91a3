// config.json, both ways. Where a key is missing, the default is that of transformers.
#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/core/json.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::nn {
namespace {

using detail::HfFamily;

struct HfFamilyNames {
  const char* model_type;
  const char* architecture;
};

/// In the order of HfFamily.
constexpr std::array<HfFamilyNames, 5> kHfFamilyNames = {{{"gpt2", "GPT2LMHeadModel"},
                                                          {"llama", "LlamaForCausalLM"},
                                                          {"qwen2", "Qwen2ForCausalLM"},
                                                          {"qwen3", "Qwen3ForCausalLM"},
                                                          {"mistral", "MistralForCausalLM"}}};

[[noreturn]] void reject_unsupported(const Json& value, std::string_view supported) {
  value.reject(fmt::format("is {}, which Widegrad does not implement; it supports {}", excerpt(value.dump()),
                           supported));
}

void require_hf_flag(const Json& json, const char* key, bool supported) {
  if (json.get<bool>(key, supported) != supported) reject_unsupported(json[key], fmt::to_string(supported));
}

void require_hf_choice(const Json& value, const std::vector<std::string_view>& supported) {
  if (std::find(supported.begin(), supported.end(), value.as<std::string>()) == supported.end()) {
    reject_unsupported(value, fmt::to_string(fmt::join(supported, ", ")));
  }
}

int64_t hf_size(const Json& json, const char* key, int64_t fallback, int64_t most) {
  return json.has(key) ? json[key].as_integer(1, most) : fallback;
}

double hf_positive(const Json& value) {
  const auto number = value.as<double>();
  if (number <= 0) value.reject(fmt::format("must be positive, got {}", number));
  return number;
}

double hf_positive(const Json& json, const char* key, double fallback) {
  return json.has(key) ? hf_positive(json[key]) : fallback;
}

/// Checked here as well as in GptConfig, so that the message has the file's own names.
void require_hf_multiple(std::string_view source, const char* key, int64_t value, const char* divisor_key,
                         int64_t divisor) {
  WG_REQUIRE(value % divisor == 0, "{}: {}, {}, must be a multiple of {}, {}", source, key, value,
             divisor_key, divisor);
}

HfFamily read_hf_family(const Json& json) {
  const Json type = json["model_type"];
  for (size_t i = 0; i < kHfFamilyNames.size(); ++i) {
    if (type.as<std::string>() == kHfFamilyNames[i].model_type) return static_cast<HfFamily>(i);
  }
  reject_unsupported(type, "gpt2, llama, mistral, qwen2 and qwen3");
}

GptConfig read_gpt2_fields(const Json& json, std::string_view source) {
  require_hf_flag(json, "scale_attn_weights", true);
  require_hf_flag(json, "scale_attn_by_inverse_layer_idx", false);
  if (json.has("activation_function")) {
    // All of these are the tanh form. Plain "gelu" is the erf form.
    require_hf_choice(json["activation_function"],
                      {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"});
  }
  // GPT2Config also takes the other models' names for its sizes, and prefers them.
  const auto size = [&](const char* key, const char* alias, int64_t fallback, int64_t most) {
    return hf_size(json, json.has(alias) ? alias : key, fallback, most);
  };
  GptConfig c;
  c.vocab_size = hf_size(json, "vocab_size", c.vocab_size, GptConfig::kMaxVocabSize);
  c.context_length =
      size("n_positions", "max_position_embeddings", c.context_length, GptConfig::kMaxContextLength);
  c.layers = size("n_layer", "num_hidden_layers", c.layers, GptConfig::kMaxLayers);
  c.width = size("n_embd", "hidden_size", c.width, GptConfig::kMaxWidth);
  c.heads = size("n_head", "num_attention_heads", c.heads, GptConfig::kMaxWidth);
  c.mlp_width = hf_size(json, "n_inner", 0, GptConfig::kMaxWidth);
  c.norm_epsilon = hf_positive(json, "layer_norm_epsilon", c.norm_epsilon);
  require_hf_multiple(source, "n_embd", c.width, "n_head", c.heads);
  return c;
}

void require_full_rotation(const Json& json) {
  if (json.get<double>("partial_rotary_factor", 1) != 1)
    reject_unsupported(json["partial_rotary_factor"], "1");
}

/// Reads "rope_scaling", or "rope_parameters" as transformers 5 calls it.
void read_rope_object(const Json& rope, GptConfig& c) {
  require_full_rotation(rope);
  c.rope_theta = hf_positive(rope, "rope_theta", c.rope_theta);
  c.rope_scaling.reset();
  const char* const type_key = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  if (!rope.has(type_key)) {
    for (const auto& [key, value] : rope.members()) {
      if (key != "rope_theta" && !value.is_null()) value.reject("needs a rope_type beside it");
    }
    return;
  }
  require_hf_choice(rope[type_key], {"default", "llama3"});
  if (rope.get<std::string>(type_key) == "default") return;
  c.rope_scaling = {hf_positive(rope["factor"]), hf_positive(rope["low_freq_factor"]),
                    hf_positive(rope["high_freq_factor"]),
                    rope["original_max_position_embeddings"].as_integer(1, GptConfig::kMaxContextLength)};
}

void read_rope_fields(const Json& json, GptConfig& c) {
  require_full_rotation(json);
  require_hf_flag(json, "rope_interleaved", false);
  c.rope_theta = hf_positive(json, "rope_theta", c.rope_theta);
  if (json.has("rope_scaling")) read_rope_object(json["rope_scaling"], c);
  if (!json.has("rope_parameters")) return;

  // Releases of transformers differ in which spelling wins, so a file that has both has to agree with itself.
  const GptConfig old = c;
  read_rope_object(json["rope_parameters"], c);
  if (json.has("rope_theta") && c.rope_theta != old.rope_theta) {
    json["rope_theta"].reject("disagrees with rope_parameters; remove the one that is wrong");
  }
  if (json.has("rope_scaling") && (c.rope_scaling != old.rope_scaling)) {
    json["rope_scaling"].reject("disagrees with rope_parameters; remove the one that is wrong");
  }
}

/// A key that is null, unlike one that is absent, does not take its default.
bool is_null_in(const Json& json, std::string_view key) {
  return std::ranges::any_of(json.members(),
                             [&](const auto& field) { return field.first == key && field.second.is_null(); });
}

GptConfig read_llama_fields(const Json& json, HfFamily family, std::string_view source) {
  const bool llama = family == HfFamily::llama, mistral = family == HfFamily::mistral;
  GptConfig c{.norm = NormKind::rms, .activation = Activation::swiglu, .positions = Positions::rotary};
  if (!mistral) {
    require_hf_flag(json, "use_sliding_window", false);
  } else if (is_null_in(json, "sliding_window")) {
    c.sliding_window = GptConfig::kWholeWindow;
  } else {
    c.sliding_window = hf_size(json, "sliding_window", 4096, GptConfig::kMaxContextLength);
  }
  if (json.has("hidden_act")) require_hf_choice(json["hidden_act"], {"silu", "swish"});
  if (json.has("layer_types")) {
    for (const Json& type : json["layer_types"].elements())
      require_hf_choice(type, {c.has_window() ? "sliding_attention" : "full_attention"});
  }

  c.vocab_size = hf_size(json, "vocab_size", llama || mistral ? 32000 : 151936, GptConfig::kMaxVocabSize);
  c.context_length = hf_size(json, "max_position_embeddings",
                             llama     ? 2048
                             : mistral ? 131072
                                       : 32768,
                             GptConfig::kMaxContextLength);
  c.layers = hf_size(json, "num_hidden_layers", 32, GptConfig::kMaxLayers);
  c.width = hf_size(json, "hidden_size", 4096, GptConfig::kMaxWidth);
  c.heads = hf_size(json, "num_attention_heads", 32, GptConfig::kMaxWidth);
  c.kv_heads =
      hf_size(json, "num_key_value_heads", mistral && !is_null_in(json, "num_key_value_heads") ? 8 : c.heads,
              GptConfig::kMaxWidth);
  c.head_dim = hf_size(json, "head_dim", family == HfFamily::qwen3 ? 128 : 0, GptConfig::kMaxHeadDim);
  c.mlp_width = hf_size(json, "intermediate_size",
                        llama     ? 11008
                        : mistral ? 14336
                                  : 22016,
                        GptConfig::kMaxWidth);
  c.norm_epsilon = hf_positive(json, "rms_norm_eps", 1e-6);
  // Qwen2 has its q, k and v biases whatever the file says, and Mistral has none.
  c.out_bias = family != HfFamily::qwen2 && !mistral && json.get<bool>("attention_bias", false);
  c.qkv_bias = family == HfFamily::qwen2 || c.out_bias;
  c.mlp_bias = llama && json.get<bool>("mlp_bias", false);
  c.qk_norm = family == HfFamily::qwen3;
  read_rope_fields(json, c);
  require_hf_multiple(source, "num_attention_heads", c.heads, "num_key_value_heads", c.kv_heads);
  if (llama || c.head_dim == 0) {
    require_hf_multiple(source, "hidden_size", c.width, "num_attention_heads", c.heads);
  }
  return c;
}

using HfFields = std::map<std::string, Json>;

HfFields gpt2_fields(const GptConfig& c) {
  return {{"n_positions", c.context_length},
          {"n_ctx", c.context_length},  // llama.cpp's converter reads this one
          {"n_layer", c.layers},
          {"n_embd", c.width},
          {"n_head", c.heads},
          {"n_inner", c.mlp_width},
          {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", c.norm_epsilon},
          {"attn_pdrop", 0.0},
          {"embd_pdrop", 0.0},
          {"resid_pdrop", 0.0}};
}

HfFields llama_fields(const GptConfig& c, HfFamily family) {
  HfFields fields = {{"max_position_embeddings", c.context_length},
                     {"num_hidden_layers", c.layers},
                     {"hidden_size", c.width},
                     {"num_attention_heads", c.heads},
                     {"num_key_value_heads", c.kv_heads},
                     {"head_dim", c.head_dim},
                     {"intermediate_size", c.mlp_width},
                     {"hidden_act", "silu"},
                     {"rms_norm_eps", c.norm_epsilon},
                     {"rope_theta", c.rope_theta}};
  HfFields rope = {{"rope_type", "default"}};
  if (const auto& s = c.rope_scaling) {
    fields["rope_scaling"] = rope = {{"rope_type", "llama3"},
                                     {"factor", s->factor},
                                     {"low_freq_factor", s->low_frequency_factor},
                                     {"high_freq_factor", s->high_frequency_factor},
                                     {"original_max_position_embeddings", s->original_context_length}};
  }
  rope["rope_theta"] = c.rope_theta;
  fields["rope_parameters"] = rope;
  if (family == HfFamily::mistral) {
    fields["sliding_window"] = c.has_window() ? Json(c.sliding_window) : Json();
  } else if (family != HfFamily::qwen2) {
    fields["attention_bias"] = c.out_bias;
  }
  if (family == HfFamily::llama) fields["mlp_bias"] = c.mlp_bias;
  return fields;
}

}  // namespace

std::vector<std::string> detail::hf_model_types() {
  std::vector<std::string> types;
  types.reserve(kHfFamilyNames.size());
  for (const HfFamilyNames& names : kHfFamilyNames) types.emplace_back(names.model_type);
  return types;
}

GptConfig detail::read_hf_fields(const Json& json) {
  const std::string& source = json.source();
  const HfFamily family = read_hf_family(json);
  require_hf_flag(json, "add_cross_attention", false);
  require_hf_flag(json, "is_causal", true);
  if (json.has("quantization_config")) {
    json["quantization_config"].reject(
        "is set, and Widegrad reads no quantised weights; use the original model");
  }
  if (json.has("pruned_heads") && !json["pruned_heads"].members().empty()) {
    reject_unsupported(json["pruned_heads"], "{}");
  }

  const bool gpt2 = family == HfFamily::gpt2;
  GptConfig config = gpt2 ? read_gpt2_fields(json, source) : read_llama_fields(json, family, source);
  config.tie_embeddings = json.get<bool>("tie_word_embeddings", gpt2);
  config.init_stddev = hf_positive(json, "initializer_range", config.init_stddev);
  try {
    return config.resolved();
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

Json detail::hf_fields(const GptConfig& config) {
  const HfFamily family = hf_family(config);
  const HfFamilyNames& names = kHfFamilyNames[static_cast<size_t>(family)];
  HfFields fields = family == HfFamily::gpt2 ? gpt2_fields(config) : llama_fields(config, family);
  fields["model_type"] = names.model_type;
  fields["architectures"] = std::vector{names.architecture};
  fields["vocab_size"] = config.vocab_size;
  fields["tie_word_embeddings"] = config.tie_embeddings;
  fields["initializer_range"] = config.init_stddev;
  return fields;
}

}  // namespace wg::nn
