#include <algorithm>

#include <widegrad/apps/data/chat/keys.h>
#include <widegrad/apps/data/chat/layouts.h>
#include <widegrad/apps/data/chat/messages.h>
#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

constexpr std::string_view kListKeys[] = {"messages", "conversations", "conversation"};
constexpr std::string_view kSideKeys[] = {"chosen", "rejected"};
constexpr std::string_view kSystemKeys[] = {"system", "system_prompt", "system_message"};
/// A template gets them as they are, as it does the members of "chat_template_kwargs".
constexpr std::string_view kVariableKeys[] = {"documents", "enable_thinking", "reasoning_effort"};
/// They are refused unless they are empty.
constexpr std::string_view kUnsupportedKeys[] = {"image", "images", "videos", "audios"};
constexpr std::string_view kOtherChatKeys[] = {
    "output", "kto_tag", "label", "prompt", "tools", "functions", "chat_template_kwargs"};

/// A table's cell holds a list or an object as JSON text.
Json value_of(const Field& field) {
  const bool cell = field.kind == Field::Kind::text;
  const std::string& text = cell ? field.value : field.json;
  require_unicode(field.key, text);
  const bool is_python = text.starts_with("[{'") || text.starts_with("[['") || text.starts_with("{'");
  WG_REQUIRE(
      !cell || (text.find_first_of("[{") == 0 && !is_python),
      "\"{}\" must be a list or an object, or a string that holds one as JSON and not as Python prints it",
      excerpt(field.key));
  return Json::parse(text, fmt::format("\"{}\"", excerpt(field.key)), Json::Keys::as_written);
}

bool is_blank(const Field* field) {
  if (field == nullptr) return true;
  if (field->kind == Field::Kind::text) return holds_nothing(field->value);
  // The rest of a long list need not be parsed.
  return field->json.starts_with('[') ? field->json == "[]" : holds_nothing(value_of(*field));
}

/// A list of messages, or ShareGPT's one message.
bool holds_turns(const Field& field) {
  return holds_messages(field) || field.json.starts_with('{') ||
         (field.is_cell && field.value.starts_with("{\"") &&
          field.value.find("\"from\"") != std::string::npos);
}

/// Unlike a list of tools, an answer may well be the text "[]".
bool is_no_answer(const Field* field) {
  return field != nullptr && field->kind == Field::Kind::text ? field->value.empty() : is_blank(field);
}

/// A string is taken for a list only where the field beside it holds one too, since an answer may be JSON.
bool holds_turns(const Field& field, const Field* beside) {
  return holds_turns(field) && (field.kind != Field::Kind::text || beside == nullptr || holds_turns(*beside));
}

bool is_same_message(const Message& a, const Message& b) {
  return a.role == b.role && a.content == b.content && a.reasoning == b.reasoning &&
         Json::object(a.more).dump() == Json::object(b.more).dump();
}

class ChatRecord {
 public:
  ChatRecord(const std::vector<Field>& fields, const ReadOptions& options)
      : fields_(fields), options_(options), keys_(options) {}

  std::optional<Conversation> read() {
    if (!read_list() && !read_prompt_and_completion() && !read_alpaca()) return std::nullopt;
    refuse_bad_answer(fields_);
    return finish();
  }

