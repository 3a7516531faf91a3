#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/data/chat/keys.h>
#include <widegrad/apps/data/chat/layouts.h>
#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/core/text.h>

namespace wg::data {

std::string as_argument(std::string_view key) {
  const bool plain = std::ranges::all_of(key, [](uint8_t c) { return std::isalnum(c) || c == '_'; });
  std::string word;
  for (const char c : excerpt(key)) word += c == '\'' ? "'\\''" : std::string(1, c);
  return plain ? word : "'" + word + "'";
}

namespace {

/// As a shell takes it. Empty if none of these holds a string.
std::string first_text_key(const std::vector<Field>& fields, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    for (const Field* field : fields_called(fields, name))
      if (field->kind == Field::Kind::text) return as_argument(field->key);
  }
  return "";
}

}  // namespace

std::string likely_prompt_key(const std::vector<Field>& fields) {
  return first_text_key(fields, {"prompt", "instruction", "question", "query", "problem", "input"});
}

std::string suggest_flags(const std::vector<Field>& fields, const ReadOptions& options) {
  if (!fields_called(fields, "chosen").empty())
    return R"(a preference needs "rejected" too, and --completion-field chosen trains on that answer to a prompt)";
  const std::string prompt = likely_prompt_key(fields),
                    completion = first_text_key(
                        fields, {"completion", "output", "response", "answer", "solution", "target"});
  if (!prompt.empty() && !options.needs_answers) return "give --prompt-field " + prompt;
  if (!prompt.empty() && !completion.empty())
    return fmt::format("give --prompt-field {} --completion-field {}", prompt, completion);
  std::string text =
      first_text_key(fields, {"text", "content", "body", "document", "article", "story", "code", "sentence"});
  if (text.empty() && fields.size() == 1) text = first_text_key(fields, {fields[0].key});
  if (!text.empty()) return "give --text-field " + text;
  for (const Field& field : fields) {
    if (field.value == "a list")
      return "if it holds a conversation, give --messages-field " + as_argument(field.key);
  }
  return "name the keys to use with --text-field, or --prompt-field and --completion-field";
}

bool same_key(std::string_view key, std::string_view name) {
  if (key == name) return true;
  key.remove_prefix(std::min(key.size(), key.find_first_not_of(' ')));
  key = key.substr(0, key.find_last_not_of(' ') + 1);
  return std::ranges::equal(key, name,
                            [](uint8_t a, uint8_t b) { return std::tolower(a) == std::tolower(b); });
}

WantedKeys::WantedKeys(const ReadOptions& options) : text(options.text_field) {
  if (!text.empty() || !options.messages_field.empty()) return;
  if (!has_field_flags(options)) text = "text";
  prompt = options.prompt_field.empty() ? std::string_view("prompt") : options.prompt_field;
  completion = options.completion_field.empty() ? std::string_view("completion") : options.completion_field;
}

std::vector<const Field*> fields_called(const std::vector<Field>& fields, std::string_view name) {
  std::vector<const Field*> exact, loose;
  for (const Field& field : fields) {
    if (!name.empty() && same_key(field.key, name)) (field.key == name ? exact : loose).push_back(&field);
  }
  return exact.empty() ? loose : exact;
}

const Field* find_field(const std::vector<Field>& fields, std::string_view name) {
  const std::vector<const Field*> found = fields_called(fields, name);
  WG_REQUIRE(found.size() < 2, "has \"{}\" twice; keep one", excerpt(name));
  return found.empty() || found[0]->kind == Field::Kind::null ? nullptr : found[0];
}

void require_unicode(std::string_view key, std::string_view text) {
  const auto at = find_invalid_utf8(text);
  if (!at) return;
  // The JSON reader leaves the first of these for a high surrogate, and the second for a low one.
  const bool half = text.substr(*at).starts_with("\xFF\xFF") || text[*at] == '\xED';
  refuse("\"{}\" {}", excerpt(key),
         half ? "has half of a surrogate pair, as when an emoji is cut in two"
              : "is not valid UTF-8; convert the file, as with `iconv -f CP1252 -t UTF-8`");
}

const std::string& require_text(const Field& field) {
  WG_REQUIRE(field.kind == Field::Kind::text, "\"{}\" must be a string, not {}", excerpt(field.key),
             field.value);
  require_unicode(field.key, field.value);
  return field.value;
}

const std::string& require_answer(const Field& field) {
  WG_REQUIRE(!field.is_cell || !trimmed(field.value).empty(), "has a blank cell for its answer, \"{}\"",
             excerpt(field.key));
  return require_text(field);
}

bool is_named_by_flag(std::string_view key, const ReadOptions& options) {
  return std::ranges::any_of(std::array{&options.text_field, &options.prompt_field, &options.completion_field,
                                        &options.messages_field},
                             [&](const std::string* name) { return !name->empty() && same_key(key, *name); });
}

bool has_field_flags(const ReadOptions& options) {
  return !options.messages_field.empty() || !options.text_field.empty() || !options.prompt_field.empty() ||
         !options.completion_field.empty();
}

bool is_wanted(std::string_view key, const ReadOptions& options) {
  const WantedKeys keys(options);
  return is_chat_key(key, options) || is_prompt_key(key) || is_loss_key(key) ||
         std::ranges::any_of(options.extra_keys,
                             [&](std::string_view name) { return same_key(key, name); }) ||
         std::ranges::any_of(std::array{keys.text, keys.prompt, keys.completion},
                             [&](std::string_view name) { return !name.empty() && same_key(key, name); });
}

bool names_a_document(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  const auto has = [&](std::string_view name) { return !fields_called(fields, name).empty(); };
  return has(keys.text) || (has(keys.prompt) && (has(keys.completion) || !options.needs_answers)) ||
         names_a_conversation(fields, options) || names_a_preference(fields, options);
}

std::string explain_missing(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  std::vector<std::string> needed, found;
  if (!keys.text.empty()) needed.push_back(fmt::format("\"{}\"", excerpt(keys.text)));
  if (!keys.prompt.empty() && !options.needs_answers)
    needed.push_back(fmt::format("\"{}\"", excerpt(keys.prompt)));
  if (!keys.prompt.empty() && options.needs_answers)
    needed.push_back(fmt::format(R"("{}" and "{}")", excerpt(keys.prompt), excerpt(keys.completion)));
  if (!has_field_flags(options)) needed.emplace_back(R"("messages")");
  if (!options.messages_field.empty())
    needed.push_back(fmt::format("\"{}\"", excerpt(options.messages_field)));
  for (const Field& field : std::span(fields).first(std::min<size_t>(fields.size(), 30))) {
    found.push_back(fmt::format("\"{}\"{}", excerpt(field.key, 40),
                                field.kind == Field::Kind::text ? "" : " (" + field.value + ")"));
  }
  if (found.size() < fields.size()) found.emplace_back("and more");
  if (found.empty()) found.emplace_back("no keys");
  return fmt::format(
      "needs {}, but has {}{}", fmt::join(needed, ", or "), fmt::join(found, ", "),
      fields.empty() || names_a_document(fields, options) ? "" : "; " + suggest_flags(fields, options));
}

}  // namespace wg::data
