#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/data/chat/keys.h>
#include <widegrad/apps/data/readers/documents.h>
#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/apps/text/jinja_process.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

constexpr size_t kPlacesShown = 20;

/// The text, or the prompt and its completion, if the record has them as strings.
std::optional<Document> read_plain(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  const Field *const text = find_field(fields, keys.text), *const prompt = find_field(fields, keys.prompt),
                     *const completion = find_field(fields, keys.completion);
  // A table that holds both forms has empty cells for the one that a row does not use.
  const bool has_text = text != nullptr && !text->value.empty();
  const bool answered = completion != nullptr && !completion->value.empty();
  if (prompt != nullptr && (completion != nullptr || !options.needs_answers) && (answered || !has_text)) {
    const bool answers_in_turns =
        answered && completion->kind != Field::Kind::text && holds_messages(*completion);
    if (!has_text && (holds_messages(*prompt) || answers_in_turns)) return std::nullopt;
    if (!has_field_flags(options)) refuse_bad_answer(fields);
    WG_REQUIRE(!has_text,
               R"(has "text" as well as "prompt" and "completion"; choose with --text-field text, or )"
               "--prompt-field prompt --completion-field completion");
    Document document = {require_text(*prompt)};
    if (answered || (options.needs_answers && !document.prompt.empty()))
      document.text = require_answer(*completion);
    return document;
  }
  // Inside a ?:, g++ 12 destroys a half-built aggregate after its scope when a member throws.
  if (text == nullptr) return std::nullopt;
  return Document{"", require_text(*text)};
}

bool is_empty(const Content& content) {
  const auto* const plain = std::get_if<Document>(&content);
  return plain != nullptr && plain->prompt.empty() && plain->text.empty();
}

bool is_plain_text(const Content& content) {
  return std::holds_alternative<Document>(content) && std::get<Document>(content).prompt.empty();
}

bool has_in_prompt(const Content& content, std::string_view text) {
  if (const auto* const plain = std::get_if<Document>(&content))
    return (plain->prompt.empty() ? plain->text : plain->prompt).find(text) != text.npos;
  return std::ranges::any_of(std::get<Conversation>(content).messages,
                             [&](const Message& message) { return message.content.find(text) != text.npos; });
}

}  // namespace

std::optional<DocumentReader::Entry> DocumentReader::next_entry() {
  std::optional<Record> record = records_->next();
  if (!record) return std::nullopt;
  Entry entry = {std::move(*record), ++count_};
  try {
    if (entry.record.fault.empty()) entry.contents = read(entry.record);
  } catch (const InputError& fault) {
    entry.record.fault = fault.what();
  }
  if (!entry.contents.empty() && std::holds_alternative<Conversation>(entry.contents[0]) && !options_.chat) {
    const std::vector<Field>& fields = entry.record.fields;
    entry.refusal = fmt::format(" is a conversation, and {}{}", no_chat_format(),
                                fields_called(fields, "instruction").empty()
                                    ? ""
                                    : ". To train on bare text instead, " + suggest_flags(fields, options_));
    entry.contents.clear();
  }
  return entry;
}

void DocumentReader::attempt(Entry& entry, const std::function<void()>& work) {
  if (entry.contents.empty()) return;
  try {
    return work();
  } catch (const TemplateError& error) {
    entry.refusal = fmt::format(": {}", error.what());
  } catch (const InputError& fault) {
    entry.record.fault = fault.what();
  }
  entry.contents.clear();
}

bool DocumentReader::accept(const Entry& entry) {
  WG_REQUIRE(entry.refusal.empty(), "{}: {} {}{}", name_, records_->unit(), entry.record.place,
             entry.refusal);
  if (!entry.record.fault.empty()) note_bad(entry);
  return !entry.contents.empty();
}

bool DocumentReader::next(const std::function<void(std::span<Content>)>& use) {
  while (std::optional<Entry> entry = next_entry()) {
    attempt(*entry, [&] { use(entry->contents); });
    if (accept(*entry)) return true;
  }
  finish();
  return false;
}

