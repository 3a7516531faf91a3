#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/data/chat/format.h>
#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/apps/text/chat_templates.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

constexpr size_t kPlacesShown = 20;

/// Keys whose text belongs to a prompt, in the layouts that have them.
constexpr std::string_view kPromptParts[] = {"instruction", "input", "context", "system"};

bool is_prompt_part(std::string_view key) {
  return std::ranges::any_of(kPromptParts, [&](std::string_view part) { return same_key(key, part); });
}

/// A key as a shell takes it.
std::string as_argument(std::string_view key) {
  const bool plain = std::ranges::all_of(key, [](uint8_t c) { return std::isalnum(c) || c == '_'; });
  std::string word;
  for (const char c : excerpt(key)) word += c == '\'' ? "'\\''" : std::string(1, c);
  return plain ? word : "'" + word + "'";
}

std::string suggest_flags(const std::vector<Field>& fields) {
  const auto first_of = [&](std::initializer_list<std::string_view> names) -> std::string {
    for (const std::string_view name : names) {
      for (const Field* field : fields_called(fields, name))
        if (field->kind == Field::Kind::text) return as_argument(field->key);
    }
    return "";
  };
  if (!fields_called(fields, "chosen").empty() && !fields_called(fields, "prompt").empty())
    return "to train on the preferred answers, give --completion-field chosen";
  const std::string prompt = first_of({"prompt", "instruction", "question", "query", "problem", "input"}),
                    completion =
                        first_of({"completion", "output", "response", "answer", "solution", "target"});
  if (!prompt.empty() && !completion.empty())
    return fmt::format("give --prompt-field {} --completion-field {}", prompt, completion);
  std::string text =
      first_of({"text", "content", "body", "document", "article", "story", "code", "sentence"});
  if (text.empty() && fields.size() == 1) text = first_of({fields[0].key});
  if (!text.empty()) return "give --text-field " + text;
  for (const Field& field : fields) {
    if (field.value == "a list")
      return "if it holds a conversation, give --messages-field " + as_argument(field.key);
  }
  return "name the keys to use with --text-field, or --prompt-field and --completion-field";
}

/// The text, or the prompt and its completion, if the record has them as strings.
std::optional<Document> read_plain(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  const Field *const text = find_field(fields, keys.text), *const prompt = find_field(fields, keys.prompt),
                     *const completion = find_field(fields, keys.completion);
  // A table that holds both forms has empty cells for the one that a row does not use.
  const bool has_text = text != nullptr && !text->value.empty();
  if (prompt != nullptr && completion != nullptr && !(has_text && completion->value.empty())) {
    if (holds_messages(*prompt) && holds_messages(*completion) && !has_text) return std::nullopt;
    if (!has_field_flags(options)) refuse_bad_answer(fields);
    WG_REQUIRE(!has_text,
               R"(has "text" as well as "prompt" and "completion"; choose with --text-field text, or )"
               "--prompt-field prompt --completion-field completion");
    return Document{require_text(*prompt), require_text(*completion)};
  }
  // Inside a ?:, g++ 12 destroys a half-built aggregate after its scope when a member throws.
  if (text == nullptr) return std::nullopt;
  return Document{"", require_text(*text)};
}

}  // namespace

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

bool has_field_flags(const ReadOptions& options) {
  return !options.messages_field.empty() || !options.text_field.empty() || !options.prompt_field.empty() ||
         !options.completion_field.empty();
}

bool is_wanted(std::string_view key, const ReadOptions& options) {
  const WantedKeys keys(options);
  return is_prompt_part(key) || is_chat_key(key, options) ||
         std::ranges::any_of(options.extra_keys,
                             [&](std::string_view name) { return same_key(key, name); }) ||
         std::ranges::any_of(std::array{keys.text, keys.prompt, keys.completion},
                             [&](std::string_view name) { return !name.empty() && same_key(key, name); });
}

bool names_a_document(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  const auto has = [&](std::string_view name) { return !fields_called(fields, name).empty(); };
  return has(keys.text) || (has(keys.prompt) && has(keys.completion)) ||
         names_a_conversation(fields, options);
}

std::string explain_missing(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  std::vector<std::string> needed, found;
  if (!keys.text.empty()) needed.push_back(fmt::format("\"{}\"", excerpt(keys.text)));
  if (!keys.prompt.empty())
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
  return fmt::format("needs {}, but has {}{}", fmt::join(needed, ", or "), fmt::join(found, ", "),
                     fields.empty() || names_a_document(fields, options) ? "" : "; " + suggest_flags(fields));
}

