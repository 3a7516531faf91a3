#include <algorithm>
#include <charconv>

#include <widegrad/apps/data/questions.h>
#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/core/format.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

const Field& required_field(const Record& record, std::string_view key, std::string_view advice = "") {
  const Field* field = find_field(record.fields, key);
  if (field == nullptr) refuse("has no \"{}\"{}", excerpt(key), advice);
  return *field;
}

std::string text_under(const Record& record, std::string_view key, std::string_view advice = "") {
  return require_text(required_field(record, key, advice));
}

std::vector<std::string> choices_under(const Record& record, std::string_view key) {
  const Field& field = required_field(record, key);
  const Json list = field.json.empty() ? Json() : Json::parse(field.json, fmt::format("\"{}\"", key));
  const std::vector<Json> items = list.is_array() ? list.elements() : std::vector<Json>();
  WG_REQUIRE(items.size() >= 2 && std::ranges::all_of(items, &Json::is_string),
             "\"{}\" must be a list of two or more strings", key);
  std::vector<std::string> choices(items.size());
  std::ranges::transform(items, choices.begin(), &Json::as<std::string>);
  return choices;
}

std::optional<size_t> whole_number(std::string_view text) {
  if (text.ends_with(".0")) text.remove_suffix(2);
  size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

/// An answer is the number of its choices. If all count from 1, the others would pass for the next choice.
struct PastLastChoice : InputError {
  using InputError::InputError;
};

/// A string may be a choice's text, its letter or its index, and has to mean one choice whichever it is.
size_t answer_under(const Record& record, std::string_view key, const std::vector<std::string>& choices) {
  const Field& field = required_field(record, key);
  const bool is_text = field.kind == Field::Kind::text;
  const std::string& given = is_text ? field.value : field.json;
  std::vector<size_t> meanings;
  if (const std::optional<size_t> index = whole_number(given)) meanings.push_back(*index);
  if (is_text) meanings.push_back(std::ranges::find(choices, given) - choices.begin());
  if (is_text && given.size() == 1 && std::isalpha(static_cast<uint8_t>(given[0])))
    meanings.push_back(std::tolower(given[0]) - 'a');
  std::erase_if(meanings, [&](size_t index) { return index >= choices.size(); });
  const std::string shown = is_text ? '"' + excerpt(given) + '"' : excerpt(given);
  if (meanings.empty()) {
    const std::string fault =
        fmt::format("\"{}\" is {}; it must be an index from 0 to {}, or a choice's text or letter", key,
                    shown, choices.size() - 1);
    if (whole_number(given) == choices.size()) throw PastLastChoice(fault);
    refuse("{}", fault);
  }
  WG_REQUIRE(choices[meanings.front()] == choices[meanings.back()],
             "\"{}\" is {}, which could mean choice {} or {}; give the index as a number", key, shown,
             meanings.front(), meanings.back());
  return meanings.front();
}

/// Takes out WikiHow's markup: a title starts a sentence, and anything else in brackets on one line goes.
std::string without_markup(std::string_view text) {
  while (const size_t space = leading_space(text)) text.remove_prefix(space);
  while (const size_t space = trailing_space(text)) text.remove_suffix(space);
  std::string plain;
  size_t open = plain.npos;
  for (const char c : replaced(text, " [title]", ". ")) {
    if (c == '[') open = std::min(open, plain.size());
    plain += c;
    if (c == ']' && open != plain.npos) plain.resize(open);
    if (c == ']' || c == '\n') open = plain.npos;
  }
  return replaced(plain, "  ", " ");
}

Question hellaswag_question(const Record& record) {
  const Field* label = find_field(record.fields, "label");
  WG_REQUIRE(label != nullptr && !label->value.empty(),
             "has no \"label\", as in HellaSwag's test split; give the validation split");
  const std::string topic = text_under(record, "activity_label"), sentences = text_under(record, "ctx_a"),
                    start = capitalized(text_under(record, "ctx_b"));
  Question question = {without_markup(fmt::format("{}: {} {}", topic, sentences, start)),
                       choices_under(record, "endings")};
  question.answer = answer_under(record, "label", question.choices);
  for (std::string& ending : question.choices) ending = without_markup(ending);
  return question;
}

std::string prompt_key(const ReadOptions& options) {
  return options.prompt_field.empty() ? "prompt" : options.prompt_field;
}

Question question_of(const Record& record, const ReadOptions& options) {
  WG_REQUIRE(record.fault.empty(), "{}", record.fault);
  if (find_field(record.fields, "endings") != nullptr) return hellaswag_question(record);
  Question question = {
      text_under(record, prompt_key(options), "; name the question's key with --prompt-field"),
      choices_under(record, "choices")};
  question.answer = answer_under(record, "answer", question.choices);
  return question;
}

}  // namespace

