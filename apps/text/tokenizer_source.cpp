#include <algorithm>
#include <regex>

#include <fmt/ranges.h>

#include <widegrad/apps/text/built_in_formats.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

using nn::detail::kHfConfig, nn::detail::kHfGenerationConfig;

constexpr const char* kEndIdKey = "eos_token_id";

/// Those of `names` that the source has, as they are.
data::TokenizerFiles stored_files(const TokenizerSource& source, std::span<const char* const> names) {
  data::TokenizerFiles files;
  for (const std::string name : names) {
    const fs::path path = source.folder / name;
    if (source.held.contains(name)) {
      files[name] = source.held.at(name);
    } else if (source.held.empty() && !source.folder.empty() && path_exists(path)) {
      files[name] = name.ends_with(".json") ? read_text(path, kMaxJsonBytes) : read_file(path, kMaxJsonBytes);
    }
  }
  return files;
}

Json stored_json(const TokenizerSource& source, const char* name) {
  return data::parse_file(stored_files(source, std::array{name}), name, source.folder);
}

/// The id or ids under `key`.
std::vector<int64_t> listed_ids(const Json& file, const char* key) {
  const Json config = nn::detail::with_text_ids(file);
  std::vector<int64_t> ids;
  if (!config.has(key)) return ids;
  for (const Json& id : config[key].is_array() ? config[key].elements() : std::vector{config[key]})
    ids.push_back(id.as<int64_t>());
  return ids;
}

Json id_or_ids(const std::vector<int64_t>& ids) {
  return ids.empty() ? Json() : ids.size() == 1 ? Json(ids[0]) : Json(ids);
}

/// A model's or a generation config with the tokenizer's ids. It is left as it is if it has them.
void write_token_ids(data::TokenizerFiles& files, const char* name, const TokenizerSource& source,
                     const std::vector<int64_t>& ends) {
  const Json old = data::parse_file(files, name, source.folder);
  data::JsonFields config = data::fields_of(old);
  for (const std::string key : nn::detail::kHfTokenIds) {
    std::vector<int64_t> ids = listed_ids(old, key.c_str());
    std::erase_if(ids, [&](int64_t id) { return id < 0 || id >= source.tokenizer.vocab_size(); });
    if (key == kEndIdKey) ids = ends;
    if (const auto begin = source.tokenizer.begin_of_text(); begin && key == "bos_token_id") ids = {*begin};
    if (ids != listed_ids(old, key.c_str())) config[key] = id_or_ids(ids);
  }
  if (Json(config).dump() == old.dump()) return;
  // With this mark, transformers 4 may prefer the model's config.
  config.erase("_from_model_config");
  files[name] = Json(config).dump(2) + "\n";
}

Json chosen_chat_format(const std::string& choice) {
  if (std::optional<Json> format = data::built_in_chat_format(choice)) return *format;
  WG_REQUIRE(path_exists(choice), "--chat-format {}: there is no such file or format. The formats are {}",
             choice, fmt::to_string(fmt::join(data::chat_format_names(), ", ")));
  return Json::read(choice);
}

/// A run and an export have no folder for named templates, so several go into the tokenizer's config.
void write_templates(data::TokenizerFiles& files, const std::map<std::string, std::string>& templates) {
  data::JsonFields config = data::fields_of(data::parse_file(files, data::kTokenizerConfig, ""));
  config.erase("chat_template");
  files.erase("chat_template.json");
  files.erase(data::kChatTemplateFile);
  std::vector<Json> list;
  list.reserve(templates.size());
  for (const auto& [name, text] : templates)
    list.push_back(Json::object({{"name", name}, {"template", text}}));
  if (templates.size() > 1) config["chat_template"] = list;
  if (templates.size() == 1) files[data::kChatTemplateFile] = templates.begin()->second;
  files[data::kTokenizerConfig] = Json(config).dump(2) + "\n";
}

/// Such as <|im_end|> and <end_of_turn>.
std::vector<std::string> marks_spelled_by(const std::string& jinja) {
  static const std::regex kMark(R"(<\|\w{1,40}\|>|<(start|end)_of_\w{1,40}>)");
  return {std::sregex_token_iterator(jinja.begin(), jinja.end(), kMark), std::sregex_token_iterator()};
}