  std::array<Content, 2> read_sides() {
    const std::array<const Field*, 2> sides = {find(kSideKeys[0]), find(kSideKeys[1])};
    for (size_t i = 0; i < 2; ++i) WG_REQUIRE(!is_no_answer(sides[i]), "has no \"{}\" answer", kSideKeys[i]);
    const std::array<std::vector<Message>, 2> turns = {turns_of(*sides[0], Role::assistant, sides[1]),
                                                       turns_of(*sides[1], Role::assistant, sides[0])};
    const Field* const prompt = find(keys_.prompt);
    if (turns[0][0].role != Role::assistant) {
      // Each side has the whole conversation.
      const std::vector<Message> start =
          prompt != nullptr && holds_turns(*prompt) ? turns_of(*prompt, Role::user) : std::vector<Message>();
      WG_REQUIRE(
          std::ranges::mismatch(start, turns[0], is_same_message).in1 == start.end(),
          R"(has whole conversations as its sides, which do not begin with its "{}"; keep one of the two)",
          keys_.prompt);
    } else if (!read_list() && !read_instruction()) {
      const bool are_strings = !holds_turns(*sides[0], sides[1]) && !holds_turns(*sides[1], sides[0]);
      if (are_strings && prompt == nullptr) return implicit_sides(turns[0][0].content, turns[1][0].content);
      WG_REQUIRE(prompt != nullptr, "{}", lacks_prompt());
      if (are_strings && !holds_messages(*prompt) && !options_.prefers_chats)
        return {Document{require_text(*prompt), turns[0][0].content},
                Document{prompt->value, turns[1][0].content}};
      messages_ = turns_of(*prompt, Role::user);
    }
    const auto differs = std::ranges::mismatch(turns[0], turns[1], is_same_message).in1 - turns[0].begin();
    const int64_t shared = std::min({differs, std::ssize(turns[0]) - 1, std::ssize(turns[1]) - 1});
    messages_.insert(messages_.end(), turns[0].begin(), turns[0].begin() + shared);
    for (Message& message : messages_) message.scored = false;
    const std::vector<Message> start = messages_;
    std::array<Content, 2> both;
    for (size_t i = 0; i < 2; ++i) {
      WG_REQUIRE(turns[i][shared].role == Role::assistant && turns[i][shared].scored,
                 "has sides that do not part at an answer to score, but at message {} of \"{}\"", shared + 1,
                 kSideKeys[i]);
      messages_ = start;
      messages_.insert(messages_.end(), turns[i].begin() + shared, turns[i].end());
      both[i] = finish();
    }
    return both;
  }

 private:
  const Field* find(std::string_view key) const {
    return is_ignored(key, options_) ? nullptr : find_field(fields_, key);
  }

  std::string text_of(std::string_view key) const {
    const Field* const field = find(key);
    // pandas writes NaN for an empty cell.
    return field == nullptr || field->json == "null" ? "" : require_text(*field);
  }

  std::string lacks_prompt() const {
    const std::string key = likely_prompt_key(fields_);
    return fmt::format("has two answers, and no \"{}\"; {}", keys_.prompt,
                       key.empty() ? "name its key with --prompt-field" : "give --prompt-field " + key);
  }

  /// The prompt is the words that the two begin with.
  std::array<Content, 2> implicit_sides(const std::string& chosen, const std::string& rejected) const {
    size_t shared = std::ranges::mismatch(chosen, rejected).in1 - chosen.begin();
    while (shared > 0 && (shared >= std::min(chosen.size(), rejected.size()) || chosen[shared] != ' '))
      --shared;
    WG_REQUIRE(shared > 0 && likely_prompt_key(fields_).empty() && options_.prompt_field.empty(), "{}",
               lacks_prompt());
    return {Document{chosen.substr(0, shared), chosen.substr(shared)},
            Document{chosen.substr(0, shared), rejected.substr(shared)}};
  }

  void append(const Json& list, std::vector<Message>& messages) {
    for (const Json& entry : list.is_object() ? std::vector{list} : list.elements()) {
      messages.push_back(message_of(entry, options_));
      is_sharegpt_ = is_sharegpt_ || entry.has("from");
    }
  }

  /// A string is one message of that role.
  std::vector<Message> turns_of(const Field& field, Role role, const Field* beside = nullptr) {
    if (!holds_turns(field, beside))
      return {{role, role == Role::assistant ? require_answer(field) : require_text(field)}};
    std::vector<Message> turns;
    append(value_of(field), turns);
    return turns;
  }

  bool read_list() {
    const Field* list = find(options_.messages_field);
    for (const std::string_view key : kListKeys) {
      if (has_field_flags(options_) || is_blank(find(key))) continue;
      WG_REQUIRE(list == nullptr, R"(has "{}" as well as "{}"; choose with --messages-field)",
                 excerpt(list->key), key);
      list = find(key);
    }
    if (list == nullptr) return false;
    const Json entries = value_of(*list);
    if (entries.is_object()) entries.reject("must be a list of messages");
    append(entries, messages_);
    WG_REQUIRE(
        is_blank(find("prompt")) || std::ranges::count(messages_, Role::user, &Message::role) > 0,
        R"(has its question in "prompt", and not in "{0}"; to join the two, give --completion-field {0})",
        excerpt(list->key));
    return true;
  }

