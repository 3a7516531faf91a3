
#include <widegrad/apps/train/gpt_facts.h>
#include <widegrad/core/json.h>

namespace wg::train {
namespace {

/// Starts the keys of the model facts that hold a GptConfig. Their values are JSON.
constexpr std::string_view kGptFactPrefix = "gpt.";

}  // namespace

Facts gpt_facts(const nn::GptConfig& config, const data::Tokenizer& tokenizer) {
  Facts facts = {{"tokenizer", tokenizer.fingerprint()}};
  for (const auto& [key, value] : Json::parse(config.to_json(), "model config").members()) {
    facts[std::string(kGptFactPrefix) + key] = value.dump();
  }
  return facts;
}

std::optional<nn::GptConfig> gpt_config_of(const Facts& facts, const std::string& source) {
  Json::Members members;
  for (const auto& [key, value] : facts) {
    if (key.starts_with(kGptFactPrefix))
      members.emplace_back(key.substr(kGptFactPrefix.size()), Json::parse(value, source));
  }
  if (members.empty()) return {};
  return nn::GptConfig::from_json(Json::object(members).dump(), source);
}

void complete_gpt_facts(Facts& facts, const std::string& source) {
  if (!facts.contains("gpt.version")) return;
  Facts standard = facts;  // without those that a program has added
  std::erase_if(standard, [known = gpt_facts({})](const auto& fact) { return !known.contains(fact.first); });
  if (const auto config = gpt_config_of(standard, source)) facts.merge(gpt_facts(*config));
}

}  // namespace wg::train
