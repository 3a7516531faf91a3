#include <algorithm>

#include <fmt/ranges.h>
#include <unicode/uchar.h>

#include <widegrad/apps/text/turn_format.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

constexpr std::string_view kDate = "{date}", kThink = "<think>", kThinkEnd = "</think>";

void require_known_keys(const Json& object, std::initializer_list<std::string_view> keys) {
  for (const auto& [key, value] : object.members()) {
    if (std::ranges::count(keys, key) == 0)
      value.reject(fmt::format("is no key of a chat format; the keys there are {}", fmt::join(keys, ", ")));
  }
}

std::string_view without_leading_lines(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of('\n')));
}

std::string_view after_last(std::string_view text, std::string_view mark) {
  const size_t at = text.rfind(mark);
  return at == text.npos ? text : text.substr(at + mark.size());
}

/// An answer in a format that thinks. The reasoning is shown only in the conversation's `last` message.
std::string with_reasoning(const Message& message, bool last) {
  std::string_view content = message.content, reasoning;
  if (message.reasoning) {
    reasoning = *message.reasoning;
  } else if (const size_t end = content.find(kThinkEnd); end != content.npos) {
    reasoning = after_last(content.substr(0, end), kThink);
    content = without_leading_lines(after_last(content, kThinkEnd));
  }
  if (!last) return std::string(content);
  reasoning = without_leading_lines(reasoning.substr(0, reasoning.find_last_not_of('\n') + 1));
  return fmt::format("{}\n{}\n{}\n\n{}", kThink, reasoning, kThinkEnd, without_leading_lines(content));
}

/// The opening system message, if there is one, and the messages after it.
std::pair<std::optional<std::string>, std::span<const Message>> split_system(
    const TurnFormat& format, std::span<const Message> messages) {
  if (messages.empty() || messages[0].role != Role::system) return {format.default_system, messages};
  return {messages[0].content, messages.subspan(1)};
}

std::string_view fault_in_turn(const TurnFormat& format, std::span<const Message> turns, size_t i) {
  const Message& message = turns[i];
  const Role role = message.role;
  if (role == Role::tool) return "has a tool's result";
  if (role == Role::system && (!format.system || format.system_in_user_turn || format.alternating))
    return "has a system message after its start";
  if (format.alternating && (role == Role::user) != (i % 2 == 0)) return "has user and assistant out of turn";
  if (!format.thinking) return message.reasoning ? "has reasoning beside an answer" : "";
  // Templates have rules of their own for the reasoning in such conversations.
  if (role == Role::user)
    return message.content.starts_with("<tool_response>") ? "has a tool's response" : "";
  if (i == 0) return "does not start with a user's turn";
  const bool answers = role == Role::assistant && turns[i - 1].role == Role::user;
  return answers ? "" : "has a message between an answer and the next question";
}

/// With the range of each answer that is to be scored. A format that thinks shows the reasoning of the last
/// message alone, so no other is.
Document render_turns(const TurnFormat& format, std::span<const Message> messages, std::string_view date) {
  using Turn = TurnFormat::Turn;
  const auto [opening, turns] = split_system(format, messages);
  const auto inside = [](const Turn& turn, std::string_view content) {
    return turn.trim ? trimmed(content) : content;
  };
  Document document = {.text = format.start};
  std::string& text = document.text;
  std::string system_text;
  if (const std::optional<Turn>& system = format.system; opening && system) {
    system_text = fmt::format("{}{}{}{}", system->before, replaced(format.system_preamble, kDate, date),
                              inside(*system, *opening), system->after);
  }
  if (!format.system_in_user_turn) text += std::exchange(system_text, {});
  for (const Message& message : turns) {
    const Turn& turn = message.role == Role::assistant ? format.assistant
                       : message.role == Role::user    ? format.user
                                                       : format.system.value();
    text += turn.before + std::exchange(system_text, {});
    if (message.role == Role::assistant) {
      const size_t begin = text.size();
      const bool last = &message == &turns.back();
      text += format.answer_start;
      text += inside(turn, format.thinking ? with_reasoning(message, last) : message.content);
      text += format.end_of_turn;
      if (message.scored && (last || !format.thinking)) document.answers.push_back({begin, text.size()});
    } else {
      text += inside(turn, message.content);
    }
    text += turn.after;
  }
  if (document.answers.empty()) document.answers.push_back({0, 0});
  return document;
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  size_t begin = 0, end = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    if (u_isspace(take_character(rest))) continue;
    if (end == 0) begin = at;
    end = text.size() - rest.size();
  }
  return text.substr(begin, end - begin);
}

