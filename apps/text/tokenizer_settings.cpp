// The rules are those of transformers 5, but for one: a class never drops a step or a token of the file.
#include <algorithm>
#include <charconv>
#include <set>

#include <widegrad/apps/text/space_marks.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/apps/text/word_patterns.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

/// In the order in which transformers gives them ids.
constexpr std::array kNamedTokens = {"bos_token", "eos_token", "unk_token", "sep_token",
                                     "pad_token", "cls_token", "mask_token"};
constexpr std::array kTokenLists = {"extra_special_tokens", "additional_special_tokens"};

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

/// The class that AutoTokenizer takes for a model's type, where the folder names that one, or none.
std::string class_for(const std::string& type, const std::string& named) {
  if (is_one_of(type, {"granite", "granitemoe", "granitemoehybrid", "granitemoeshared", "ministral",
                       "ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3", "phi3", "phimoe"})) {
    return "TokenizersBackend";
  }
  // transformers makes no exception here, but an export has to keep the ids that its run had.
  if (is_one_of(type, {"qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"}) && named != "PreTrainedTokenizer")
    return "Qwen3_5Tokenizer";
  if (!named.empty()) return named;
  if (type == "qwen3_5_text") return "Qwen3_5Tokenizer";
  return is_one_of(type, {"gpt2", "qwen2", "qwen3", "qwen3_moe"}) ? "GPT2Tokenizer" : "TokenizersBackend";
}

/// transformers heeds fix_mistral_regex only for a large vocabulary, beside the config of a Mistral model
/// that was saved before its release 5.0.0.
bool may_need_mistral_fix(const Json& root, const Json& config) {
  const auto release = config.get<std::string>("transformers_version", "");
  int major = 0;
  std::from_chars(release.data(), release.data() + release.size(), major);
  return (major < 5 || release.starts_with("5.0.0.dev") || release.starts_with("5.0.0rc")) &&
         !config.members().empty() &&
         is_one_of(config.get<std::string>("model_type", "mistral"),
                   {"ministral", "mistral", "mistral3", "pixtral", "voxtral"}) &&
         root["model"]["vocab"].members().size() > 100'000;
}

std::string content_of(const Json& token) {
  return (token.is_object() ? token["content"] : token).as<std::string>();
}

bool names_a_token(const std::string& key, const Json& value) {
  return key.ends_with("_token") && (value.is_string() || (value.is_object() && value.has("content")));
}

/// An entry of added_tokens, without its id. `token` is its text, or an object with its flags too.
JsonFields added_entry(const Json& token, bool special) {
  const Json flags = token.is_object() ? token : Json::object({});
  special = special || flags.get<bool>("special", false);
  return {{"content", content_of(token)},
          {"single_word", flags.get<bool>("single_word", false)},
          {"lstrip", flags.get<bool>("lstrip", false)},
          {"rstrip", flags.get<bool>("rstrip", false)},
          {"normalized", flags.get<bool>("normalized", !special)},
          {"special", special}};
}

void list_steps(const Json& step, const char* key, std::vector<Json>& steps) {
  if (!is_step(step, "Sequence")) return steps.push_back(step);
  for (const Json& inner : step[key].elements()) list_steps(inner, key, steps);
}

/// The added_tokens of a file, to which others are added as Hugging Face numbers them.
class AddedList {
 public:
  explicit AddedList(const Json& root)
      : vocabulary_(root["model"]["vocab"]), entries_(added_tokens_of(root)) {
    for (size_t i = 0; i < entries_.size(); ++i) places_[content_of(entries_[i])] = i;
  }

  bool has(const std::string& content) const { return places_.contains(content); }
  bool knows(const std::string& content) const { return has(content) || vocabulary_.has(content); }

  /// Adds the token, or gives it these flags. Returns its id.
  int64_t put(JsonFields entry) {
    const auto content = entry["content"].as<std::string>();
    const auto [place, is_new] = places_.emplace(content, entries_.size());
    if (!is_new) {
      const Json old = entries_[place->second];
      if (Json(entry).dump() == Json(added_entry(old, false)).dump()) return old.get<int64_t>("id");
      entry["id"] = old["id"];
      entries_[place->second] = entry;
    } else {
      entry["id"] = vocabulary_.has(content) ? vocabulary_[content] : Json(take_id(content));
      entries_.emplace_back(entry);
    }
    changed_ = true;
    return entry["id"].as<int64_t>();
  }

  std::optional<Json> changed() const { return changed_ ? std::optional(Json(entries_)) : std::nullopt; }

