#include <algorithm>
#include <typeinfo>

#include <fmt/ranges.h>

#include <widegrad/autograd/modes.h>
#include <widegrad/core/format.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/families/families.h>

namespace wg::nn {
namespace {

struct ArchitectureRegistry {
  ArchitectureRegistry() {
    for (const Family& family : families::others()) all.push_back(family_architecture(family));
    built_in = std::ssize(all);
  }

  std::deque<Architecture> all = {detail::gpt_architecture()};
  int64_t built_in = 0;
};

ArchitectureRegistry& architecture_registry() {
  static auto& registry = *new ArchitectureRegistry;  // never destroyed: a static ModelSpec may outlive it
  return registry;
}

template <class Pairs>
std::vector<std::string> keys_of(const Pairs& pairs) {
  std::vector<std::string> keys;
  keys.reserve(pairs.size());
  for (const auto& pair : pairs) keys.push_back(pair.first);
  return keys;
}

void require_untaken(const char* what, const std::vector<std::string>& wanted,
                     const std::vector<std::string>& taken, const Architecture& owner) {
  for (const std::string& name : wanted) {
    WG_REQUIRE(std::ranges::count(taken, name) == 0,
               "register_architecture: the {} '{}' belongs to '{}' already", what, name, owner.name);
  }
}

/// A module's children by name, without those that only drop out.
std::map<std::string, const Module*> layers_of(const Module& module) {
  std::map<std::string, const Module*> layers;
  for (const auto& [name, child] : module.children()) {
    const Module& layer = *child;
    if (typeid(layer) != typeid(Dropout)) layers[name] = &layer;
  }
  return layers;
}

bool is_plain_linear(const Module& module) {
  const auto* const linear = dynamic_cast<const Linear*>(&module);
  return linear != nullptr && linear->is_plain();
}

void list_custom_layers(const Module& module, const Module& standard, const std::string& prefix,
                        std::vector<std::string>& names) {
  std::map<std::string, const Module*> expected = layers_of(standard);
  for (const auto& [name, layer] : layers_of(module)) {
    const auto twin = expected.extract(name);
    const Module* const other = twin ? twin.mapped() : nullptr;
    if (other != nullptr && is_plain_linear(*layer) && is_plain_linear(*other)) continue;
    if (other != nullptr && typeid(*layer) == typeid(*other) && layer->details() == other->details()) {
      list_custom_layers(*layer, *other, prefix + name + ".", names);
    } else {
      names.push_back(prefix + name);
    }
  }
  for (const auto& missing : expected) names.push_back(prefix + missing.first);
}

}  // namespace

const std::deque<Architecture>& architectures() { return architecture_registry().all; }

bool is_built_in(const Architecture& architecture) {
  const auto& [all, built_in] = architecture_registry();
  return std::ranges::find(all, architecture.name, &Architecture::name) - all.begin() < built_in;
}

const Architecture* find_architecture(std::string_view name) {
  const auto found = std::ranges::find(architectures(), name, &Architecture::name);
  return found == architectures().end() ? nullptr : &*found;
}

void register_architecture(Architecture architecture) {
  const std::string& name = architecture.name;
  WG_REQUIRE(!name.empty() && name != "architecture" &&
                 name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == std::string::npos,
             "register_architecture: '{}' is no name for one; use lower-case letters, digits, '-' and '_'",
             excerpt(name));
  WG_REQUIRE(find_architecture(name) == nullptr,
             "register_architecture: there is an architecture '{}' already", name);
  const Json defaults = Json::object(architecture.defaults);
  WG_REQUIRE(architecture.build && defaults.has("vocab_size") && defaults.has("context_length"),
             "register_architecture: '{}' needs `build`, and defaults for vocab_size and context_length",
             name);
  const std::optional<HfMapping>& mapping = architecture.hugging_face;
  WG_REQUIRE(!mapping || (mapping->read_config && mapping->write_config && mapping->tensors),
             "register_architecture: the Hugging Face mapping of '{}' needs all three of its functions",
             name);
  for (const Architecture& other : architectures()) {
    require_untaken("preset", keys_of(architecture.presets), keys_of(other.presets), other);
    if (mapping && other.hugging_face)
      require_untaken("model type", mapping->model_types, other.hugging_face->model_types, other);
  }
  architecture_registry().all.push_back(std::move(architecture));
}

ModelSpec::ModelSpec(std::string_view architecture, const Json::Members& config, const std::string& source)
    : architecture_(find_architecture(architecture)) {
  WG_REQUIRE(architecture_ != nullptr,
             "{}: this program has no architecture '{}'; use the program that registers it", source,
             excerpt(architecture));
  std::map<std::string, Json> values(architecture_->defaults.begin(), architecture_->defaults.end());
  for (const auto& [key, value] : config) {
    WG_REQUIRE(values.contains(key),
               "{}: '{}' is not known to the architecture '{}', whose keys are {}; correct it, or use a "
               "newer release",
               source, excerpt(key), architecture, fmt::to_string(fmt::join(keys_of(values), ", ")));
    values[key] = value;
  }
  // Parsed from text, a value names its source and its key in errors.
  config_ = Json::parse(Json(values).dump(), source);
  if (architecture_->resolve) config_ = Json::parse(architecture_->resolve(config_).dump(), source);
}

ModelSpec ModelSpec::preset(std::string_view name) {
  for (const Architecture& architecture : architectures()) {
    for (const auto& [candidate, config] : architecture.presets) {
      if (candidate == name) return {architecture.name, config, "the preset " + candidate};
    }
  }
  refuse("there is no model preset '{}'; choose from {}", excerpt(name),
         fmt::to_string(fmt::join(preset_names(), ", ")));
}

std::vector<std::string> ModelSpec::preset_names() {
  std::vector<std::string> names;
  for (const Architecture& architecture : architectures())
    std::ranges::copy(keys_of(architecture.presets), std::back_inserter(names));
  return names;
}

ModelSpec ModelSpec::with(const std::string& key, const Json& value) const {
  Json::Members config = config_.members();
  config.emplace_back(key, value);
  return {architecture_->name, config, config_.source()};
}

ModelSpec ModelSpec::changed(const Json::Members& changes, const std::string& source) const {
  Json::Members config = config_.members();
  for (const auto& [key, unset] : architecture_->defaults) {
    try {
      if (with(key, unset).config_.dump() == config_.dump()) config.emplace_back(key, unset);
    } catch (const InputError&) {
      // Its default does not go with the rest, so it did not follow from them.
    }
  }
  config.insert(config.end(), changes.begin(), changes.end());
  return {architecture_->name, config, source};
}

std::unique_ptr<LanguageModel> ModelSpec::build(const ModelOptions& options) const {
  const BuildScope scope(options);
  const int64_t ids = vocab_size(), context = context_length();
  require_weights_fit();
  std::unique_ptr<LanguageModel> model = architecture_->build(config_, options);
  WG_REQUIRE(
      model && model->vocab_size() == ids && model->context_length() == context,
      "the architecture '{}' has to build a model with its config's vocab_size, {}, and context_length, {}",
      architecture_->name, ids, context);
  model->set_recompute(options.recompute);
  model->set_recompute_activations(options.recompute_activations);
  return model;
}

std::unique_ptr<LanguageModel> ModelSpec::outline() const {
  const ShapesOnly shapes;
  const RandomScope unseen({});
  return build({.device = Device::cpu()});
}

void ModelSpec::require_weights_fit() const {
  const ModelOptions& options = build_options();
  if (shapes_only() || options.lazy.value_or(false)) return;
  const int64_t count = outline()->parameter_count(), memory = usable_memory(options.device);
  WG_REQUIRE(count <= memory / size_of(options.dtype),
             "the model's {} parameters take {} in {}, and {} has {} of memory; use a smaller model or dtype",
             format_count(count), format_bytes(count * size_of(options.dtype)), options.dtype, options.device,
             format_bytes(memory));
}

std::vector<std::string> ModelSpec::custom_layers(const Module& model) const {
  const std::unique_ptr<LanguageModel> made = outline();
  const Module& standard = *made;
  // A subclass may compute anything, except that of a Gpt, whose trunk is final.
  const bool both_gpt =
      dynamic_cast<const Gpt*>(&model) != nullptr && dynamic_cast<const Gpt*>(&standard) != nullptr;
  if (typeid(model) != typeid(standard) && !both_gpt) return {"all"};
  std::vector<std::string> names;
  list_custom_layers(model, standard, "", names);
  return names;
}

std::string describe(const ModelSpec& spec) {
  const std::string details = spec.outline()->details();
  return details.empty() ? spec.architecture().name + " " + spec.config().line() : details;
}

}  // namespace wg::nn