/// Gives `source` the format's template and tokens, where it has others.
void fit_to_turns(TokenizerSource& source, const data::TurnFormat& format, const std::string& choice) {
  const data::Tokenizer& tokenizer = source.tokenizer;
  ChatSetup setup = {.end_of_turn = format.end_of_turn};
  const std::optional<data::TurnFormat> matched = data::matching_format(tokenizer);
  const bool own = matched && matched->to_json().dump() == format.to_json().dump();
  if (!own) setup.chat_template = data::chat_template_of(format, tokenizer.chat_template().value_or(""));
  if (!own || !tokenizer.special_token(format.end_of_turn)) {
    setup.special_tokens = format.special_tokens;
    setup.special_tokens.push_back(format.end_of_turn);
  }
  for (const std::string& token : setup.special_tokens) {
    WG_REQUIRE(
        tokenizer.special_token(token) || tokenizer.encode(token, data::Place::inside).size() > 1,
        "--chat-format {}: {} is ordinary text, whose ids would change everywhere if it became a special "
        "token; use {{eos}}, or a mark such as <|end|>",
        choice, excerpt(Json(token).dump()));
  }
  source = source.with_chat(setup);
}

}  // namespace

TokenizerSource TokenizerSource::open(const fs::path& path) {
  const data::Tokenizer tokenizer = data::Tokenizer::load(path);
  return {tokenizer, tokenizer.folder()};
}

std::vector<int32_t> TokenizerSource::stop_ids() const {
  std::vector<int64_t> named = listed_ids(stored_json(*this, kHfGenerationConfig), kEndIdKey);
  if (named.empty()) named = listed_ids(stored_json(*this, kHfConfig), kEndIdKey);
  std::vector<int32_t> ids;
  for (const int64_t id : named) {
    if (id >= 0 && id < tokenizer.vocab_size()) ids.push_back(static_cast<int32_t>(id));
  }
  const std::optional<int32_t> end = tokenizer.end_of_text();
  if (end && std::ranges::count(ids, *end) == 0) ids.insert(ids.begin(), *end);
  return ids;
}

data::TokenizerFiles TokenizerSource::files() const {
  data::TokenizerFiles files = stored_files(*this, nn::detail::kHfCompanions);
  files.erase(data::kSpecialTokensMap);
  files.erase(data::kAddedTokensJson);
  for (auto& [name, text] : tokenizer.files()) files[name] = std::move(text);
  if (const auto templates = tokenizer.chat_templates(); templates.size() > 1)
    write_templates(files, templates);

  // The model's config says which token ends a document where the tokenizer's cannot, so it gets no others.
  const std::optional<int32_t> end = tokenizer.end_of_text();
  std::vector<int64_t> ends = listed_ids(stored_json(*this, kHfConfig), kEndIdKey);
  const bool named = end && tokenizer.special_token(tokenizer.spelling(*end));
  if (!named || std::ranges::count(ends, *end) == 0)
    ends = end ? std::vector<int64_t>{*end} : std::vector<int64_t>();
  write_token_ids(files, kHfConfig, *this, ends);
  const std::vector<int32_t> stop = stop_ids();
  if (files.contains(kHfGenerationConfig) || !std::ranges::equal(stop, ends))
    write_token_ids(files, kHfGenerationConfig, *this, {stop.begin(), stop.end()});
  return files;
}