 private:
  int64_t take_id(const std::string& content) {
    if (!next_id_) {
      const Json::Members tokens = vocabulary_.members();
      next_id_ = std::ssize(tokens);
      for (const Json& entry : entries_)
        next_id_ = std::max(*next_id_, entry["id"].as_integer(0, INT32_MAX) + 1);
      for (const auto& [token, id] : tokens) {
        if (id.as<int64_t>() >= *next_id_)
          id.reject(fmt::format("leaves a gap in the ids, so \"{}\" cannot be added", excerpt(content)));
      }
    }
    return (*next_id_)++;
  }

  Json vocabulary_;
  std::vector<Json> entries_;
  std::map<std::string, size_t> places_;
  std::optional<int64_t> next_id_;
  bool changed_ = false;
};

}  // namespace

JsonFields fields_of(const Json& object) {
  const Json::Members members = object.members();
  return {members.begin(), members.end()};
}

Json parse_file(const TokenizerFiles& files, const std::string& name, const std::filesystem::path& folder) {
  const auto file = files.find(name);
  return file == files.end() ? Json::object({}) : Json::parse(file->second, (folder / name).string());
}

std::vector<Json> added_tokens_of(const Json& root) {
  return root.has("added_tokens") ? root["added_tokens"].elements() : std::vector<Json>();
}

std::vector<Json> normalizer_steps(const Json& root) {
  std::vector<Json> steps;
  if (root.has("normalizer")) list_steps(root["normalizer"], "normalizers", steps);
  return steps;
}

std::vector<Json> pre_tokenizer_steps(const Json& root) {
  std::vector<Json> steps;
  if (root.has("pre_tokenizer")) list_steps(root["pre_tokenizer"], "pretokenizers", steps);
  return steps;
}

Json pre_tokenizer_of(const std::vector<Json>& steps) {
  if (steps.size() <= 1) return steps.empty() ? Json() : steps[0];
  return Json::object({{"type", "Sequence"}, {"pretokenizers", steps}});
}

TokenizerSettings::TokenizerSettings(const TokenizerFiles& files, const std::filesystem::path& folder)
    : settings_(fields_of(parse_file(files, kTokenizerConfig, folder))),
      older_added_tokens_(Json::object({})),
      model_config_(parse_file(files, "config.json", folder)) {
  if (!setting("added_tokens_decoder")) {
    for (const auto& [key, value] : parse_file(files, kSpecialTokensMap, folder).members())
      settings_[key] = value;
    older_added_tokens_ = parse_file(files, kAddedTokensJson, folder);
  }
  auto name = setting("tokenizer_class")
                  .value_or(model_config_.get<std::string>("tokenizer_class", ""))
                  .as<std::string>();
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  class_is_named_ = !name.empty();
  name = class_for(model_config_.get<std::string>("model_type", ""), name);
  static const std::map<std::string, Class> kClasses = {
      {"PreTrainedTokenizer", Class::generic}, {"TokenizersBackend", Class::generic},
      {"GPT2Tokenizer", Class::gpt2},          {"Qwen2Tokenizer", Class::gpt2},
      {"Qwen3_5Tokenizer", Class::qwen35},     {"LlamaTokenizer", Class::llama},
      {"CodeLlamaTokenizer", Class::llama},    {"GemmaTokenizer", Class::gemma}};
  class_ = kClasses.contains(name) ? kClasses.at(name) : Class::other;
  if (name == "CodeLlamaTokenizer") settings_.erase("legacy");
}

std::optional<Json> TokenizerSettings::setting(const std::string& key) const {
  const auto found = settings_.find(key);
  return found == settings_.end() || found->second.is_null() ? std::nullopt : std::optional(found->second);
}

bool TokenizerSettings::splits_special_tokens() const {
  return setting("split_special_tokens").value_or(false).as<bool>();
}

std::optional<std::string> TokenizerSettings::named_token(const std::string& key) const {
  if (const auto token = setting(key)) return content_of(*token);
  if (settings_.contains(key) || !class_is_named_) return std::nullopt;
  constexpr const char* kEnd = "<|endoftext|>";
  static const std::map<Class, std::map<std::string, std::string>> kDefaults = {
      {Class::gpt2, {{"bos_token", kEnd}, {"eos_token", kEnd}, {"unk_token", kEnd}}},
      {Class::qwen35, {{"eos_token", kEnd}, {"unk_token", kEnd}, {"pad_token", kEnd}}},
      {Class::llama, {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}}},
      {Class::gemma,
       {{"bos_token", "<bos>"},
        {"eos_token", "<eos>"},
        {"unk_token", "<unk>"},
        {"pad_token", "<pad>"},
        {"mask_token", "<mask>"}}}};
  if (!kDefaults.contains(class_) || !kDefaults.at(class_).contains(key)) return std::nullopt;
  return kDefaults.at(class_).at(key);
}

