// Gpt as the architecture "gpt". GPT-2, Llama, Mistral, Qwen2 and Qwen3 are values of its config.
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::nn {
namespace {

Json gpt_config_json(const GptConfig& config) { return Json::parse(config.to_json(), "model config"); }
GptConfig gpt_config_in(const Json& json) { return GptConfig::from_json(json.dump(), json.source()); }

}  // namespace

ModelSpec::ModelSpec(const GptConfig& config) : ModelSpec("gpt", gpt_config_json(config).members()) {}

GptConfig gpt_config(const ModelSpec& spec) {
  WG_REQUIRE(spec.architecture().name == "gpt",
             "{}: the architecture '{}' is not a Gpt; use ModelSpec::build()", spec.config().source(),
             spec.architecture().name);
  return gpt_config_in(spec.config());
}

Architecture detail::gpt_architecture() {
  Architecture gpt{.name = "gpt", .defaults = gpt_config_json({}).members()};
  for (auto& [key, value] : gpt.defaults) {
    if (key == "kv_heads" || key == "head_dim" || key == "mlp_width") value = 0;  // they follow from others
  }
  gpt.defaults.emplace_back("sliding_window", 0);
  for (const std::string& name : GptConfig::preset_names())
    gpt.presets.emplace_back(name, gpt_config_json(GptConfig::preset(name)).members());
  gpt.build = [](const Json& config, const ModelOptions& options) {
    return std::make_unique<Gpt>(gpt_config_in(config), options);
  };
  gpt.resolve = [](const Json& config) { return gpt_config_json(gpt_config_in(config)); };
  gpt.hugging_face =
      HfMapping{.model_types = hf_model_types(),
                .read_config = [](const Json& file) { return gpt_config_json(read_hf_fields(file)); },
                .write_config = [](const Json& config) { return hf_fields(gpt_config_in(config)); },
                .tensors = [](const LanguageModel& model,
                              const Json& config) { return hf_tensors(model, gpt_config_in(config)); }};
  return gpt;
}

}  // namespace wg::nn