void DocumentReader::read_ahead() {
  constexpr size_t kMostAhead = 256, kLongRecord = 1 << 16;
  const auto wants_more = [&] {
    if (ahead_.empty()) return true;
    const Entry& last = ahead_.back();
    const auto is_long = [](const Field& field) {
      return field.value.size() + field.json.size() > kLongRecord;
    };
    return ahead_.size() < kMostAhead && !last.renderings.empty() &&
           std::ranges::none_of(last.record.fields, is_long);
  };
  for (std::optional<Entry> entry; wants_more() && (entry = next_entry());) {
    attempt(*entry, [&] {
      for (const Content& content : entry->contents) {
        if (const auto* const chat = std::get_if<Conversation>(&content))
          entry->renderings.push_back(options_.chat->begin_rendering(*chat));
      }
    });
    ahead_.push_back(std::move(*entry));
  }
}

std::vector<Document> DocumentReader::next() {
  for (read_ahead(); !ahead_.empty(); read_ahead()) {
    Entry entry = std::move(ahead_.front());
    ahead_.pop_front();
    std::vector<Document> documents;
    attempt(entry, [&] {
      for (Content& content : entry.contents)
        if (auto* const plain = std::get_if<Document>(&content)) documents.push_back(std::move(*plain));
      for (const auto& rendering : entry.renderings)
        std::ranges::move(rendering(), std::back_inserter(documents));
      WG_REQUIRE(entry.contents.size() == 1 || documents.size() == 2,
                 "has a side with several answers, of which the chat format rewrites the earlier ones");
    });
    if (!accept(entry)) continue;
    for (Document& document : documents) document.follows = &document != documents.data();
    return documents;
  }
  finish();
  return {};
}

/// Empty for a record that is passed over.
std::vector<Content> DocumentReader::read(const Record& record) {
  std::vector<Content> contents;
  if (holds_preference(record.fields, options_)) {
    WG_REQUIRE(
        options_.preferences != Preferences::refused,
        R"(has "chosen" and "rejected", and the run or the data before it has no pairs; --objective lm trains on the )"
        "chosen answers, and --objective dpo takes pairs alone, in a new run with --model");
    std::ranges::move(read_preference(record.fields, options_), std::back_inserter(contents));
    if (options_.preferences == Preferences::chosen) contents.pop_back();
  } else {
    WG_REQUIRE(options_.preferences != Preferences::pairs,
               R"(has no "chosen" and "rejected" answers, which DPO needs)");
    contents.push_back(read_one(record));
    if (!has_field_flags(options_) && names_a_preference(record.fields, options_) &&
        holds_preference(record.fields, {.preferences = Preferences::pairs}))
      warn_once("pair", record,
                R"(also has "chosen" and "rejected", which are left out; give --objective dpo to use those)");
  }
  const Content& first = contents[0];
  if (is_empty(first)) return {};
  if (!is_learned(record.fields, options_, is_plain_text(first))) {
    ++unlearned_;
    return {};
  }
  if (!is_plain_text(first) || has_field_flags(options_)) require_prompt_keys_used(record, first);
  // A text that has a mark of its own was formatted by hand.
  const auto* const plain = std::get_if<Document>(&first);
  if (options_.chat && plain != nullptr && !plain->prompt.empty() && !warned_.contains("strings") &&
      !options_.chat->has_marks(plain->prompt)) {
    warn_once("strings", record,
              "has its prompt as a string, to which the chat format does not apply; --chat-format model "
              "makes a chat of it");
  }
  return contents;
}