void TokenizerSettings::check_begin(bool has_begin) const {
  const std::optional<Json> asked = setting("add_bos_token");
  if (!asked || asked->as<bool>() == has_begin) return;
  logging::warning(
      "{} is {}, but as in transformers 5 the post_processor of tokenizer.json decides, and adds {}",
      asked->where(), !has_begin, has_begin ? "a beginning token" : "no beginning token");
}

/// Mends the two patterns that files are known to have by mistake. True if that changes `steps`.
bool TokenizerSettings::apply_pattern(const Json& root, std::vector<Json>& steps) const {
  const bool splits = steps.size() > 1 && is_step(steps[0], "Split");
  const std::string old = splits ? steps[0]["pattern"].get<std::string>("Regex", "") : "";
  std::string_view pattern =
      class_ == Class::qwen35 && old == kQwen2Words ? kQwen35Words : std::string_view(old);
  if (const auto fix = setting("fix_mistral_regex");
      fix && fix->as<bool>() && may_need_mistral_fix(root, model_config_)) {
    if (!splits) fix->reject("is true, but the pre_tokenizer does not begin with a Split to mend");
    pattern = kTekkenWords;
  }
  if (pattern == old) return false;
  steps[0] = Json::object({{"type", "Split"},
                           {"pattern", Json::object({{"Regex", pattern}})},
                           {"behavior", "Isolated"},
                           {"invert", false}});
  return true;
}

/// True if it changes `steps`.
bool TokenizerSettings::apply_prefix_space(std::vector<Json>& steps) const {
  if (class_ == Class::generic || class_ == Class::llama) return false;
  std::optional<Json> asked = setting("add_prefix_space");
  if ((class_ == Class::gpt2 || class_ == Class::qwen35) && class_is_named_) asked = asked.value_or(false);
  if (!asked || steps.empty() || !is_step(steps.back(), "ByteLevel") ||
      steps.back().get<bool>("add_prefix_space") == asked->as<bool>()) {
    return false;
  }
  JsonFields last = fields_of(steps.back());
  last["add_prefix_space"] = *asked;
  steps.back() = last;
  return true;
}

/// This class marks spaces with a Metaspace step, however the file does it.
void TokenizerSettings::apply_llama_class(const Json& root, JsonFields& changes) const {
  if (!SpaceMarks::are_used(root)) return;
  const SpaceMarks supported(root);  // so that no other step is dropped in silence
  const bool prefix = setting("add_prefix_space").value_or(true).as<bool>();
  const bool legacy = setting("legacy").value_or(false).as<bool>();
  const Json step = JsonFields{{"type", "Metaspace"},
                               {"replacement", kSpaceMark},
                               {"prepend_scheme", !prefix  ? "never"
                                                  : legacy ? "always"
                                                           : "first"},
                               {"split", false}};
  if (!root.has("normalizer") && root.has("pre_tokenizer") && root["pre_tokenizer"].dump() == step.dump())
    return;
  std::vector decoders = {
      Json::object(
          {{"type", "Replace"}, {"pattern", Json::object({{"String", kSpaceMark}})}, {"content", " "}}),
      Json::object({{"type", "ByteFallback"}}), Json::object({{"type", "Fuse"}})};
  if (prefix)
    decoders.push_back(Json::object({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}}));
  changes["normalizer"] = nullptr;
  changes["pre_tokenizer"] = step;
  changes["decoder"] = Json::object({{"type", "Sequence"}, {"decoders", decoders}});
}

