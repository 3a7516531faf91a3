#include <algorithm>

#include <widegrad/apps/data/chat/format.h>
#include <widegrad/apps/data/readers/fields.h>

namespace wg::data {
namespace {

constexpr std::string_view kListKeys[] = {"messages", "conversations", "conversation"};
constexpr std::string_view kOtherChatKeys[] = {"instruction", "input",    "output",  "history", "system",
                                               "chosen",      "rejected", "kto_tag", "label",   "prompt"};
/// Of a record, and of a message. They are refused unless they are empty.
constexpr std::string_view kUnsupportedKeys[] = {"tools", "functions", "documents", "chat_template_kwargs",
                                                 "image", "images",    "videos",    "audios"};
constexpr std::string_view kUnsupportedMessageKeys[] = {"tool_calls", "function_call", "tool_call_id",
                                                        "refusal",    "audio",         "images",
                                                        "thinking",   "reasoning",     "train_detail"};

/// Tables fill what a record lacks with nulls, also inside objects.
bool holds_nothing(const Json& value) {
  if (value.is_array()) return value.elements().empty();
  if (value.is_object())
    return std::ranges::all_of(value.members(),
                               [](const auto& member) { return holds_nothing(member.second); });
  if (!value.is_string()) return value.is_null();
  const auto text = value.as<std::string>();
  return text.empty() || text == "[]" || text == "{}";
}

Role role_of(const Json& name) {
  static const std::pair<std::string_view, Role> kRoles[] = {
      {"system", Role::system},  {"developer", Role::system},    {"user", Role::user},
      {"human", Role::user},     {"assistant", Role::assistant}, {"gpt", Role::assistant},
      {"model", Role::assistant}};
  const auto text = name.as<std::string>();
  for (const auto& [spelling, role] : kRoles)
    if (same_key(text, spelling)) return role;
  name.reject(
      fmt::format(R"(is "{}", but only system, user and assistant turns are supported)", excerpt(text)));
}

std::string content_of(const Json& content) {
  if (!content.is_array()) return content.as<std::string>();
  std::string text;
  for (const Json& part : content.elements()) {
    const auto type = part.get<std::string>("type");
    if (type != "text")
      part.reject(fmt::format(R"(is of type "{}", but only text is supported)", excerpt(type)));
    text += part.get<std::string>(part.has("value") ? "value" : "text");
  }
  return text;
}

/// None if the message does not say whether to train on it.
std::optional<bool> is_trained(const Json& message) {
  for (const char* key : {"weight", "loss_weight", "train"}) {
    if (!message.has(key)) continue;
    const std::string value = message[key].dump();
    if (value == "true" || value == "false") return value == "true";
    const auto weight = message.get<double>(key);
    if (weight != 0 && weight != 1)
      message[key].reject(fmt::format("is {}, but only 0 and 1 are supported", value));
    return weight == 1;
  }
  return std::nullopt;
}

Message message_of(const Json& entry) {
  Message message = {role_of(entry[entry.has("from") && !entry.has("role") ? "from" : "role"])};
  for (const std::string_view key : kUnsupportedMessageKeys) {
    if (entry.has(key) && !holds_nothing(entry[key]))
      entry[key].reject("is not supported, and the chat would differ without it");
  }
  message.content = content_of(entry[entry.has("value") && !entry.has("content") ? "value" : "content"]);
  const std::optional<bool> trained = is_trained(entry);
  if (message.role != Role::assistant && trained == true)
    entry.reject("asks to be trained on, but only an assistant's turns can be");
  message.scored = trained.value_or(true);
  if (entry.has("reasoning_content") && !holds_nothing(entry["reasoning_content"]))
    message.reasoning = entry.get<std::string>("reasoning_content");
  return message;
}

class ChatRecord {
 public:
  ChatRecord(const std::vector<Field>& fields, const ReadOptions& options)
      : fields_(fields), options_(options) {}

