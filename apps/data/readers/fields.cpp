#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/data/readers/fields.h>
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

/// The keys to look for. The flags of one form turn the other off, which leaves its keys empty.
struct WantedKeys {
  std::string_view text, prompt, completion;

  explicit WantedKeys(const ReadOptions& options) : text(options.text_field) {
    if (!text.empty()) return;
    if (!has_field_flags(options)) text = "text";
    prompt = options.prompt_field.empty() ? std::string_view("prompt") : options.prompt_field;
    completion = options.completion_field.empty() ? std::string_view("completion") : options.completion_field;
  }
};

/// The fields called `name`: exactly that if there are any, or else in another case.
std::vector<const Field*> fields_called(const std::vector<Field>& fields, std::string_view name) {
  std::vector<const Field*> exact, loose;
  for (const Field& field : fields) {
    if (!name.empty() && same_key(field.key, name)) (field.key == name ? exact : loose).push_back(&field);
  }
  return exact.empty() ? loose : exact;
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
  const std::string prompt = first_of({"prompt", "instruction", "question", "query", "problem", "input"}),
                    completion =
                        first_of({"completion", "output", "response", "answer", "solution", "target"});
  if (!prompt.empty() && !completion.empty())
    return fmt::format("give --prompt-field {} --completion-field {}", prompt, completion);
  std::string text =
      first_of({"text", "content", "body", "document", "article", "story", "code", "sentence"});
  if (text.empty() && fields.size() == 1) text = first_of({fields[0].key});
  if (!text.empty()) return "give --text-field " + text;
  const bool nested = std::ranges::any_of(fields, [](const Field& field) { return field.value == "a list"; });
  return fmt::format("name the keys to use with --text-field, or --prompt-field and --completion-field{}",
                     nested ? "; a list has to be made into records of text first" : "");
}

/// Moves the document out of the record, or sets the record's fault.
Document take_document(Record& record, const ReadOptions& options) {
  const WantedKeys keys(options);
  const auto find = [&](std::string_view name) -> Field* {
    const std::vector<const Field*> found = fields_called(record.fields, name);
    const bool absent = found.empty() || (found.size() == 1 && found[0]->kind == Field::Kind::null);
    return absent ? nullptr : &record.fields[found[0] - record.fields.data()];
  };
  const auto take = [&](Field& field, std::string_view name) {
    const std::string_view text = field.value;
    if (fields_called(record.fields, name).size() > 1) {
      record.fault = fmt::format("has \"{}\" twice; keep one", excerpt(name));
    } else if (field.kind != Field::Kind::text) {
      record.fault = fmt::format("\"{}\" must be a string, not {}", excerpt(field.key), field.value);
    } else if (const auto at = find_invalid_utf8(text)) {
      // The JSON reader leaves the first of these for a high surrogate, and the second for a low one.
      const bool half = text.substr(*at).starts_with("\xFF\xFF") || text[*at] == '\xED';
      record.fault =
          fmt::format("\"{}\" {}", excerpt(field.key),
                      half ? "has half of a surrogate pair, as when an emoji is cut in two"
                           : "is not valid UTF-8; convert the file, as with `iconv -f CP1252 -t UTF-8`");
    }
    return std::exchange(field.value, {});
  };
  Field *text = find(keys.text), *prompt = find(keys.prompt), *completion = find(keys.completion);
  // A table that holds both forms has empty cells for the one that a row does not use.
  const bool has_text = text != nullptr && !text->value.empty();
  if (prompt != nullptr && completion != nullptr && !(has_text && completion->value.empty())) {
    if (!has_text) return {take(*prompt, keys.prompt), take(*completion, keys.completion)};
    record.fault = R"(has "text" as well as "prompt" and "completion"; choose with --text-field text, or )"
                   "--prompt-field prompt --completion-field completion";
  } else if (text != nullptr) {
    return {"", take(*text, keys.text)};
  } else {
    record.fault = explain_missing(record.fields, options);
  }
  return {};
}

}  // namespace

bool same_key(std::string_view key, std::string_view name) {
  if (key == name) return true;
  key.remove_prefix(std::min(key.size(), key.find_first_not_of(' ')));
  key = key.substr(0, key.find_last_not_of(' ') + 1);
  return std::ranges::equal(key, name,
                            [](uint8_t a, uint8_t b) { return std::tolower(a) == std::tolower(b); });
}

bool has_field_flags(const ReadOptions& options) {
  return !options.text_field.empty() || !options.prompt_field.empty() || !options.completion_field.empty();
}

bool is_wanted(std::string_view key, const ReadOptions& options) {
  const WantedKeys keys(options);
  return is_prompt_part(key) ||
         std::ranges::any_of(options.extra_keys,
                             [&](std::string_view name) { return same_key(key, name); }) ||
         std::ranges::any_of(std::array{keys.text, keys.prompt, keys.completion},
                             [&](std::string_view name) { return !name.empty() && same_key(key, name); });
}

bool names_a_document(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  const auto has = [&](std::string_view name) { return !fields_called(fields, name).empty(); };
  return has(keys.text) || (has(keys.prompt) && has(keys.completion));
}

std::string explain_missing(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  std::vector<std::string> needed, found;
  if (!keys.text.empty()) needed.push_back(fmt::format("\"{}\"", excerpt(keys.text)));
  if (!keys.prompt.empty())
    needed.push_back(fmt::format(R"("{}" and "{}")", excerpt(keys.prompt), excerpt(keys.completion)));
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
    Document document = record->fault.empty() ? take_document(*record, options_) : Document{};
    if (!record->fault.empty()) {
      note_bad(*record);
      continue;
    }
    if (!document.prompt.empty() || has_field_flags(options_)) note_unused(*record, document);
    if (!document.prompt.empty() || !document.text.empty()) return document;
  }
  finish();
  return std::nullopt;
}

void DocumentReader::note_unused(const Record& record, const Document& document) {
  for (const Field& field : record.fields) {
    if (field.kind != Field::Kind::text || field.value.empty() || !is_prompt_part(field.key)) continue;
    const std::string_view start = std::string_view(field.value).substr(0, 200);
    if (unused_.contains(field.key) || document.prompt.find(start) != start.npos ||
        (document.prompt.empty() && document.text.find(start) != start.npos)) {
      continue;
    }
    unused_.insert(field.key);
    logging::warning(
        "{}: {} {} has text in \"{}\", which is left out there and in every other record; join it to the "
        "field "
        "that is used if it belongs to the text",
        name_, records_->unit(), record.place, field.key);
  }
}

void DocumentReader::note_bad(const Record& record) {
  if (bad_++ == 0) first_fault_ = fmt::format("{} {}: {}", records_->unit(), record.place, record.fault);
  // Skipping is no help to a file whose keys are all others.
  const bool other_keys = count_ == 1 && !record.fields.empty() && !names_a_document(record.fields, options_);
  WG_REQUIRE(
      options_.skip_bad_records, "{}: {}{}{}", name_, first_fault_,
      other_keys || options_.rules == Rules::first ? "" : "; --skip-bad-records goes on past such records",
      count_ == 1 ? advice_ : "");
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