void TokenizerSettings::apply_added_tokens(const Json& root, JsonFields& changes) const {
  AddedList list(root);
  std::vector<Json> specials;
  for (const char* key : kNamedTokens) {
    const std::optional<std::string> content = named_token(key);
    // A class's own default is no reason to make the vocabulary larger than the model's.
    if (content && (setting(key) || list.knows(*content)))
      specials.push_back(setting(key).value_or(*content));
  }
  for (const auto& [key, value] : settings_) {
    if (names_a_token(key, value)) specials.push_back(value);
  }
  for (const char* key : kTokenLists) {
    const Json tokens = setting(key).value_or(Json::array({}));
    if (tokens.is_array()) {
      std::ranges::copy(tokens.elements(), std::back_inserter(specials));
    } else {
      for (const auto& [name, token] : tokens.members()) specials.push_back(token);
    }
  }

  std::set<std::string> special_contents;
  for (const Json& token : specials) special_contents.insert(content_of(token));
  std::multimap<int64_t, std::pair<JsonFields, Json>> numbered;  // each with the value that says so
  for (const auto& [key, token] : setting("added_tokens_decoder").value_or(Json::object({})).members()) {
    int64_t id = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (error != std::errc() || end != key.data() + key.size()) token.reject("must have an id as its key");
    numbered.emplace(id, std::pair(added_entry(token, false), token));
  }
  for (const auto& [content, id] : older_added_tokens_.members()) {
    if (!list.has(content))
      numbered.emplace(id.as<int64_t>(),
                       std::pair(added_entry(content, special_contents.contains(content)), id));
  }
  for (const auto& [id, token] : numbered) {
    const int64_t given = list.put(token.first);
    if (given != id) {
      token.second.reject(fmt::format(
          "has id {}, but with this tokenizer.json it would get {}; mend one of them", id, given));
    }
  }
  for (const Json& token : specials) {
    if (!list.has(content_of(token))) list.put(added_entry(token, true));
  }
  if (const std::optional<Json> entries = list.changed()) changes["added_tokens"] = *entries;
}

std::optional<Json> TokenizerSettings::apply(const Json& root) const {
  if (const auto others = setting("fast_tokenizer_files"))
    others->reject(
        "picks a file by the release of transformers; name that file tokenizer.json and remove the key");
  if (const auto code = setting("auto_map"); code && (code->is_array() || code->has("AutoTokenizer")))
    logging::warning("{} names Python code, which is not run; the ids are those of tokenizer.json",
                     code->where());

  JsonFields changes;
  std::vector<Json> steps = pre_tokenizer_steps(root);
  const bool mended = apply_pattern(root, steps), prefixed = apply_prefix_space(steps);
  if (mended || prefixed) changes["pre_tokenizer"] = pre_tokenizer_of(steps);
  if (class_ == Class::llama) apply_llama_class(root, changes);
  apply_added_tokens(root, changes);
  if (changes.empty()) return std::nullopt;
  changes.merge(fields_of(root));
  return changes;
}

Json TokenizerSettings::neutral_config(const Json& root, const Tokenizer& tokenizer) const {
  JsonFields config = settings_;
  for (const char* key :
       {"auto_map", "fast_tokenizer_files", "fix_mistral_regex", "legacy", "add_prefix_space",
        "add_eos_token", "split_special_tokens", "from_slow", "backend"}) {
    config.erase(key);
  }
  // Every other class rebuilds the tokenizer from its vocabulary, in its own way.
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config["model_input_names"] = std::vector{"input_ids", "attention_mask"};
  config["clean_up_tokenization_spaces"] = false;
  if (class_ == Class::llama || class_ == Class::gemma) config.emplace("padding_side", "left");
  if (tokenizer.splits_special_tokens()) config["split_special_tokens"] = true;
  // These two are for transformers 4 and llama.cpp.
  config["add_bos_token"] = tokenizer.begin_of_text().has_value();
  for (const Json& step : pre_tokenizer_steps(root)) {
    if (is_step(step, "ByteLevel")) config["add_prefix_space"] = step["add_prefix_space"];
    if (is_step(step, "Metaspace") && step.get<std::string>("prepend_scheme", "") == "never")
      config["add_prefix_space"] = false;
  }

  JsonFields decoder;
  for (const Json& token : added_tokens_of(root))
    decoder[std::to_string(token.get<int64_t>("id"))] = added_entry(token, false);
  config["added_tokens_decoder"] = decoder;
  for (const char* key : kNamedTokens) {
    if (const auto content = named_token(key)) config[key] = *content;
  }
  if (const auto id = tokenizer.begin_of_text()) config["bos_token"] = tokenizer.spelling(*id);
  if (const auto id = tokenizer.end_of_text()) config["eos_token"] = tokenizer.spelling(*id);
  // To name a token is to add it.
  const auto is_lacking = [&](const Json& token) { return !tokenizer.special_token(content_of(token)); };
  std::erase_if(config, [&](const auto& field) {
    return names_a_token(field.first, field.second) && is_lacking(field.second);
  });
  for (const char* key : kTokenLists) {
    if (!setting(key)) continue;
    if (config[key].is_array()) {
      std::vector<Json> tokens = config[key].elements();
      std::erase_if(tokens, is_lacking);
      config[key] = tokens;
    } else {
      JsonFields tokens = fields_of(config[key]);
      std::erase_if(tokens, [&](const auto& token) { return is_lacking(token.second); });
      config[key] = tokens;
    }
  }
  return config;
}

}  // namespace wg::data
