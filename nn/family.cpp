// A family's config, its model, and the architecture that it makes.
#include <algorithm>

#include <widegrad/autograd/modes.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/nn/config_values.h>
#include <widegrad/nn/family_files.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::nn {
namespace {

constexpr const char* kFullAttention = "full_attention";
constexpr const char* kSlidingAttention = "sliding_attention";
constexpr const char* kPaddingKey = "pad_token_id";

/// Fills in the fields from the keys, with errors that name those.
void read_gpt_fields(FamilyConfig& c) {
  const auto size = [&](const char* key, int64_t& field, int64_t most) { field = c.count(key, 1, most); };
  size("vocab_size", c.vocab_size, GptConfig::kMaxVocabSize);
  size("context_length", c.context_length, GptConfig::kMaxContextLength);
  size("layers", c.layers, GptConfig::kMaxLayers);
  size("width", c.width, GptConfig::kMaxWidth);
  size("heads", c.heads, GptConfig::kMaxWidth);
  if (c.has("kv_heads")) size("kv_heads", c.kv_heads, GptConfig::kMaxWidth);
  if (c.has("head_dim")) size("head_dim", c.head_dim, GptConfig::kMaxHeadDim);
  if (c.has("mlp_width")) size("mlp_width", c.mlp_width, GptConfig::kMaxWidth);
  if (c.has("sliding_window")) c.sliding_window = c.count("sliding_window", 0, GptConfig::kMaxContextLength);
  c.norm_epsilon = c.positive("norm_epsilon");
  c.init_stddev = c.positive("init_stddev");
  c.tie_embeddings = c.flag("tie_embeddings");
  if (c.has("attention_bias")) c.qkv_bias = c.out_bias = c.flag("attention_bias");
  if (c.has("mlp_bias")) c.mlp_bias = c.flag("mlp_bias");

  if (c.has("kv_heads")) c.require_multiple("heads", "kv_heads");
  if (!c.has("head_dim")) c.require_multiple("width", "heads");
  if (c.positions != Positions::rotary) return;
  if (c.has("partial_rotary_factor")) c.partial_rotary_factor = c.positive("partial_rotary_factor");
  if (const int64_t head = c.width / c.heads;
      !c.has("head_dim") &&
      (head % 2 != 0 || int64_t(double(head) * std::min(c.partial_rotary_factor, 1.0)) % 2 != 0))
    c.reject("width", fmt::format("over {} gives heads of {}, and RoPE needs an even size, also of the part "
                                  "that any partial_rotary_factor turns",
                                  c.name_of("heads"), head));
  c.rope_theta = c.positive("rope_theta");
  c.rope_scaling = read_rope_scaling(c.at("rope_scaling"), c.context_length);
}

/// The RoPE of the layers that have a window.
Rope local_rope(const FamilyConfig& c) {
  Rope rope = c.rope();
  rope.theta = c.positive("local_rope_theta");
  rope.scaling = read_rope_scaling(c.at("local_rope_scaling"), c.context_length);
  return rope;
}

class FamilyModel : public Decoder {
 public:
  FamilyModel(const Family& family, const FamilyConfig& config, const ModelOptions& options)
      : Decoder(options_for(family, config, options), options),
        details_(family.type + ", " + describe(config)) {}

  std::string details() const override { return details_; }

 private:
  static DecoderOptions options_for(const Family& family, const FamilyConfig& c,
                                    const ModelOptions& options) {
    DecoderOptions model = decoder_options(c, options);
    model.make_block = [&](int64_t layer) {
      BlockOptions block = block_options(c, layer, options);
      if (c.has("local_rope_theta") && !c.is_full_attention(layer)) block.rope = local_rope(c);
      return family.block ? family.block(c, layer, block) : std::make_unique<Block>(block);
    };
    if (c.has(kPaddingKey)) model.padding_id = c.at(kPaddingKey).as<int>();
    if (family.ends) family.ends(c, model);
    return model;
  }

  std::string details_;
};

/// The keys of an architecture's config, each as it is stored.
Json stored_config(const Family& family, const FamilyConfig& c) {
  ConfigKeys all = c, stored;
  for (const auto& [key, value] : c.members()) all.set(key, value);
  if (c.has("local_rope_scaling")) {
    const std::optional<RopeScaling> scaling = local_rope(c).scaling;
    all.set("local_rope_scaling", scaling ? to_json(*scaling) : Json());
  }
  for (const auto& known : family.keys) {
    const std::string key = detail::own_key(known.first);
    stored.set(key, all.at(key).is_number() ? detail::stored_number(all.at(key).as<double>()) : all.at(key));
  }
  stored.set(detail::kOtherKeys,
             Json::object(c.has(detail::kOtherKeys) ? c.at(detail::kOtherKeys).members() : Json::Members()));
  if (family.wrapper) stored.set(detail::kWrapperKey, c.at(detail::kWrapperKey));
  return stored.values;
}

}  // namespace

std::vector<Json> FamilyConfig::per_layer(const std::string& key) const {
  std::vector<Json> list = at(key).elements();
  if (std::ssize(list) != layers)
    reject(key, fmt::format("has {} values, and {} is {}", list.size(), name_of("layers"), layers));
  return list;
}