bool holds_questions(const DataFile& file, const ReadOptions& options) {
  const bool has_lists = file.format == FileFormat::json_lines || file.format == FileFormat::json ||
                         file.format == FileFormat::parquet;
  if (!has_lists || file.piped) return false;
  try {
    ByteStream stream(file);
    const std::unique_ptr<RecordReader> records = read_records(file, stream, options);
    std::optional<Record> record = records->next();
    while (record && !record->fault.empty()) record = records->next();
    const auto has = [&](std::string_view key) {
      return record && std::ranges::any_of(fields_called(record->fields, key), [](const Field* field) {
               return field->kind != Field::Kind::null;
             });
    };
    if (!has("choices") && !has("endings")) return false;
    const bool whole = has("endings") ? has("ctx_a") : has("answer") && has(prompt_key(options));
    const bool asks_for_text =
        !(options.text_field + options.completion_field + options.messages_field).empty();
    return (whole && !asks_for_text) || !names_a_document(record->fields, options);
  } catch (const InputError&) {
    return false;  // the reader of documents says what is wrong with it
  }
}

std::vector<Question> read_questions(const DataFile& file, const ReadOptions& options) {
  ReadOptions reading = options;
  reading.extra_keys = {"prompt", "choices", "answer",  "activity_label",
                        "ctx_a",  "ctx_b",   "endings", "label"};
  ByteStream stream(file);
  const std::unique_ptr<RecordReader> records = read_records(file, stream, reading);
  std::vector<Question> questions;
  int64_t bad = 0;
  std::string first_fault, past_last;
  bool counts_from_0 = false;
  while (const std::optional<Record> record = records->next()) {
    const std::string place = fmt::format("{} {}", records->unit(), record->place);
    const auto note_bad = [&](std::string_view fault) {
      if (bad++ == 0) first_fault = fmt::format("{}: {}", place, fault);
    };
    try {
      questions.push_back(question_of(*record, reading));
      questions.back().place = stream.name() + ": " + place;
      counts_from_0 = counts_from_0 || questions.back().answer == 0;
    } catch (const PastLastChoice& error) {
      if (past_last.empty()) past_last = place + ": " + error.what();
      note_bad(error.what());
    } catch (const InputError& error) {
      note_bad(error.what());
    }
    // Whether skipping would be sound is known only once an answer of 0 has come, or the file has ended.
    if (bad > 0 && !options.skip_bad_records && (counts_from_0 || past_last.empty())) break;
  }
  WG_REQUIRE(counts_from_0 || past_last.empty(),
             "{}: {}. No answer is 0, so all seem to count from 1; subtract 1 from each", stream.name(),
             past_last);
  WG_REQUIRE(bad == 0 || options.skip_bad_records, "{}: {}{}", stream.name(), first_fault,
             !questions.empty() ? "; --skip-bad-records goes on past such records" : "");
  WG_REQUIRE(!questions.empty(), "{}: has no question that can be used; {}", stream.name(), first_fault);
  if (bad > 0) {
    logging::warning("{}: skipped {} of {}. The first is {}", stream.name(), format_count(bad),
                     format_count(bad + std::ssize(questions), "record"), first_fault);
  }
  return questions;
}

}  // namespace wg::data
