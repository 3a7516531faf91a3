#include <algorithm>

#include <widegrad/apps/run/record.h>
#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/core/text.h>

namespace wg::train {
namespace {

// Beside this, each key of the config is a fact ARCHITECTURE.KEY, whose value is JSON.
constexpr const char* kArchitectureFact = "architecture.name";
constexpr std::string_view kDrawnBase = "random, from seed ";

/// A manifest's section, whose values are text or JSON.
struct Section {
  const Facts& facts;
  const std::string& source;

  std::string text(const char* key) const { return facts.contains(key) ? facts.at(key) : ""; }
  Json json(const char* key) const { return Json::parse(text(key), fmt::format("{}: {}", source, key)); }
  std::optional<int64_t> length(const char* key) const {
    return facts.contains(key) ? std::optional(json(key).as_integer(1, INT32_MAX)) : std::nullopt;
  }
  std::vector<std::string> words(const char* key) const {
    std::vector<std::string> all;
    for (const Json& word : json(key).elements()) all.push_back(word.as<std::string>());
    return all;
  }
};

std::string architecture_in(const Facts& model) {
  return model.contains(kArchitectureFact) ? model.at(kArchitectureFact) : "gpt";
}

Json::Members config_in(const Facts& model, const std::string& source) {
  const std::string prefix = architecture_in(model) + ".";
  Json::Members config;
  for (const auto& [key, value] : model) {
    if (key.starts_with(prefix)) config.emplace_back(key.substr(prefix.size()), Json::parse(value, source));
  }
  return config;
}

}  // namespace

LoraBase LoraBase::drawn_from(uint64_t seed) { return {fmt::format("{}{}", kDrawnBase, seed)}; }

std::optional<uint64_t> LoraBase::seed() const {
  if (!fingerprint.starts_with(kDrawnBase)) return {};
  return Json::parse(fingerprint.substr(kDrawnBase.size()), "lora_base").as<uint64_t>();
}

RunRecord read_record(const Manifest& manifest, const std::string& source) {
  const Section model{manifest.model, source}, settings{manifest.settings, source},
      layout{manifest.layout, source};
  RunRecord record{.initial_weights = model.text(kInitialWeightsFact),
                   .seq_len = settings.length("seq-len"),
                   .known_positions = layout.length("known-positions"),
                   .first_rules = settings.text(kDataRulesSetting) == kFirstDataRules};
  if (model.text(kTokenizerFact) != data::Tokenizer().fingerprint())
    record.tokenizer = model.text(kTokenizerFact);
  if (!record.known_positions && record.initial_weights == RunRecord::kRandomWeights)
    record.known_positions = record.seq_len;
  if (manifest.settings.contains("packing"))
    record.packing = settings.text("packing") == "records" ? data::Packing::records : data::Packing::stream;
  if (!manifest.model.contains("lora_base")) return record;
  record.lora = {{.rank = model.json("lora_rank").as_integer(1, nn::LoraConfig::kMaxRank),
                  .alpha = model.json("lora_alpha").as<double>(),
                  .dropout = settings.json("lora-dropout").as<float>(),
                  .targets = model.words("lora_targets"),
                  .rank_stabilized = model.json("lora_rank_stabilized").as<bool>(),
                  .trained = model.words("lora_trained")},
                 {model.text("lora_base"), layout.text("base"), layout.text("base-from-run")}};
  for (const auto& [table, ids] :
       manifest.model.contains("lora_rows") ? model.json("lora_rows").members() : Json::Members()) {
    for (const Json& id : ids.elements()) record.lora->config.rows[table].push_back(id.as<int>());
  }
  return record;
}

void write_record(const RunRecord& record, Facts& model, Facts& settings, Facts& layout) {
  model[kInitialWeightsFact] = record.initial_weights;
  if (record.seq_len) settings["seq-len"] = fmt::to_string(*record.seq_len);
  if (record.known_positions) layout["known-positions"] = fmt::to_string(*record.known_positions);
  if (record.packing) settings["packing"] = record.packing == data::Packing::records ? "records" : "stream";
  if (!record.lora) return;
  const auto& [config, base] = *record.lora;
  model.insert({{"lora_rank", fmt::to_string(config.rank)},
                {"lora_alpha", fmt::to_string(config.alpha)},
                {"lora_targets", Json(config.targets).dump()},
                {"lora_rank_stabilized", fmt::to_string(config.rank_stabilized)},
                {"lora_trained", Json(config.trained).dump()},
                {"lora_base", base.fingerprint}});
  if (!config.rows.empty()) model["lora_rows"] = Json(config.rows).dump();
  settings["lora-dropout"] = fmt::to_string(config.dropout);
  if (!base.folder.empty()) layout.insert({{"base", base.folder}, {"base-from-run", base.folder_from_run}});
}

Facts spec_facts(const nn::ModelSpec& spec) {
  const std::string& name = spec.architecture().name;
  Facts facts = {{kArchitectureFact, name}};
  for (const auto& [key, value] : spec.config().members())
    facts[fmt::format("{}.{}", name, key)] = value.dump();
  return facts;
}

std::optional<nn::ModelSpec> find_spec(Facts model, const std::string& source) {
  const nn::Architecture* const architecture = nn::find_architecture(architecture_in(model));
  if (architecture == nullptr || !model.contains(architecture->name + ".vocab_size")) return {};
  std::erase_if(model, [&](const auto& fact) {
    return fact.first != kArchitectureFact &&
           std::ranges::none_of(architecture->defaults, [&](const auto& known) {
             return fact.first == architecture->name + "." + known.first;
           });
  });
  return nn::ModelSpec(architecture->name, config_in(model, source), source);
}

nn::ModelSpec require_spec(const Facts& model, const std::string& source) {
  const Json::Members config = config_in(model, source);
  WG_REQUIRE(!config.empty(),
             "{} describes a model that another program defined; load it there, with optim::load_weights()",
             source);
  const auto custom = model.find(kCustomLayersFact);
  WG_REQUIRE(custom == model.end() || custom->second == kNoCustomLayers,
             "{} describes a model with layers that another program defined ({}); register it there as an "
             "architecture, or load it with optim::load_weights()",
             source, excerpt(custom->second));
  return {architecture_in(model), config, source};
}

}  // namespace wg::train
