#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include <widegrad/core/format.h>
#include <widegrad/core/json.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/config_values.h>
#include <widegrad/nn/gpt_config.h>

namespace wg::nn {
namespace {

constexpr int64_t kGptConfigVersion = 1;

/// Those sizes with Qwen2.5's mathematics.
GptConfig like_qwen(GptConfig config) {
  config.context_length = 32768;
  config.norm = NormKind::rms;
  config.norm_epsilon = 1e-6;
  config.activation = Activation::swiglu;
  config.positions = Positions::rotary;
  config.rope_theta = 1e6;
  config.out_bias = config.mlp_bias = false;
  return config;
}

const std::vector<std::pair<std::string, GptConfig>>& gpt_presets() {
  static const std::vector<std::pair<std::string, GptConfig>> presets = {
      {"tiny", {.vocab_size = 256, .context_length = 64, .layers = 2, .width = 64, .heads = 4}},
      {"small", {.vocab_size = 256, .context_length = 256, .layers = 4, .width = 256, .heads = 4}},
      {"gpt2", {}},
      {"gpt2-medium", {.layers = 24, .width = 1024, .heads = 16}},
      {"gpt2-large", {.layers = 36, .width = 1280, .heads = 20}},
      {"gpt2-xl", {.layers = 48, .width = 1600, .heads = 25}},
      {"llama-tiny",
       {.vocab_size = 256,
        .context_length = 64,
        .layers = 2,
        .width = 64,
        .heads = 4,
        .kv_heads = 2,
        .mlp_width = 192,
        .norm = NormKind::rms,
        .activation = Activation::swiglu,
        .positions = Positions::rotary,
        .qkv_bias = false,
        .out_bias = false,
        .mlp_bias = false}},
      {"smollm2-135m-shape",
       {.vocab_size = 49152,
        .context_length = 8192,
        .layers = 30,
        .width = 576,
        .heads = 9,
        .kv_heads = 3,
        .mlp_width = 1536,
        .norm = NormKind::rms,
        .activation = Activation::swiglu,
        .positions = Positions::rotary,
        .rope_theta = 1e5,
        .qkv_bias = false,
        .out_bias = false,
        .mlp_bias = false}},
      {"qwen2.5-0.5b-shape", like_qwen({.vocab_size = 151936,
                                        .layers = 24,
                                        .width = 896,
                                        .heads = 14,
                                        .kv_heads = 2,
                                        .mlp_width = 4864})},
      {"qwen2.5-1.5b-shape", like_qwen({.vocab_size = 151936,
                                        .layers = 28,
                                        .width = 1536,
                                        .heads = 12,
                                        .kv_heads = 2,
                                        .mlp_width = 8960})},
      {"qwen2.5-7b-shape", like_qwen({.vocab_size = 152064,
                                      .layers = 28,
                                      .width = 3584,
                                      .heads = 28,
                                      .kv_heads = 4,
                                      .mlp_width = 18944,
                                      .tie_embeddings = false})},
      {"qwen3-8b-shape", like_qwen({.vocab_size = 151936,
                                    .layers = 36,
                                    .width = 4096,
                                    .heads = 32,
                                    .kv_heads = 8,
                                    .mlp_width = 12288,
                                    .qkv_bias = false,
                                    .qk_norm = true,
                                    .tie_embeddings = false})},
  };
  return presets;
}

/// Calls f(key, field) for what the JSON form holds. Files depend on these keys, so they never change; a
/// field that is added later has to be optional.
template <class Config, class F>
void visit_stored_fields(Config& c, F&& f) {
  f("vocab_size", c.vocab_size);
  f("context_length", c.context_length);
  f("layers", c.layers);
  f("width", c.width);
  f("heads", c.heads);
  f("kv_heads", c.kv_heads);
  f("head_dim", c.head_dim);
  f("mlp_width", c.mlp_width);
  f("norm", c.norm);
  f("norm_epsilon", c.norm_epsilon);
  f("activation", c.activation);
  f("positions", c.positions);
  f("rope_theta", c.rope_theta);
  f("rope_scaling", c.rope_scaling);
  f("qkv_bias", c.qkv_bias);
  f("out_bias", c.out_bias);
  f("mlp_bias", c.mlp_bias);
  f("qk_norm", c.qk_norm);
  f("tie_embeddings", c.tie_embeddings);
  f("init_stddev", c.init_stddev);
  f("sliding_window", c.sliding_window);
  f("windowed", c.windowed);
  f("partial_rotary_factor", c.partial_rotary_factor);
}

template <class Enum>
using Spellings = std::map<Enum, std::string_view>;

Spellings<NormKind> spellings(NormKind /*type*/) {
  return {{NormKind::layer, "layer"}, {NormKind::rms, "rms"}};
}
Spellings<Activation> spellings(Activation /*type*/) {
  return {{Activation::gelu, "gelu_tanh"}, {Activation::swiglu, "swiglu"}, {Activation::geglu, "geglu"}};
}
Spellings<Positions> spellings(Positions /*type*/) {
  return {{Positions::learned, "learned"}, {Positions::rotary, "rotary"}};
}

template <class T>
Json stored_value(const T& value) {
  if constexpr (std::is_same_v<T, double>) {
    return detail::stored_number(value);
  } else if constexpr (std::is_enum_v<T>) {
    return spellings(value).at(value);
  } else if constexpr (std::is_same_v<T, std::optional<RopeScaling>>) {
    return value ? to_json(*value) : Json();
  } else {
    return value;
  }
}

template <class T>
void read_stored_value(const Json& value, T& field, const GptConfig& so_far) {
  if constexpr (std::is_arithmetic_v<T>) {
    field = value.as<T>();
  } else if constexpr (std::is_enum_v<T>) {
    for (const auto& [choice, name] : spellings(field)) {
      field = choice;
      if (name == value.as<std::string>()) return;
    }
    value.reject(fmt::format("is {}, which this release does not know", excerpt(value.dump())));
  } else if constexpr (std::is_same_v<T, std::vector<bool>>) {
    for (const Json& each : value.elements()) field.push_back(each.as<bool>());
  } else {
    field = read_rope_scaling(value, so_far.context_length);
  }
}

void require_config_size(const char* field, int64_t value, int64_t most) {
  WG_REQUIRE(value >= 1 && value <= most, "the model's {} has to be from 1 to {}, got {}", field, most,
             value);
}

}  // namespace

GptConfig GptConfig::preset(std::string_view name, int64_t min_context_length) {
  for (auto [candidate, config] : gpt_presets()) {
    if (candidate != name) continue;
    config.context_length = std::max(config.context_length, min_context_length);
    return config;
  }
  refuse("there is no model preset '{}'; choose from {}", excerpt(name),
         fmt::to_string(fmt::join(preset_names(), ", ")));
}

std::vector<std::string> GptConfig::preset_names() {
  std::vector<std::string> names;
  for (const auto& preset : gpt_presets()) names.push_back(preset.first);
  return names;
}

GptConfig GptConfig::resolved() const {
  GptConfig c = *this;
  require_config_size("vocab_size", vocab_size, kMaxVocabSize);
  require_config_size("context_length", context_length, kMaxContextLength);
  require_config_size("layers", layers, kMaxLayers);
  require_config_size("width", width, kMaxWidth);
  require_config_size("heads", heads, kMaxWidth);
  if (kv_heads == 0) c.kv_heads = heads;
  if (mlp_width == 0) c.mlp_width = 4 * width;
  if (head_dim == 0) {
    WG_REQUIRE(width % heads == 0, "the model's width, {}, has to be a multiple of its {} heads", width,
               heads);
    c.head_dim = width / heads;
  }
  WG_REQUIRE(c.kv_heads > 0 && heads % c.kv_heads == 0,
             "the model's kv_heads, {}, has to divide its {} heads", kv_heads, heads);
  require_config_size("head_dim", c.head_dim, kMaxHeadDim);
  require_config_size("heads * head_dim", heads * c.head_dim, kMaxWidth);
  require_config_size("mlp_width", c.mlp_width, kMaxWidth);
  if (sliding_window != 0) require_config_size("sliding_window", sliding_window, kMaxContextLength);
  detail::require_positive("norm_epsilon", norm_epsilon);
  detail::require_positive("init_stddev", init_stddev);
  detail::require_positive("rope_theta", rope_theta);
  WG_REQUIRE(windowed.empty() || std::ssize(windowed) == layers,
             "the model's `windowed` needs a value for each of its {} layers, got {}", layers,
             windowed.size());
  if (!has_window() || std::ranges::count(windowed, false) == 0) c.windowed.clear();

  if (positions == Positions::rotary) {
    WG_REQUIRE(partial_rotary_factor > 0 && partial_rotary_factor <= 1,
               "the model's partial_rotary_factor has to be above 0 and at most 1, got {}",
               partial_rotary_factor);
    const Rope turning = c.rope();
    WG_REQUIRE(
        partial_rotary_factor == 1 || (turning.size > 0 && turning.size % 2 == 0 && c.head_dim % 2 == 0),
        "the model's head_dim and the part that its partial_rotary_factor turns have to be even, got {} and "
        "{}",
        c.head_dim, turning.size);
    turning.validate();
  } else {
    WG_REQUIRE(!qk_norm && !rope_scaling && partial_rotary_factor == 1,
               "the model's qk_norm, rope_scaling and partial_rotary_factor need rotary positions");
  }
  return c;
}

double GptConfig::residual_init_stddev() const { return init_stddev / std::sqrt(2.0 * layers); }

Rope GptConfig::rope() const {
  return {static_cast<int64_t>(double(head_dim) * partial_rotary_factor), rope_theta, rope_scaling,
          context_length};
}

Json::Members GptConfig::members() const {
  Json::Members all;
  visit_stored_fields(
      *this, [&](const char* key, const auto& value) { all.emplace_back(key, stored_value(value)); });
  return all;
}

std::string GptConfig::to_json() const {
  Json::Members fields = resolved().members();
  fields.emplace(fields.begin(), "version", kGptConfigVersion);
  // A model that has no use for these is stored as it was before they existed.
  const std::map<std::string, std::string> unused = {
      {"sliding_window", "0"}, {"windowed", "[]"}, {"partial_rotary_factor", "1"}};
  std::erase_if(fields, [&](const auto& field) {
    return unused.contains(field.first) && unused.at(field.first) == field.second.dump();
  });
  return Json::object(fields).line();
}

GptConfig GptConfig::from_json(std::string_view text, std::string_view source) {
  const Json json = Json::parse(text, std::string(source));
  if (const auto version = json.get<int64_t>("version", kGptConfigVersion); version != kGptConfigVersion) {
    json["version"].reject(fmt::format("is {}, and this release reads version {}; use a newer Widegrad",
                                       version, kGptConfigVersion));
  }
  GptConfig config;
  // A field that is absent keeps its default, as it had in the release that did not store it yet.
  std::vector<std::string_view> known = {"version"};
  visit_stored_fields(config, [&](const char* key, auto& field) {
    known.emplace_back(key);
    if (json.has(key)) read_stored_value(json[key], field, config);
  });
  for (const auto& [key, value] : json.members()) {
    if (std::ranges::count(known, key) == 0)
      value.reject("is not known to this release; use a newer Widegrad");
  }
  try {
    return config.resolved();
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

std::string describe(const GptConfig& config) {
  return fmt::format("{}, width {}, {}, vocabulary {}, context {}{}", format_count(config.layers, "layer"),
                     config.width, format_count(config.heads, "head"), config.vocab_size,
                     config.context_length,
                     config.has_window() ? fmt::format(", window {}", config.sliding_window) : "");
}

}  // namespace wg::nn