void FamilyConfig::settle_layer_types(const std::string& other,
                                      const std::function<bool(int64_t)>& is_other) {
  if (!has("layer_types")) {
    std::vector<std::string> types(layers, kFullAttention);
    for (int64_t layer = 0; layer < layers; ++layer)
      if (is_other(layer)) types[layer] = other;
    set("layer_types", types);
  }
  windowed.clear();
  for (const Json& type : per_layer("layer_types")) {
    const auto name = type.as<std::string>();
    if (name != kFullAttention && name != other)
      detail::reject_unsupported(type, fmt::format("{} and {}", kFullAttention, other));
    windowed.push_back(name == kSlidingAttention);
    if (windowed.back() && !has_window())
      reject("layer_types",
             "has sliding_attention, and there is no sliding_window, or use_sliding_window is false");
  }
}

bool FamilyConfig::is_full_attention(int64_t layer) const {
  return per_layer("layer_types").at(layer).as<std::string>() == kFullAttention;
}

FamilyConfig detail::settled(const Family& family, const ConfigKeys& keys) {
  FamilyConfig c = {family.base, keys};
  read_gpt_fields(c);
  if (c.has(kPaddingKey)) {
    // As in PyTorch, a negative one counts from the end. A default may be beyond a small vocabulary.
    const auto id = c.at(kPaddingKey).as<int64_t>();
    c.set(kPaddingKey,
          id >= -c.vocab_size && id < c.vocab_size ? Json((id + c.vocab_size) % c.vocab_size) : Json());
  }
  // With a RoPE for each kind of layer, transformers looks for this key in the wrong place.
  for (const char* key : {"rope_scaling", "local_rope_scaling"}) {
    if (c.has("local_rope_theta") && c.has(key) && !c.at(key).get<bool>("truncate", true))
      c.reject(key, "has truncate set to false, which transformers ignores in this family");
  }
  if (family.settle) family.settle(c);
  if (c.has("layer_types") && !family.keys.contains("layer_types")) {
    const char* const kind = c.has_window() ? kSlidingAttention : kFullAttention;
    for (const Json& type : c.at("layer_types").elements())
      if (type.as<std::string>() != kind) reject_unsupported(type, kind);
  }
  try {
    static_cast<GptConfig&>(c) = c.resolved();
    if (c.has("local_rope_theta")) local_rope(c).validate();
  } catch (const InputError& error) {
    if (std::string_view(error.what()).starts_with(c.source)) throw;
    refuse("{}: {}", c.source, error.what());
  }
  return c;
}

Family Family::derive(std::string new_type, std::string new_class,
                      const std::map<std::string, Json>& new_keys) const {
  Family family = *this;
  family.type = std::move(new_type);
  family.model_class = std::move(new_class);
  for (const auto& [key, value] : new_keys) family.keys[key] = value;
  family.presets.clear();
  family.wrapper.reset();
  return family;
}

void Family::name(const std::map<std::string, std::string>& new_names) {
  for (const auto& [own, theirs] : new_names) names[own] = theirs;
}

Architecture family_architecture(Family described) {
  described.keys.emplace(kPaddingKey, Json());
  const auto family = std::make_shared<const Family>(std::move(described));
  const auto settle = [family](const Json& config) { return detail::settled(*family, ConfigKeys(config)); };

  Architecture architecture{.name = family->type, .presets = family->presets};
  for (const auto& [key, value] : family->keys)
    architecture.defaults.emplace_back(detail::own_key(key), value);
  architecture.defaults.emplace_back(detail::kOtherKeys, Json());
  if (family->wrapper) architecture.defaults.emplace_back(detail::kWrapperKey, Json());
  architecture.resolve = [=](const Json& config) { return stored_config(*family, settle(config)); };
  architecture.build = [=](const Json& config, const ModelOptions& options) {
    return std::make_unique<FamilyModel>(*family, settle(config), options);
  };

  HfMapping& mapping = architecture.hugging_face.emplace();
  mapping.model_types = {family->type};
  if (family->wrapper) mapping.model_types.push_back(family->wrapper->type);
  mapping.other_parts = family->other_parts;
  mapping.read_config = [=](const Json& file) {
    return stored_config(*family, detail::settled(*family, detail::read_family_keys(*family, file)));
  };
  mapping.write_config = [=](const Json& config) {
    return detail::write_family_keys(*family, ConfigKeys(config));
  };
  mapping.tensors = [=](const LanguageModel& model, const Json& config) {
    const auto standard = [&] {
      const ShapesOnly shapes;
      const RandomScope unseen({});
      return FamilyModel(*family, settle(config), {.device = Device::cpu()});
    }();
    return detail::family_tensors(*family, model, standard, config.has(detail::kWrapperKey));
  };
  mapping.as_stored = [=](HfTensor tensor, const Json& config) {
    if (family->wrapper && family->wrapper->head_inside && config.has(detail::kWrapperKey))
      tensor.name = "language_model." + detail::text_model_name(tensor.name);
    return family->experts_apart ? detail::experts_apart(tensor) : std::vector{tensor};
  };
  return architecture;
}

}  // namespace wg::nn