TurnFormat TurnFormat::from_json(const Json& json, std::string_view bos, std::string_view eos) {
  require_known_keys(
      json, {"name", "start", "system", "user", "assistant", "answer_start", "end_of_turn", "default_system",
             "system_preamble", "system_in_user_turn", "alternating", "thinking", "special_tokens"});
  const auto spelled = [&](const Json& value) {
    return replaced(replaced(value.as<std::string>(), "{bos}", bos), "{eos}", eos);
  };
  const auto text = [&](const Json& object, const char* key) {
    return object.has(key) ? spelled(object[key]) : "";
  };
  const auto turn = [&](const Json& object) -> Turn {
    require_known_keys(object, {"before", "after", "trim"});
    return {text(object, "before"), text(object, "after"), object.get("trim", false)};
  };
  TurnFormat format = {.name = json.get<std::string>("name", "custom"),
                       .start = text(json, "start"),
                       .user = turn(json["user"]),
                       .assistant = turn(json["assistant"]),
                       .answer_start = text(json, "answer_start"),
                       .end_of_turn = spelled(json["end_of_turn"]),
                       .system_preamble = text(json, "system_preamble"),
                       .system_in_user_turn = json.get("system_in_user_turn", false),
                       .alternating = json.get("alternating", false),
                       .thinking = json.get("thinking", false)};
  if (format.end_of_turn.empty()) json["end_of_turn"].reject("is empty, so no answer would end");
  // A prompt that ended in a space would end in a token that training, where it joins the answer, never has.
  std::string& opening = format.assistant.before;
  const size_t spaces = opening.find_last_not_of(' ') + 1;
  format.answer_start.insert(0, opening.substr(spaces));
  opening.resize(spaces);
  if (json.has("system")) format.system = turn(json["system"]);
  if (json.has("default_system")) {
    if (!format.system) json["default_system"].reject(R"(needs "system", the text around it)");
    format.default_system = text(json, "default_system");
  }
  if (json.has("special_tokens")) {
    for (const Json& token : json["special_tokens"].elements())
      format.special_tokens.push_back(spelled(token));
  }
  return format;
}

Json TurnFormat::to_json() const {
  const auto turn = [](const Turn& of) {
    return Json::object({{"before", of.before}, {"after", of.after}, {"trim", of.trim}});
  };
  Json::Members members = {{"name", name},
                           {"start", start},
                           {"user", turn(user)},
                           {"assistant", turn(assistant)},
                           {"answer_start", answer_start},
                           {"end_of_turn", end_of_turn},
                           {"system_preamble", system_preamble},
                           {"system_in_user_turn", system_in_user_turn},
                           {"alternating", alternating},
                           {"thinking", thinking},
                           {"special_tokens", special_tokens}};
  if (system) members.emplace_back("system", turn(*system));
  if (default_system) members.emplace_back("default_system", *default_system);
  return Json::object(members);
}

bool TurnFormat::uses_date() const { return system_preamble.find(kDate) != std::string::npos; }

std::string TurnFormat::fault_in(const Conversation& conversation) const {
  if (!conversation.variables.empty())
    return fmt::format("has \"{}\"", excerpt(conversation.variables[0].first));
  const auto [opening, turns] = split_system(*this, conversation.messages);
  if (opening && !system) return "has a system message";
  for (size_t i = 0; i < turns.size(); ++i) {
    for (const auto& member : turns[i].more) {
      if (std::ranges::count(kTemplateMessageKeys, member.first) > 0)
        return fmt::format("has \"{}\" in a message", member.first);
    }
    if (const std::string_view fault = fault_in_turn(*this, turns, i); !fault.empty())
      return std::string(fault);
  }
  if (!opening || !system_in_user_turn) return "";
  if (turns.empty() || turns[0].role != Role::user) return "has no user turn after its system message";
  // The templates that such a format matches disagree on this.
  return opening->empty() ? "has an empty system message" : "";
}

std::vector<Document> TurnFormat::render(std::span<const Message> messages, std::string_view date) const {
  std::vector<Document> documents;
  size_t bytes = 0;
  for (size_t count = 1; thinking && count < messages.size(); ++count) {
    if (messages[count - 1].role != Role::assistant || !messages[count - 1].scored) continue;
    bytes += documents.emplace_back(render_turns(*this, messages.first(count), date)).text.size();
    WG_REQUIRE(bytes <= kMaxChatText,
               "has too many answers to train each with its own context; split the chat");
  }
  documents.push_back(render_turns(*this, messages, date));
  return documents;
}

std::string TurnFormat::prompt(std::span<const Message> messages, std::string_view date) const {
  return render_turns(*this, messages, date).text + assistant.before;
}

}  // namespace wg::data