TokenizerSource TokenizerSource::with_chat(const ChatSetup& chat) const {
  WG_REQUIRE(
      !tokenizer.splits_special_tokens(),
      "{}: split_special_tokens is true, so the marks of a chat would be read as text; set it to false",
      (folder / data::kTokenizerConfig).string());
  TokenizerSource copy = {tokenizer, folder, files()};
  data::JsonFields config = data::fields_of(stored_json(copy, data::kTokenizerConfig));
  // transformers reads the older key only where the newer one is absent.
  const bool newer = config.contains("extra_special_tokens") && config["extra_special_tokens"].is_array();
  const char* const list_key = newer ? "extra_special_tokens" : "additional_special_tokens";
  std::vector<std::string> wanted = chat.special_tokens;
  if (!chat.end_of_turn.empty()) wanted.push_back(chat.end_of_turn);
  for (auto token = wanted.begin(); token != wanted.end(); ++token) {
    if (tokenizer.special_token(*token) || std::find(wanted.begin(), token, *token) != token) continue;
    std::vector<Json> list = config[list_key].is_array() ? config[list_key].elements() : std::vector<Json>();
    list.emplace_back(*token);
    config[list_key] = list;
  }
  copy.held[data::kTokenizerConfig] = Json(config).dump(2) + "\n";
  if (!chat.chat_template.empty()) {
    std::map<std::string, std::string> templates = tokenizer.chat_templates();
    templates["default"] = chat.chat_template;
    write_templates(copy.held, templates);
  }
  copy.tokenizer = data::Tokenizer::parse(copy.held, folder);

  const Json old = stored_json(copy, kHfGenerationConfig);
  data::JsonFields generation = data::fields_of(old);
  std::vector<int32_t> stop = stop_ids();
  const std::optional<int32_t> end = copy.tokenizer.special_token(chat.end_of_turn);
  if (end && std::ranges::count(stop, *end) == 0) {
    stop.push_back(*end);
    generation[kEndIdKey] = stop;
    generation.erase("_from_model_config");
  }
  // An export forbids the ids that its model has and its tokenizer lacks.
  std::vector<int64_t> forbidden = listed_ids(old, "suppress_tokens");
  const auto is_new = [&](int64_t id) {
    return id >= tokenizer.vocab_size() && id < copy.tokenizer.vocab_size();
  };
  if (std::erase_if(forbidden, is_new) > 0) generation["suppress_tokens"] = forbidden;
  if (Json(generation).dump() != old.dump()) copy.held[kHfGenerationConfig] = Json(generation).dump(2) + "\n";
  return copy;
}

TokenizerSource TokenizerSource::ending_with(const std::string& token) const {
  const std::optional<int32_t> id = tokenizer.special_token(token);
  const bool is_read = tokenizer.chat_template().value_or("").find("eos_token") != std::string::npos;
  if (!id || id == tokenizer.end_of_text() || is_read) return *this;
  TokenizerSource copy = with_chat({.end_of_turn = token});
  copy.held = copy.files();
  data::JsonFields config = data::fields_of(stored_json(copy, data::kTokenizerConfig));
  if (!config.contains("pad_token") || config["pad_token"].is_null())
    config["pad_token"] = config["eos_token"];
  config["eos_token"] = token;
  copy.held[data::kTokenizerConfig] = Json(config).dump(2) + "\n";
  copy.tokenizer = data::Tokenizer::parse(copy.held, folder);
  return copy;
}

bool names_chat_file(const std::string& choice) {
  return !choice.empty() && choice != data::kModelsFormat && !data::built_in_chat_format(choice);
}

std::shared_ptr<const data::ChatFormat> set_up_chat(TokenizerSource& source, const std::string& choice) {
  if (std::regex_search(choice, std::regex(R"(\.jinja$)", std::regex::icase))) {
    const std::string text = read_text(choice, kMaxJsonBytes);
    WG_REQUIRE(!text.empty(), "--chat-format {}: is empty", choice);
    source = source.with_chat({.chat_template = text});
    if (data::own_chat_format(source.tokenizer)->end_of_turn().empty())
      source = source.with_chat({.special_tokens = marks_spelled_by(text)});
  } else if (!choice.empty() && choice != data::kModelsFormat) {
    const data::TurnFormat turns = data::turn_format_for(source.tokenizer, chosen_chat_format(choice));
    fit_to_turns(source, turns, choice);
    return std::make_shared<data::ChatFormat>(source.tokenizer, turns);
  }
  std::shared_ptr<const data::ChatFormat> format = data::own_chat_format(source.tokenizer);
  WG_REQUIRE(format || choice.empty(), "--chat-format {}: {}", choice, data::no_chat_format());
  if (format && format->name() != data::kModelsFormat)
    source = source.with_chat({.end_of_turn = format->end_of_turn()});
  return format;
}

}  // namespace wg::train
