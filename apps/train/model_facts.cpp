#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/train/model_facts.h>
#include <widegrad/core/text.h>

namespace wg::train {
namespace {

// Beside these, each key of the config is a fact ARCHITECTURE.KEY, whose value is JSON.
constexpr const char *kArchitectureFact = "architecture.name",
                     *kCustomLayersFact = "architecture.custom_layers";
constexpr const char *kUnnamedArchitecture = "gpt", *kNoCustomLayers = "none";

std::string architecture_in(const Facts& facts) {
  return facts.contains(kArchitectureFact) ? facts.at(kArchitectureFact) : kUnnamedArchitecture;
}

/// The model that the facts describe, if this program can build it. Keys that a program has added under the
/// architecture's name are passed over.
std::optional<nn::ModelSpec> known_spec_in(Facts facts, const std::string& source) {
  const nn::Architecture* const architecture = nn::find_architecture(architecture_in(facts));
  if (architecture == nullptr || !facts.contains(architecture->name + ".vocab_size")) return {};
  std::erase_if(facts, [&](const auto& fact) {
    return std::ranges::none_of(architecture->defaults, [&](const auto& known) {
      return fact.first == architecture->name + "." + known.first;
    });
  });
  return nn::ModelSpec(architecture->name, detail::config_in(facts, architecture->name, source), source);
}

}  // namespace

Facts model_facts(const nn::ModelSpec& spec, const data::Tokenizer& tokenizer) {
  const std::string& name = spec.architecture().name;
  Facts facts = {{"tokenizer", tokenizer.fingerprint()}, {kArchitectureFact, name}};
  for (const auto& [key, value] : spec.config().members())
    facts[fmt::format("{}.{}", name, key)] = value.dump();
  return facts;
}

Json::Members detail::config_in(const Facts& facts, const std::string& architecture,
                                const std::string& source) {
  const std::string prefix = architecture + ".";
  Json::Members config;
  for (const auto& [key, value] : facts) {
    if (key.starts_with(prefix)) config.emplace_back(key.substr(prefix.size()), Json::parse(value, source));
  }
  return config;
}

nn::ModelSpec detail::model_spec_of(const Facts& facts, const std::string& source) {
  const Json::Members config = config_in(facts, architecture_in(facts), source);
  WG_REQUIRE(!config.empty(),
             "{} describes a model that another program defined; load it there, with optim::load_weights()",
             source);
  const auto custom = facts.find(kCustomLayersFact);
  WG_REQUIRE(custom == facts.end() || custom->second == kNoCustomLayers,
             "{} describes a model with layers that another program defined ({}); register it there as an "
             "architecture, or load it with optim::load_weights()",
             source, excerpt(custom->second));
  return {architecture_in(facts), config, source};
}

void detail::note_custom_layers(Options& options, const nn::Module& model) {
  options.default_facts.emplace(kArchitectureFact, kUnnamedArchitecture);
  const std::optional<nn::ModelSpec> spec = known_spec_in(options.model_facts, "Trainer: model_facts");
  if (!spec || options.model_facts.contains(kCustomLayersFact)) return;
  const std::vector<std::string> names = spec->custom_layers(model);
  const std::string layers = names.empty() ? kNoCustomLayers : fmt::to_string(fmt::join(names, " "));
  options.model_facts[kCustomLayersFact] = options.default_facts[kCustomLayersFact] = layers;
}

void detail::complete_model_facts(Facts& facts, const std::string& source) {
  if (const auto spec = known_spec_in(facts, source)) facts.merge(model_facts(*spec));
}

}  // namespace wg::train
