// A family's config.json, both ways.
#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/nn/config_values.h>
#include <widegrad/nn/family_files.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::nn::detail {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kPartialRotary = "partial_rotary_factor";

bool has_rope(const Family& family) { return family.base.positions == Positions::rotary; }
bool has_local_rope(const Family& family) { return family.keys.contains("local_rope_theta"); }

/// Removes those keys, and refuses any other values of them.
void take_only(ConfigKeys& file, const std::map<std::string, std::vector<Json>>& only) {
  for (const auto& [key, supported] : only) {
    const Json value = file.take(key);
    std::vector<std::string> texts;
    for (const Json& each : supported) texts.push_back(each.dump());
    if (!value.is_null() && std::ranges::count(texts, value.dump()) == 0)
      reject_unsupported(value, fmt::to_string(fmt::join(texts, ", ")));
  }
}

/// What transformers reads from any model's config.
void take_general_keys(ConfigKeys& file) {
  if (file.has("quantization_config"))
    file.reject("quantization_config",
                "is set, and Widegrad reads no quantised weights; use the original model");
  take_only(file, {{"is_causal", {true}},
                   {"is_encoder_decoder", {false}},
                   {"add_cross_attention", {false}},
                   {"rope_interleaved", {false}},
                   {"pruned_heads", {Json::object({})}},
                   {"per_layer_config", {Json::object({})}}});
}

/// Without what an export writes anew, or that tells of the machine or the code that saved the file.
Json keys_to_keep(const Json& object) {
  static const std::vector<std::string> dropped = {
      "dtype",        "torch_dtype", "transformers_version", "transformers_weights", "auto_map",
      "name_or_path", kHfRunKey};
  Json::Members kept;
  for (const auto& [key, value] : object.members()) {
    if (key.starts_with('_') || std::ranges::count(dropped, key) > 0) continue;
    kept.emplace_back(key, key.ends_with("_config") && value.is_object() ? keys_to_keep(value) : value);
  }
  return Json::object(kept);
}

Json rest_of(ConfigKeys file) {
  for (const char* key : kHfTokenIds) file.take(key);
  return keys_to_keep(file.values);
}

/// The text model's keys, and in them the wrapper's.
ConfigKeys unwrapped(const Family& family, const Wrapper& wrapper, ConfigKeys outer) {
  take_general_keys(outer);
  if (!outer.has("text_config")) outer.reject("text_config", "is missing");
  ConfigKeys text(outer.take("text_config"));
  // Without one, a mistral3 holds a plain Mistral.
  if (!family.type.starts_with(wrapper.type) && !text.has("model_type"))
    text.reject("text_config", "needs a model_type");
  take_only(text, {{"model_type", {family.type, wrapper.type}}});
  text.set("tie_word_embeddings",
           outer.take("tie_word_embeddings", text.take("tie_word_embeddings", wrapper.ties_embeddings)));
  text.set(kWrapperKey, rest_of(outer));
  return text;
}

/// The scaling in an object of either spelling, as a config has it. Its other keys go to `file`.
Json take_rope_object(const Family& family, ConfigKeys& file, const std::string& theta,
                      const std::string& name, const Json& object, const Json& original) {
  ConfigKeys rope(object);
  if (rope.has("rope_theta") && file.has(theta) && rope.positive("rope_theta") != file.positive(theta))
    file.reject(theta, fmt::format("disagrees with {}; remove the one that is wrong", name));
  if (rope.has("rope_theta")) file.set(theta, rope.take("rope_theta"));
  if (rope.has(kPartialRotary)) file.set(kPartialRotary, rope.take(kPartialRotary));
  rope.take("max_position_embeddings");  // Mistral's files repeat it
  if (!original.is_null()) rope.set(kOriginalContext, original.as_integer(1, GptConfig::kMaxContextLength));
  const Json length = rope.at(kOriginalContext);
  for (const std::string& key : family.rope_keys)
    if (rope.has(key)) file.set(key, rope.take(key));
  rope.take(kOriginalContext);

  if (!rope.has("rope_type") && !rope.has("type")) {
    for (const auto& [key, value] : rope.values)
      if (!value.is_null()) value.reject("needs a rope_type beside it");
    return {};
  }
  const auto type = rope.at(rope.has("rope_type") ? "rope_type" : "type").as<std::string>();
  if (type == "llama3")
    for (const char* key : {"factor", "low_freq_factor", "high_freq_factor"}) object[key].as<double>();
  const int64_t context = file.count("max_position_embeddings", 1, GptConfig::kMaxContextLength);
  if (type != "linear") rope.set(kOriginalContext, length.is_null() ? context : length);
  const Json cleaned = Json::parse(Json::object({{name, rope.values}}).dump(), file.source)[name];
  const std::optional<RopeScaling> scaling = read_rope_scaling(cleaned, context);
  return scaling ? to_json(*scaling) : Json();
}

