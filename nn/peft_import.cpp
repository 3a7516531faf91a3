#include <algorithm>
#include <regex>
#include <set>

#include <widegrad/core/text.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/peft_names.h>
#include <widegrad/nn/stored_weight.h>
#include <widegrad/nn/vocabulary.h>

namespace wg::nn {
namespace {

namespace fs = std::filesystem;

/// The settings that are read below, and those that leave a trained adapter's results alone. Any other has to
/// be off, so that what a later PEFT adds is refused too.
constexpr std::string_view kKnownPeftSettings[] = {
    "peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "bias", "init_lora_weights",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save", "trainable_token_indices",
    // No effect.
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "fan_in_fan_out",
    "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config"};

/// Beyond its base's vocabulary, in an adapter that has single rows.
constexpr int64_t kMostNewIds = 1 << 17;

/// Refuses any value of `key` but these, which are JSON.
void require_peft_value(const Json& json, const char* key, std::initializer_list<std::string_view> allowed) {
  if (!json.has(key) || std::ranges::count(allowed, json[key].dump()) > 0) return;
  json[key].reject(fmt::format(
      "is {}, which Widegrad does not implement; use the model that PEFT's merge_and_unload() makes of it",
      excerpt(json[key].dump())));
}

std::vector<Json> one_or_many(const Json& value) {
  return value.is_array() ? value.elements() : std::vector{value};
}

/// A list names the ends of modules' names, and a string is a pattern for a whole name.
std::function<bool(const std::string&)> module_matcher(const Json& json, const char* key) {
  if (json.has(key) && json[key].is_string()) {
    const auto pattern = json.get<std::string>(key);
    if (pattern == "all-linear") return [](const std::string&) { return true; };
    if (pattern.size() > 4096) json[key].reject("is too long for a pattern; list the modules");
    try {
      return [regex = std::regex(pattern)](const std::string& name) { return std::regex_match(name, regex); };
    } catch (const std::regex_error&) {
      json[key].reject("is a pattern that Widegrad cannot read; list the modules");
    }
  }
  std::set<std::string> ends;
  for (const Json& end : json.has(key) ? json[key].elements() : std::vector<Json>())
    ends.insert(end.as<std::string>());
  return [ends](const std::string& name) {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      if (ends.contains(name.substr(dot + 1))) return true;
    }
    return ends.contains(name);
  };
}

/// Whether layers_to_transform lets a module in.
bool in_chosen_layer(const Json& json, const std::string& name) {
  if (!json.has("layers_to_transform") || json["layers_to_transform"].dump() == "[]") return true;
  std::vector<Json> lists =
      json.has("layers_pattern") ? one_or_many(json["layers_pattern"]) : std::vector<Json>();
  if (lists.empty()) lists.emplace_back("");
  for (const Json& layer : one_or_many(json["layers_to_transform"])) {
    for (const Json& list : lists) {
      if (name.find(fmt::format("{}.{}.", list.as<std::string>(), layer.as<int64_t>())) != std::string::npos)
        return true;
    }
  }
  return false;
}

/// The adapter may have been made for a text model alone, or under its wrapper. This gives what it calls one
/// of the model's modules.
class AdapterNames {
 public:
  explicit AdapterNames(const SafetensorsReader& file) {
    for (const char* prefix : {"model.language_model.", "language_model.model."}) {
      const std::string start = detail::kPeftKeyStart + std::string(prefix);
      if (std::ranges::any_of(file.tensors(),
                              [&](const auto& each) { return each.first.starts_with(start); }))
        prefix_ = prefix;
    }
  }

  std::string operator()(const std::string& module) const {
    const std::string name = detail::text_model_name(module);
    return name.starts_with(kAlone) ? prefix_ + name.substr(kAlone.size()) : name;
  }