  std::optional<std::vector<Message>> read() {
    if (!read_list() && !read_prompt_and_completion() && !read_alpaca()) return std::nullopt;
    refuse_unsupported();
    const std::string system = text_of("system");
    if (!system.empty() && (messages_.empty() || messages_[0].role != Role::system))
      messages_.insert(messages_.begin(), {Role::system, system});
    WG_REQUIRE(system.empty() || messages_[0].content == system,
               R"(has "system" as well as another system message; keep one)");
    return std::move(messages_);
  }

 private:
  const Field* find(std::string_view key) const { return find_field(fields_, key); }

  std::string text_of(std::string_view key) const {
    const Field* const field = find(key);
    // pandas writes NaN for an empty cell.
    return field == nullptr || field->json == "null" ? "" : require_text(*field);
  }

  /// A table's cell holds a list as JSON text.
  static Json value_of(const Field& field) {
    const bool cell = field.kind == Field::Kind::text;
    const std::string& text = cell ? field.value : field.json;
    require_unicode(field.key, text);
    WG_REQUIRE(!cell || (text.starts_with('[') && !text.starts_with("[{'") && !text.starts_with("[['")),
               "\"{}\" must be a list, or a string that holds one as JSON and not as Python prints it",
               excerpt(field.key));
    return Json::parse(text, fmt::format("\"{}\"", excerpt(field.key)));
  }

  static bool is_blank(const Field* field) {
    if (field == nullptr) return true;
    return holds_nothing(field->kind == Field::Kind::text ? Json(field->value) : value_of(*field));
  }

  void append(const Field& list) {
    for (const Json& entry : value_of(list).elements()) messages_.push_back(message_of(entry));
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
    append(*list);
    WG_REQUIRE(
        is_blank(find("prompt")) || std::ranges::count(messages_, Role::user, &Message::role) > 0,
        R"(has its question in "prompt", and not in "{0}"; to join the two, give --completion-field {0})",
        excerpt(list->key));
    return true;
  }

  /// Lists of messages under the two keys. Only the completion's answers are scored.
  bool read_prompt_and_completion() {
    const WantedKeys keys(options_);
    const Field *const prompt = find(keys.prompt), *const completion = find(keys.completion);
    if (prompt == nullptr || completion == nullptr || !holds_messages(*prompt) ||
        !holds_messages(*completion))
      return false;
    append(*prompt);
    for (Message& message : messages_) message.scored = false;
    append(*completion);
    return true;
  }

  bool read_alpaca() {
    if (has_field_flags(options_) || find("instruction") == nullptr || find("output") == nullptr)
      return false;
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
    messages_.push_back({Role::assistant, require_text(*find("output"))});
    return true;
  }

  void refuse_unsupported() const {
    for (const std::string_view key : kUnsupportedKeys)
      WG_REQUIRE(is_blank(find(key)),
                 "has \"{}\", which is not supported, and the chat would differ without it", key);
    WG_REQUIRE(has_field_flags(options_) || is_blank(find("chosen")) || is_blank(find("rejected")),
               R"(has "chosen" and "rejected", and preferences are not supported; to train on one whole )"
               "conversation, name it with --messages-field");
    refuse_bad_answer(fields_);
  }

  const std::vector<Field>& fields_;
  const ReadOptions& options_;
  std::vector<Message> messages_;
};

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
  return is_key(options.messages_field) || std::ranges::any_of(kListKeys, is_key) ||
         std::ranges::any_of(kOtherChatKeys, is_key) || std::ranges::any_of(kUnsupportedKeys, is_key);
}

bool names_a_conversation(const std::vector<Field>& fields, const ReadOptions& options) {
  const auto has = [&](std::string_view name) { return !fields_called(fields, name).empty(); };
  if (has_field_flags(options)) return has(options.messages_field);
  return std::ranges::any_of(kListKeys, has) || (has("instruction") && has("output"));
}

std::optional<std::vector<Message>> read_conversation(const std::vector<Field>& fields,
                                                      const ReadOptions& options) {
  return ChatRecord(fields, options).read();
}

}  // namespace wg::data
