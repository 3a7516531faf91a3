#include <widegrad/apps/train/gpt_facts.h>
#include <widegrad/apps/train/model_facts.h>

namespace wg::train {

Facts gpt_facts(const nn::GptConfig& config, const data::Tokenizer& tokenizer) {
  return model_facts(config, tokenizer);
}

std::optional<nn::GptConfig> gpt_config_of(const Facts& facts, const std::string& source) {
  const Json::Members config = detail::config_in(facts, "gpt", source);
  if (config.empty()) return {};
  return nn::GptConfig::from_json(Json::object(config).dump(), source);
}

}  // namespace wg::train