std::optional<Document> DocumentReader::next() {
  while (std::optional<Record> record = records_->next()) {
    ++count_;
    std::optional<Document> document;
    try {
      if (record->fault.empty()) document = read(*record);
    } catch (const InputError& fault) {
      record->fault = fault.what();
    }
    if (!record->fault.empty()) {
      note_bad(*record);
      continue;
    }
    WG_REQUIRE(document, "{}: {} {} is a conversation, and {}{}", name_, records_->unit(), record->place,
               no_chat_format(),
               fields_called(record->fields, "instruction").empty()
                   ? ""
                   : ". To train on bare text instead, " + suggest_flags(record->fields));
    if (!document->prompt.empty() || !document->answers.empty() || has_field_flags(options_))
      note_unused(*record, *document);
    if (!document->prompt.empty() || !document->text.empty()) return document;
  }
  finish();
  return std::nullopt;
}

std::optional<Document> DocumentReader::read(const Record& record) {
  const bool chat_keys = names_a_conversation(record.fields, options_);
  const bool chat_first = chat_keys && options_.prefers_chats;
  std::optional<Document> plain = chat_first ? std::nullopt : read_plain(record.fields, options_);
  if (!plain || (chat_keys && plain->prompt.empty() && plain->text.empty())) {
    if (const auto messages = read_conversation(record.fields, options_))
      return options_.chat ? std::optional(options_.chat->render(*messages)) : std::nullopt;
    if (chat_first) plain = read_plain(record.fields, options_);
  }
  WG_REQUIRE(plain, "{}", explain_missing(record.fields, options_));
  if (!warned_of_form_ && chat_keys && !chat_first) {
    warned_of_form_ = true;
    logging::warning(
        "{}: {} {} also has a conversation's keys, which are left out; give --chat-format to use those",
        name_, records_->unit(), record.place);
  } else if (!warned_of_form_ && options_.chat && !plain->prompt.empty() &&
             plain->prompt.find(options_.chat->end_of_turn) == std::string::npos) {
    warned_of_form_ = true;
    logging::warning(
        "{}: {} {} has a prompt and a completion as strings, to which the chat format does not apply", name_,
        records_->unit(), record.place);
  }
  return plain;
}

void DocumentReader::note_unused(const Record& record, const Document& document) {
  for (const Field& field : record.fields) {
    if (field.kind != Field::Kind::text || field.value.empty() || !is_prompt_part(field.key)) continue;
    // A chat format may trim the text.
    const std::string_view start = trimmed(field.value).substr(0, 200);
    if (unused_.contains(field.key) || document.prompt.find(start) != start.npos ||
        (document.prompt.empty() && document.text.find(start) != start.npos)) {
      continue;
    }
    unused_.insert(field.key);
    logging::warning(
        "{}: {} {} has text in \"{}\", which is left out there and in every other record; join it to the "
        "field that is used if it belongs to the text",
        name_, records_->unit(), record.place, field.key);
  }
}

void DocumentReader::note_bad(const Record& record) {
  if (bad_++ == 0) first_fault_ = fmt::format("{} {}: {}", records_->unit(), record.place, record.fault);
  // Skipping is no help to a file whose keys are all others.
  const bool other_keys = count_ == 1 && !record.fields.empty() && !names_a_document(record.fields, options_);
  WG_REQUIRE(options_.skip_bad_records, "{}: {}{}{}", name_, first_fault_,
             other_keys ? "" : "; --skip-bad-records goes on past such records", count_ == 1 ? advice_ : "");
  if (bad_places_.size() == kPlacesShown) return;
  bad_places_.push_back(fmt::to_string(record.place));
  if (record.more_lines > 0) bad_places_.back() += fmt::format(" to {}", record.place + record.more_lines);
}

void DocumentReader::finish() const {
  if (bad_ == 0) return;
  WG_REQUIRE(bad_ < count_, "{}: has no record that can be used; {}{}", name_, first_fault_, advice_);
  logging::warning("{}: skipped {} of {}, at {}{} {}{}. The first is {}", name_, format_count(bad_),
                   format_count(count_, "record"), records_->unit(), bad_ > 1 ? "s" : "",
                   fmt::join(bad_places_, ", "), bad_ > std::ssize(bad_places_) ? " and later" : "",
                   first_fault_);
}

}  // namespace wg::data