 private:
  static constexpr std::string_view kAlone = "model.";
  std::string prefix_{kAlone};
};

/// Whether a tensor is of a pair in a vision tower, and leaves that as it is. A short target makes such
/// pairs.
bool is_idle_pair(const SafetensorsReader& file, const std::string& key, const ModelSpec& spec) {
  const std::optional<HfMapping>& mapping = spec.architecture().hugging_face;
  const std::string_view start = detail::kPeftKeyStart;
  if (!mapping || !key.starts_with(start) || !detail::is_other_part(*mapping, key.substr(start.size())))
    return false;
  return key.ends_with(".lora_A.weight") ||
         (key.ends_with(".lora_B.weight") &&
          std::ranges::none_of(file.read(key).to_vector(), std::identity()));
}

/// Before 0.19, PEFT took a stack's inputs for its outputs.
void require_todays_stacks(const Json& json) {
  const auto version = json.get<std::string>("peft_version", "0.17");
  if (version.starts_with("0.17") || version.starts_with("0.18"))
    json["target_parameters"].reject(
        "has experts as PEFT stored them before 0.19; use the model that its merge_and_unload() makes");
}

/// Asked for the experts' gate_proj and up_proj, PEFT gives the stack that has both twice the rank and alpha.
bool doubles_fused_rank(const Json& json) {
  const auto is_doubled = [&](const char* pattern, const char* key) {
    constexpr const char* kFused = R"(.*\.gate_up_proj)";
    return json.has(pattern) && json[pattern].members().size() == 1 &&
           json[pattern].get<double>(kFused, 0) == 2 * json.get<double>(key, 8);
  };
  return is_doubled("rank_pattern", "r") && is_doubled("alpha_pattern", "lora_alpha") &&
         !json.get<bool>("use_rslora", false);
}

/// With zeros after the values along `dim`. A pair that is widened so computes and learns what it did.
Tensor widened_to(const Tensor& values, int dim, int64_t rank) {
  if (values.size(dim) == rank) return values;
  Tensor wide = Tensor::zeros(values.shape().with(dim, rank));
  kernels::copy_into(wide.slice(dim, 0, values.size(dim)), values);
  return wide;
}

/// trainable_token_indices is a list for the embedding, or has one for each table by the end of its name.
std::map<std::string, std::vector<int32_t>> read_token_rows(const Json& setting,
                                                            const detail::PeftNames& names,
                                                            const ModelSpec& spec) {
  const std::vector<std::string> tables = token_tables(spec);
  std::map<std::string, std::vector<int32_t>> rows;
  for (const auto& [end, list] : setting.is_array() ? Json::Members{{"", setting}} : setting.members()) {
    const auto table = std::ranges::find_if(names.wholes, [&, &end = end](const auto& whole) {
      return whole.module.ends_with(end) && std::ranges::count(tables, whole.parameter) > 0;
    });
    if (table == names.wholes.end() || !is_built_in(spec.architecture()))
      list.reject("is not for the embedding or the head of a model that transformers has");
    std::vector<int32_t> ids;
    for (const Json& id : list.elements())
      ids.push_back(int32_t(id.as_integer(0, spec.vocab_size() + kMostNewIds)));
    if (ids.empty()) continue;
    if (rows.emplace(table->parameter, ids).first->second != ids)
      list.reject("differs from the list for the table that it is tied to");
  }
  return rows;
}

LoraConfig read_peft_config(const Json& json, const SafetensorsReader& file, const detail::PeftNames& names,
                            const AdapterNames& theirs) {
  if (json.get<std::string>("peft_type") != "LORA") require_peft_value(json, "peft_type", {});
  require_peft_value(json, "task_type", {"\"CAUSAL_LM\""});
  require_peft_value(json, "bias", {"\"none\""});
  // The others change the base's weights.
  require_peft_value(json, "init_lora_weights",
                     {"true", "false", "\"gaussian\"", "\"eva\"", "\"orthogonal\""});
  for (const auto& setting : json.members()) {
    const bool is_doubling =
        doubles_fused_rank(json) && (setting.first == "rank_pattern" || setting.first == "alpha_pattern");
    if (std::ranges::count(kKnownPeftSettings, setting.first) == 0 && !is_doubling)
      require_peft_value(json, setting.first.c_str(), {"false", "{}", "[]"});
  }

  LoraConfig config{.rank = json.has("r") ? json["r"].as_integer(1, LoraConfig::kMaxRank) : 8,
                    .alpha = json.get<double>("lora_alpha", 8),
                    .dropout = json.get<float>("lora_dropout", 0),
                    .rank_stabilized = json.get<bool>("use_rslora", false)};
  if (!(config.scale() > 0 && std::isfinite(config.scale()))) json["lora_alpha"].reject("must be positive");
  if (config.dropout < 0 || config.dropout >= 1)
    json["lora_dropout"].reject("must be at least 0 and below 1");

  const Json defaults = Json::object({{"target_modules", std::vector{"q_proj", "v_proj", "c_attn"}}});
  const Json& listed = json.has("target_modules") || json.has("target_parameters") ? json : defaults;
  const auto targeted = module_matcher(listed, "target_modules"),
             excluded = module_matcher(json, "exclude_modules"),
             stacked = module_matcher(json, "target_parameters");
  // A module that is listed by its whole name is in, whatever its layer.
  std::set<std::string> spelled_out;
  for (const Json& name :
       listed.has("target_modules") ? one_or_many(listed["target_modules"]) : std::vector<Json>())
    spelled_out.insert(name.as<std::string>());
  const auto is_stack = [&](const LoraSite& site) { return names.stacks.contains(site.name); };
  std::vector<LoraSite> chosen;
  for (const LoraSite& site : names.sites) {
    const std::string name = theirs(site.name);
    if (is_stack(site) ? stacked(name)
                       : targeted(name) && !excluded(name) &&
                             (spelled_out.contains(name) || in_chosen_layer(json, name))) {
      if (is_stack(site)) require_todays_stacks(json);
      chosen.push_back(site);
    }
  }
  if (json.has("target_parameters") && !one_or_many(json["target_parameters"]).empty() &&
      std::ranges::none_of(chosen, is_stack))
    json["target_parameters"].reject(
        "names no stack of experts in this model, and nothing else is supported");
  WG_REQUIRE(!chosen.empty(),
             "{}: target_modules names none of this model's projections; is it another model's adapter?",
             json.source());
  config.targets = targets_for(chosen, names.sites);
  if (!json.has("modules_to_save")) return config;
  const std::vector<Json> saved = json["modules_to_save"].elements();
  for (const auto& whole : names.wholes) {
    // Releases of PEFT differ in whether "norm" names "input_layernorm" too, so the file decides that.
    const std::string module = theirs(whole.module);
    const bool is_stored = file.contains(detail::peft_key(module, whole.kind));
    const auto names_it = [&](const Json& end) {
      const auto name = end.as<std::string>();
      return is_stored ? module.ends_with(name)
                       : module == name || module.ends_with(fmt::format(".{}", name));
    };
    if (std::ranges::any_of(saved, names_it) && std::ranges::count(config.trained, whole.parameter) == 0)
      config.trained.push_back(whole.parameter);
  }
  return config;
}

}  // namespace