  /// Each is a list of messages, or a string if a format is asked for. Only the completion's answers are
  /// scored.
  bool read_prompt_and_completion() {
    const Field *const prompt = find(keys_.prompt), *const completion = find(keys_.completion);
    if (prompt == nullptr || (completion == nullptr && options_.needs_answers)) return false;
    const bool has_turns =
        holds_messages(*prompt) || (completion != nullptr && holds_turns(*completion, prompt));
    if (!has_turns && (!options_.prefers_chats || prompt->value.empty())) return false;
    messages_ = holds_messages(*prompt) ? turns_of(*prompt, Role::user)
                                        : std::vector<Message>{{Role::user, require_text(*prompt)}};
    for (Message& message : messages_) message.scored = false;
    if (completion != nullptr && (options_.needs_answers || !is_no_answer(completion)))
      std::ranges::move(turns_of(*completion, Role::assistant, prompt), std::back_inserter(messages_));
    return true;
  }

  bool read_instruction() {
    if (has_field_flags(options_) || find("instruction") == nullptr) return false;
    if (!is_blank(find("history"))) {
      for (const Json& round : value_of(*find("history")).elements()) {
        const std::vector<Json> pair = round.elements();
        if (pair.size() != 2) round.reject("must be a question and its answer");
        messages_.push_back({Role::user, pair[0].as<std::string>()});
        messages_.push_back({Role::assistant, pair[1].as<std::string>()});
      }
    }
    const std::string instruction = text_of("instruction"), input = text_of("input");
    messages_.push_back(
        {Role::user, instruction + (instruction.empty() || input.empty() ? "" : "\n") + input});
    has_history_ = true;
    return true;
  }

  bool read_alpaca() {
    const Field* const output = find("output");
    if ((output == nullptr && options_.needs_answers) || !read_instruction()) return false;
    if (options_.needs_answers || !is_blank(output))
      messages_.push_back({Role::assistant, require_answer(*output)});
    return true;
  }

  Json::Members variables() const {
    Json::Members found;
    for (const char* key : {"tools", "functions"}) {
      if (is_blank(find(key))) continue;
      WG_REQUIRE(found.empty(), R"(has "tools" as well as "functions"; keep one)");
      found.emplace_back("tools", tools_of(value_of(*find(key)), is_sharegpt_ || key[0] == 'f'));
    }
    for (const std::string_view key : kVariableKeys) {
      const Field* const field = find(key);
      if (is_blank(field)) continue;
      const bool is_word = field->kind == Field::Kind::text && key != "documents";
      const bool is_truth = same_key(field->value, "true") || same_key(field->value, "false");
      found.emplace_back(key, is_truth  ? Json(same_key(field->value, "true"))
                              : is_word ? Json(field->value)
                                        : value_of(*field));
    }
    if (is_blank(find("chat_template_kwargs"))) return found;
    for (const auto& [key, value] : value_of(*find("chat_template_kwargs")).members()) {
      if (value.is_null()) continue;
      if (key == "messages" || key == "add_generation_prompt" ||
          std::ranges::count(found, key, &Json::Members::value_type::first) > 0)
        value.reject("is set by the record itself");
      found.emplace_back(key, value);
    }
    return found;
  }

  /// With what the record's other keys add.
  Conversation finish() {
    for (const std::string_view key : kUnsupportedKeys) {
      WG_REQUIRE(is_blank(find(key)),
                 "has \"{}\", which is not supported, and the chat would differ without it{}", key,
                 advise_ignoring(key));
    }
    WG_REQUIRE(has_history_ || is_blank(find("history")),
               R"(has "history" beside other turns, or in no layout that is known{})",
               advise_ignoring("history"));
    for (const std::string_view key : kSystemKeys) {
      const std::string system = text_of(key);
      if (!system.empty() && (messages_.empty() || messages_[0].role != Role::system))
        messages_.insert(messages_.begin(), {Role::system, system});
      WG_REQUIRE(system.empty() || messages_[0].content == system,
                 R"(has "{}" as well as another system message; keep one)", key);
    }
    return {std::move(messages_), variables()};
  }

