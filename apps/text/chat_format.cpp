#include <algorithm>
#include <ctime>

#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <unicode/uchar.h>

#include <widegrad/apps/text/chat_format.h>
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

/// `turns` follow the opening system message, if `has_system`.
void require_expressible(const ChatFormat& format, std::span<const Message> turns, bool has_system) {
  const auto require = [&](bool holds, std::string_view fault) {
    WG_REQUIRE(holds, "{}, which the chat format {} cannot express", fault, excerpt(format.name));
  };
  require(!has_system || format.system, "has a system message");
  for (size_t i = 0; i < turns.size(); ++i) {
    const Role role = turns[i].role;
    require(role != Role::system || (format.system && !format.system_in_user_turn && !format.alternating),
            "has a system message after its start");
    require(!format.alternating || (role == Role::user) == (i % 2 == 0),
            "has user and assistant out of turn");
    require(!turns[i].reasoning || format.thinking, "has reasoning beside an answer");
    require(!format.thinking || role != Role::user || !turns[i].content.starts_with("<tool_response>"),
            "has a tool's response");
    // Templates have rules of their own for the reasoning in such conversations.
    require(!format.thinking || i == 0 || role == Role::user ||
                (role == Role::assistant && turns[i - 1].role == Role::user),
            "has a message between an answer and the next question");
    require(!format.thinking || i > 0 || role == Role::user, "does not start with a user's turn");
  }
  require(!has_system || !format.system_in_user_turn || (!turns.empty() && turns[0].role == Role::user),
          "has no user turn after its system message");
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

ChatFormat ChatFormat::from_json(const Json& json, std::string_view bos, std::string_view eos) {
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
  ChatFormat format = {.name = json.get<std::string>("name", "custom"),
                       .start = text(json, "start"),
                       .user = turn(json["user"]),
                       .assistant = turn(json["assistant"]),
                       .answer_start = text(json, "answer_start"),
                       .end_of_turn = spelled(json["end_of_turn"]),
                       .system_preamble = text(json, "system_preamble"),
                       .system_in_user_turn = json.get("system_in_user_turn", false),
                       .alternating = json.get("alternating", false),
                       .thinking = json.get("thinking", false),
                       .date = fmt::format("{:%d %b %Y}", fmt::localtime(std::time(nullptr)))};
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

Json ChatFormat::to_json() const {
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

bool ChatFormat::uses_date() const { return system_preamble.find(kDate) != std::string::npos; }

Document ChatFormat::render(std::span<const Message> messages) const {
  const bool own_system = !messages.empty() && messages[0].role == Role::system;
  const std::optional<std::string> opening = own_system ? messages[0].content : default_system;
  const std::span<const Message> turns = messages.subspan(own_system ? 1 : 0);
  require_expressible(*this, turns, opening.has_value());
  // The templates that such a format matches disagree on this.
  WG_REQUIRE(!system_in_user_turn || opening != "",
             "has an empty system message, which the chat format {} cannot express", excerpt(name));
  const auto inside = [](const Turn& turn, std::string_view content) {
    return turn.trim ? trimmed(content) : content;
  };

  Document document = {.text = start};
  std::string& text = document.text;
  std::string system_text;
  if (opening && system) {
    system_text = fmt::format("{}{}{}{}", system->before, replaced(system_preamble, kDate, date),
                              inside(*system, *opening), system->after);
  }
  if (!system_in_user_turn) text += std::exchange(system_text, {});
  for (const Message& message : turns) {
    const Turn& turn = message.role == Role::assistant ? assistant
                       : message.role == Role::user    ? user
                                                       : system.value();
    text += turn.before + std::exchange(system_text, {});
    if (message.role == Role::assistant) {
      const size_t begin = text.size();
      text += answer_start;
      text += inside(turn, thinking ? with_reasoning(message, &message == &turns.back()) : message.content);
      text += end_of_turn;
      if (message.scored) document.answers.push_back({begin, text.size()});
    } else {
      text += inside(turn, message.content);
    }
    text += turn.after;
  }
  if (document.answers.empty()) document.answers.push_back({0, 0});
  return document;
}

std::string ChatFormat::prompt(std::span<const Message> messages) const {
  return render(messages).text + assistant.before;
}

}  // namespace wg::data