PeftFolder read_peft_folder(const fs::path& path, const ModelSpec& spec) {
  WG_REQUIRE(path_exists(path), "{}: there is no such folder; give one that holds {}", path.string(),
             kPeftConfig);
  const fs::path folder = resolve_hf_folder(path);
  WG_REQUIRE(path_exists(folder / kPeftConfig), "{} is not a PEFT adapter: it lacks {}", path.string(),
             kPeftConfig);
  WG_REQUIRE(path_exists(folder / kPeftWeights),
             "{} lacks {}, and Widegrad reads only safetensors; save it again with PEFT's save_pretrained()",
             path.string(), kPeftWeights);
  const detail::PeftNames names(spec);
  const Json json = Json::read(folder / kPeftConfig);
  const auto reader = std::make_shared<const SafetensorsReader>(folder / kPeftWeights);
  const SafetensorsReader& file = *reader;
  const AdapterNames theirs(file);
  PeftFolder result{{read_peft_config(json, file, names, theirs)}, spec.vocab_size()};
  auto& [config, weights, buffers] = result.adapter;
  const std::string source = file.file().path().string();
  if (file.metadata().contains(detail::kPeftBaseKey)) result.base = file.metadata().at(detail::kPeftBaseKey);

  std::set<std::string> used;
  const auto read = [&](const std::string& key, const Shape& shape) {
    WG_REQUIRE(file.contains(key), "{} lacks '{}', which {} calls for; is it another model's adapter?",
               source, key, kPeftConfig);
    const detail::StoredWeight stored{reader, key};
    Tensor value = Tensor::empty(shape);
    stored.require_like(value);
    stored.read_into(value);
    WG_REQUIRE(kernels::count_non_finite(value) == 0, "{}: '{}' holds a NaN or an infinity", source, key);
    used.insert(key);
    return value;
  };

  std::unique_ptr<LanguageModel> model = spec.outline();
  const std::vector<LoraSite> chosen = select_sites(names.sites, config.targets);
  const int64_t stored_rank = config.rank;
  if (doubles_fused_rank(json)) {
    config.rank *= 2;
    config.alpha *= 2;
  }
  for (const LoraSite& site : chosen) {
    const int64_t rank = site.name.ends_with(".gate_up_proj") ? config.rank : stored_rank;
    const Shape shape = model->parameter(site.linear + ".weight").shape();
    const Shape a = shape.with(-2, rank), b = shape.with(-2, site.end - site.begin).with(-1, rank);
    const std::string module = theirs(names.module_of(site, chosen));
    const std::string a_key = detail::peft_key(module, "lora_A.weight"),
                      b_key = detail::peft_key(module, "lora_B.weight");
    if (names.stacks.contains(site.name)) {
      weights[site.a()] = read(a_key, {a[0] * a[1], a[2]}).view(a);
      weights[site.b()] = kernels::contiguous(
          read(b_key, {b[1], b[2] * b[0]}).view({b[1], b[2], b[0]}).transpose(1, 2).transpose(0, 1));
    } else {
      weights[site.a()] = read(a_key, a);
      weights[site.b()] = read(b_key, b);
    }
    weights[site.a()] = widened_to(weights[site.a()], -2, config.rank);
    weights[site.b()] = widened_to(weights[site.b()], -1, config.rank);
  }
  for (const auto& [name, like] : model->buffers()) {
    const std::string& key = names.buffer_keys.at(name);
    if (!file.contains(key)) continue;
    detail::StoredWeight{reader, key}.require_like(like);
    buffers[name] = file.read(key);
    used.insert(key);
  }
  for (const auto& [module, kind, parameter] : names.wholes) {
    const std::string key = detail::peft_key(theirs(module), kind);
    // PEFT saves a resized embedding and head unasked.
    if (std::ranges::count(config.trained, parameter) == 0) {
      if (!file.contains(key) || file.at(key).shape.rank() != 2) continue;
      config.trained.push_back(parameter);
    }
    const bool tied = weights.contains(parameter);
    if (file.contains(key) && file.at(key).shape.rank() == 2 && file.at(key).shape[0] > result.vocab_size &&
        model->parameter(parameter).size(0) == result.vocab_size) {
      result.vocab_size = file.at(key).shape[0];
      model = spec.with("vocab_size", result.vocab_size).outline();
    }
    if (tied && !file.contains(key) && json.get<bool>("ensure_weight_tying", false)) continue;
    const auto refuse_untied = [&] {
      refuse(
          "{}: its modules_to_save has the head apart from the embedding, which this model ties; use the "
          "model that PEFT's merge_and_unload() makes of it, with tie_word_embeddings set to false",
          json.source());
    };
    if (!file.contains(key) &&
        std::ranges::count(names.wholes, parameter, &detail::PeftNames::Whole::parameter) > 1)
      refuse_untied();
    const Tensor value = read(key, model->parameter(parameter).shape());
    if (tied && memcmp(value.bytes(), weights[parameter].bytes(), value.nbytes()) != 0) refuse_untied();
    weights[parameter] = value;
    // For a resized embedding PEFT also saves a second copy, and the one that this replaces.
    for (const char* unread : {"modules_to_save.", "original_module."})
      used.insert(detail::peft_key(theirs(module), unread + kind));
  }
  if (json.has("trainable_token_indices"))
    config.rows = read_token_rows(json["trainable_token_indices"], names, spec);
  for (const auto& [module, kind, parameter] : names.wholes) {
    if (!config.rows.contains(parameter)) continue;
    const std::vector<int32_t>& ids = config.rows.at(parameter);
    const std::string key = detail::peft_key(theirs(module), detail::kPeftRows);
    const std::string name = TokenRows::parameter_for(parameter);
    // A tied head may have a copy.
    if (weights.contains(name) && !file.contains(key)) continue;
    weights.emplace(name, read(key, {std::ssize(ids), model->parameter(parameter).size(1)}));
    result.vocab_size = std::max<int64_t>(result.vocab_size, std::ranges::max(ids) + 1);
  }
  // An export may have each tensor a second time, for the text model alone.
  for (const std::string& key : std::set(used)) {
    const std::string twin = detail::text_model_key(key);
    if (twin != key && file.contains(key) && file.contains(twin) &&
        file.read(twin).to_vector() == file.read(key).to_vector())
      used.insert(twin);
  }
  for (const auto& stored : file.tensors()) {
    WG_REQUIRE(
        used.contains(stored.first) || is_idle_pair(file, stored.first, spec),
        "{}: there is no place for '{}'. Either this is another model's adapter, or its target_modules or "
        "modules_to_save go beyond the blocks' projections and whole embeddings, heads and norms",
        source, excerpt(stored.first, 160));
  }
  return result;
}

}  // namespace wg::nn