  const std::vector<Field>& fields_;
  const ReadOptions& options_;
  const WantedKeys keys_;
  std::vector<Message> messages_;
  bool is_sharegpt_ = false, has_history_ = false;
};

bool has_own_answer(const std::vector<Field>& fields, const ReadOptions& options) {
  const WantedKeys keys(options);
  if (!is_no_answer(find_field(fields, keys.text)) || !is_no_answer(find_field(fields, keys.completion)))
    return true;
  const Field* const named = find_field(fields, options.messages_field);
  if (is_blank(named)) return false;
  const std::vector<Json> turns = value_of(*named).elements();
  return !turns.empty() && message_of(turns.back(), options).role == Role::assistant;
}

}  // namespace

bool holds_messages(const Field& field) {
  if (field.kind != Field::Kind::text) return field.json.starts_with('[');
  const std::string& cell = field.value;
  const auto has = [&](const char* key) { return cell.find(key) != cell.npos; };
  return cell.starts_with("[{") && cell.ends_with("}]") &&
         (has("\"role\"") || has("'role'") || has("\"from\"") || has("'from'"));
}

void refuse_bad_answer(const std::vector<Field>& fields) {
  for (const std::string_view key : {"kto_tag", "label"}) {
    const Field* const verdict = find_field(fields, key);
    // A "label" of 0 may be a class.
    WG_REQUIRE(verdict == nullptr || !(verdict->json == "false" || same_key(verdict->value, "false") ||
                                       (key == "kto_tag" && (verdict->json == "0" || verdict->value == "0"))),
               "has \"{}\" false, which marks an answer to avoid", key);
  }
}

bool is_chat_key(std::string_view key, const ReadOptions& options) {
  const auto is_key = [&](std::string_view name) { return !name.empty() && same_key(key, name); };
  const auto is_among = [&](std::span<const std::string_view> names) {
    return std::ranges::any_of(names, is_key);
  };
  return is_key(options.messages_field) || is_among(kListKeys) || is_among(kSideKeys) ||
         is_among(kVariableKeys) || is_among(kOtherChatKeys) || is_among(kUnsupportedKeys);
}

bool names_a_conversation(const std::vector<Field>& fields, const ReadOptions& options) {
  const auto has = [&](std::string_view name) { return !fields_called(fields, name).empty(); };
  if (has_field_flags(options)) return has(options.messages_field);
  return std::ranges::any_of(kListKeys, has) ||
         (has("instruction") && (has("output") || !options.needs_answers));
}

bool names_a_preference(const std::vector<Field>& fields, const ReadOptions& options) {
  return options.text_field.empty() && options.completion_field.empty() &&
         std::ranges::all_of(kSideKeys, [&](std::string_view key) {
           return !fields_called(fields, key).empty() && !is_named_by_flag(key, options) &&
                  !is_ignored(key, options);
         });
}

std::optional<Conversation> read_conversation(const std::vector<Field>& fields, const ReadOptions& options) {
  return ChatRecord(fields, options).read();
}

bool holds_preference(const std::vector<Field>& fields, const ReadOptions& options) {
  if (!names_a_preference(fields, options)) return false;
  // Unless an objective asks for the pair, a record that has what to train on is read by that.
  if (options.preferences == Preferences::refused && has_own_answer(fields, options)) return false;
  return std::ranges::any_of(kSideKeys, [&](std::string_view key) {
    const Field* const side = find_field(fields, key);
    return !is_no_answer(side) && (side->kind == Field::Kind::text || holds_turns(*side));
  });
}

std::array<Content, 2> read_preference(const std::vector<Field>& fields, const ReadOptions& options) {
  return ChatRecord(fields, options).read_sides();
}

}  // namespace wg::data