Content DocumentReader::read_one(const Record& record) {
  const bool chat_keys = names_a_conversation(record.fields, options_);
  std::optional<Document> plain =
      chat_keys && options_.prefers_chats ? std::nullopt : read_plain(record.fields, options_);
  // Strings that are in a chat format already are not put into one again.
  const bool is_question = plain && options_.prefers_chats && options_.chat && !plain->prompt.empty() &&
                           !options_.chat->has_marks(plain->prompt);
  if (!plain || is_question || (chat_keys && is_empty(*plain))) {
    if (std::optional<Conversation> chat = read_conversation(record.fields, options_))
      return std::move(*chat);
    if (!plain) plain = read_plain(record.fields, options_);
  }
  WG_REQUIRE(plain, "{}", explain_missing(record.fields, options_));
  if (chat_keys && !options_.prefers_chats)
    warn_once("both", record,
              "also has a conversation's keys, which are left out; give --chat-format to use those");
  return std::move(*plain);
}

/// A field flag says which keys to use, so with one it only warns of those that such layouts often have.
void DocumentReader::require_prompt_keys_used(const Record& record, const Content& content) {
  const bool is_chat = std::holds_alternative<Conversation>(content);
  for (const Field& field : record.fields) {
    const bool is_text = field.kind == Field::Kind::text;
    const bool for_chats =
        same_key(field.key, "tools") || same_key(field.key, "documents") || same_key(field.key, "history");
    if ((for_chats ? is_chat : !is_prompt_key(field.key)) || is_ignored(field.key, options_) ||
        is_named_by_flag(field.key, options_))
      continue;
    const bool is_list = field.json.find_first_of("[{") == 0 && field.json.size() > 2;
    if (is_text ? holds_nothing(field.value) || has_in_prompt(content, trimmed(field.value).substr(0, 200))
                : !is_list)
      continue;
    WG_REQUIRE(has_field_flags(options_),
               "has \"{}\", which looks like part of its prompt and is not in it; {}{}", excerpt(field.key),
               !is_chat && (for_chats || field.key.starts_with("system"))
                   ? "give --chat-format to make it a chat"
                   : "join the two",
               advise_ignoring(field.key));
    warn_once(
        "key " + field.key, record,
        fmt::format("has text in \"{}\", which is left out there and in every other record; join it to the "
                    "field that is used if it belongs to the text",
                    excerpt(field.key)));
  }
}

void DocumentReader::warn_once(const std::string& kind, const Record& record, std::string_view text) {
  if (warned_.insert(kind).second)
    logging::warning("{}: {} {} {}", name_, records_->unit(), record.place, text);
}

void DocumentReader::note_bad(const Entry& entry) {
  const Record& record = entry.record;
  if (bad_++ == 0) first_fault_ = fmt::format("{} {}: {}", records_->unit(), record.place, record.fault);
  // Skipping is no help to a file whose keys are all others.
  const bool other_keys =
      entry.number == 1 && !record.fields.empty() && !names_a_document(record.fields, options_);
  WG_REQUIRE(options_.skip_bad_records, "{}: {}{}{}", name_, first_fault_,
             other_keys ? "" : "; --skip-bad-records goes on past such records",
             entry.number == 1 ? advice_ : "");
  if (bad_places_.size() == kPlacesShown) return;
  bad_places_.push_back(fmt::to_string(record.place));
  if (record.more_lines > 0) bad_places_.back() += fmt::format(" to {}", record.place + record.more_lines);
}

void DocumentReader::finish() const {
  if (unlearned_ > 0)
    logging::warning("{}: left out {}, marked as not to be learned", name_,
                     format_count(unlearned_, "record"));
  if (bad_ == 0) return;
  WG_REQUIRE(bad_ < count_, "{}: has no record that can be used; {}{}", name_, first_fault_, advice_);
  logging::warning("{}: skipped {} of {}, at {}{} {}{}. The first is {}", name_, format_count(bad_),
                   format_count(count_, "record"), records_->unit(), bad_ > 1 ? "s" : "",
                   fmt::join(bad_places_, ", "), bad_ > std::ssize(bad_places_) ? " and later" : "",
                   first_fault_);
}

}  // namespace wg::data
