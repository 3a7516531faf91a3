// Gpt as the architecture "gpt", which has the families that are no more than values of its config.
#include <widegrad/nn/families/families.h>
#include <widegrad/nn/family_files.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::nn {
namespace {

Json gpt_config_json(const GptConfig& config) { return Json::parse(config.to_json(), "model config"); }
GptConfig gpt_config_in(const Json& json) { return GptConfig::from_json(json.dump(), json.source()); }

const std::vector<Family>& gpt_families() {
  static const auto& all = *new std::vector<Family>(families::of_gpt());
  return all;
}

GptConfig read_as(const Family& family, const Json& file) {
  const FamilyConfig config = detail::settled(family, detail::read_family_keys(family, file));
  return static_cast<const GptConfig&>(config);
}

Json write_as(const Family& family, const GptConfig& config) {
  ConfigKeys keys(Json::object(config.members()));
  keys.set("attention_bias", config.out_bias);
  std::vector<std::string> types(config.has_window() ? config.layers : 0);
  for (size_t i = 0; i < types.size(); ++i)
    types[i] = config.window(int64_t(i)) > 0 ? "sliding_attention" : "full_attention";
  if (!types.empty()) keys.set("layer_types", types);
  return detail::write_family_keys(family, keys);
}

/// The first whose config.json gives this config back.
const Family& family_for(const GptConfig& config) {
  for (const Family& family : gpt_families()) {
    try {
      GptConfig back = read_as(family, write_as(family, config));
      if (config.sliding_window == 0 && !back.has_window()) back.sliding_window = 0;
      if (config.positions == Positions::learned) back.rope_theta = config.rope_theta;
      if (back == config) return family;
    } catch (const InputError&) {
      // It has no such model.
    }
  }
  refuse(
      "none of Hugging Face's gpt2, llama, mistral, qwen2 and qwen3 has this model's mix of norm, "
      "activation, positions, partial_rotary_factor, heads, biases and window; use save_weights() and "
      "load_weights(). Its config: "
      "{}",
      config.to_json());
}

}  // namespace

ModelSpec::ModelSpec(const GptConfig& config) : ModelSpec("gpt", gpt_config_json(config).members()) {}

GptConfig gpt_config(const ModelSpec& spec) {
  WG_REQUIRE(spec.architecture().name == "gpt",
             "{}: the architecture '{}' is not a Gpt; use ModelSpec::build(), or train::load_model()",
             spec.config().source(), spec.architecture().name);
  return gpt_config_in(spec.config());
}

Architecture detail::gpt_architecture() {
  Architecture gpt{.name = "gpt", .defaults = GptConfig().members()};
  gpt.defaults.emplace_back("version", gpt_config_json({})["version"]);
  for (const std::string& name : GptConfig::preset_names())
    gpt.presets.emplace_back(name, gpt_config_json(GptConfig::preset(name)).members());
  gpt.build = [](const Json& config, const ModelOptions& options) {
    return std::make_unique<Gpt>(gpt_config_in(config), options);
  };
  gpt.resolve = [](const Json& config) { return gpt_config_json(gpt_config_in(config)); };

  HfMapping& mapping = gpt.hugging_face.emplace();
  for (const Family& family : gpt_families()) mapping.model_types.push_back(family.type);
  mapping.read_config = [](const Json& file) {
    const auto family = std::ranges::find(gpt_families(), file.get<std::string>("model_type"), &Family::type);
    if (family == gpt_families().end()) file["model_type"].reject("is not that of a Gpt");
    return gpt_config_json(read_as(*family, file));
  };
  mapping.write_config = [](const Json& json) {
    const GptConfig config = gpt_config_in(json);
    return write_as(family_for(config), config);
  };
  mapping.tensors = [](const LanguageModel& model, const Json& json) {
    const GptConfig config = gpt_config_in(json);
    return family_tensors(family_for(config), model, *ModelSpec(config).outline());
  };
  return gpt;
}

}  // namespace wg::nn