/// Reads "rope_scaling", and "rope_parameters" as transformers 5 calls it.
void take_rope(const Family& family, ConfigKeys& file) {
  Json parameters = file.take("rope_parameters"), original = file.take(kOriginalContext);
  if (has_local_rope(family)) {
    original = {};
    ConfigKeys kinds(parameters.is_null() ? Json::object({}) : parameters);
    if (const Json local = kinds.take("sliding_attention"); !local.is_null()) {
      file.set("local_rope_scaling",
               take_rope_object(family, file, "local_rope_theta", "rope_parameters", local, {}));
    }
    parameters = kinds.take("full_attention");
    for (const auto& [key, value] : kinds.values)
      value.reject("does not say which layers it is for; move it under full_attention or sliding_attention");
  }
  const Json old = file.take("rope_scaling");
  Json scaling =
      old.is_null() ? old : take_rope_object(family, file, "rope_theta", "rope_scaling", old, original);
  if (!parameters.is_null()) {
    // Releases of transformers differ in which spelling wins, so a file that has both has to agree with
    // itself.
    const Json other = std::exchange(
        scaling, take_rope_object(family, file, "rope_theta", "rope_parameters", parameters, original));
    if (!old.is_null() && other.dump() != scaling.dump())
      old.reject("disagrees with rope_parameters; remove the one that is wrong");
  }
  file.set("rope_scaling", scaling);
  if (!family.keys.contains(kPartialRotary)) take_only(file, {{kPartialRotary, {1, 1.0}}});
}

/// In the spellings of transformers 4 and 5.
void put_rope(const Family& family, ConfigKeys& file) {
  const auto object_for = [](const Json& stored) {
    const std::optional<RopeScaling> scaling = read_rope_scaling(stored, 0);
    return ConfigKeys(scaling ? to_json(*scaling, Spelling::transformers)
                              : Json::object({{"rope_type", "default"}}));
  };
  const Json scaling = file.take("rope_scaling");
  ConfigKeys rope = object_for(scaling);
  for (const std::string& key : family.rope_keys)
    if (const Json value = file.take(key); !value.is_null()) rope.set(key, value);
  if (!scaling.is_null()) file.set("rope_scaling", rope.values);
  rope.set("rope_theta", file.at("rope_theta"));
  if (file.has(kPartialRotary)) rope.set(kPartialRotary, file.at(kPartialRotary));
  file.set("rope_parameters", rope.values);
  if (!has_local_rope(family)) return;
  ConfigKeys local = object_for(file.take("local_rope_scaling"));
  local.set("rope_theta", file.at("local_rope_theta"));
  file.set("rope_parameters",
           Json::object({{"full_attention", rope.values}, {"sliding_attention", local.values}}));
}

}  // namespace

std::string own_key(const std::string& key) {
  static const std::map<std::string, std::string> own = {{"max_position_embeddings", "context_length"},
                                                         {"num_hidden_layers", "layers"},
                                                         {"hidden_size", "width"},
                                                         {"num_attention_heads", "heads"},
                                                         {"num_key_value_heads", "kv_heads"},
                                                         {"intermediate_size", "mlp_width"},
                                                         {"rms_norm_eps", "norm_epsilon"},
                                                         {"tie_word_embeddings", "tie_embeddings"},
                                                         {"initializer_range", "init_stddev"}};
  return own.contains(key) ? own.at(key) : key;
}

ConfigKeys read_family_keys(const Family& family, const Json& json) {
  ConfigKeys file(json), config;
  config.source = file.source;
  if (family.wrapper && json.get<std::string>("model_type") == family.wrapper->type)
    file = unwrapped(family, *family.wrapper, file);
  take_general_keys(file);
  if (family.read) family.read(file);
  take_only(file, family.only);

  // A null is a value only for what may follow from other keys, or be off.
  const ConfigKeys defaults(Json::parse(Json(family.keys).dump(), file.source));
  const auto fill = [&](const std::string& key) {
    const bool nullable = key == "num_key_value_heads" || key == "sliding_window" || key == "pad_token_id";
    if (nullable ? !file.values.contains(key) : !file.has(key)) file.set(key, defaults.at(key));
  };
  fill("max_position_embeddings");
  if (has_rope(family)) take_rope(family, file);
  for (const auto& known : family.keys) {
    fill(known.first);
    config.set(own_key(known.first), file.take(known.first));
  }
  if (config.has("sliding_window")) config.count("sliding_window", 1, GptConfig::kMaxContextLength);
  // settled() holds them to what the model does.
  if (file.has("layer_types")) config.set("layer_types", file.take("layer_types"));
  config.set(kWrapperKey, file.take(kWrapperKey));
  for (const char* key : {"model_type", "architectures"}) file.take(key);
  config.set(kOtherKeys, rest_of(file));
  return config;
}

Json write_family_keys(const Family& family, const ConfigKeys& config) {
  ConfigKeys file(config.has(kOtherKeys) ? config.at(kOtherKeys) : Json::object({}));
  for (const auto& [key, usual] : family.keys) {
    const Json value = config.values.contains(own_key(key)) ? config.at(own_key(key)) : usual;
    // transformers checks types, and a config has whole numbers without their point.
    const bool is_real = usual.dump().find_first_of(".e") != std::string::npos && usual.is_number();
    file.set(key, is_real && !value.is_null() ? Json(value.as<double>()) : value);
  }
  for (const auto& [key, supported] : family.only) file.set(key, supported.at(0));
  if (file.has("sliding_window") &&
      file.count("sliding_window", 0, GptConfig::kWholeWindow) % GptConfig::kWholeWindow == 0)
    file.set("sliding_window", {});
  if (has_rope(family)) put_rope(family, file);
  if (family.write) family.write(file);
  file.set("model_type", family.type);
  if (!config.has(kWrapperKey)) {
    file.set("architectures", std::vector{family.model_class});
    return file.values;
  }
  ConfigKeys outer(config.at(kWrapperKey));
  outer.set("tie_word_embeddings", file.at("tie_word_embeddings"));
  outer.set("text_config", file.values);
  return outer.values;
}

}  // namespace wg::nn::detail
