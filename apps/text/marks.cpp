#include <algorithm>

#include <widegrad/apps/text/marks.h>
#include <widegrad/apps/text/turn_format.h>
#include <widegrad/core/text.h>

namespace wg::data {

Marks::Marks(const Tokenizer& tokenizer, std::string_view frame) {
  for (const auto& [id, special] : tokenizer.added_tokens()) {
    const std::string text = tokenizer.spelling(id);
    std::string lower = text;
    std::ranges::transform(text, lower.begin(), [](uint8_t c) { return std::tolower(c); });
    const auto has = [&](const char* word) { return lower.find(word) != lower.npos; };
    const bool frames = frame.find(text) != frame.npos && !trimmed(tokenizer.token_bytes(id)).empty();
    if ((!special && !frames) || has("think") || has("thought")) continue;
    marks_.add({text, id});
    if (has("tool_call")) around_calls_.insert(id);
  }
}

std::string Marks::guarded(std::string_view text, bool in_answer) const {
  std::string result;
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    std::string_view rest = text.substr(at);
    const AddedToken* const mark = marks_.longest_prefix(rest);
    const bool is_mark = mark != nullptr && !(in_answer && around_calls_.contains(mark->id));
    if (!is_mark && !rest.starts_with(kTextGuard)) continue;
    take_character(rest);
    const size_t after = text.size() - rest.size();
    if (is_mark && after - at == mark->content.size()) continue;  // one character has no inside
    result.append(text, done, after - done).append(kTextGuard);
    done = after;
  }
  return result.append(text, done);
}

std::optional<Json> Marks::guarded(const Json& value) const {
  if (value.is_string()) {
    const auto text = value.as<std::string>();
    const std::string changed = guarded(text, false);
    return changed == text ? std::nullopt : std::optional<Json>(changed);
  }
  bool changed = false;
  const auto guard_part = [&](Json& part) {
    const std::optional<Json> other = guarded(part);
    changed = changed || other;
    if (other) part = *other;
  };
  if (value.is_array()) {
    std::vector<Json> elements = value.elements();
    std::ranges::for_each(elements, guard_part);
    if (changed) return Json::array(elements);
  } else if (value.is_object()) {
    Json::Members members = value.members();
    for (auto& [key, member] : members) {
      const size_t size = key.size();
      key = guarded(key, false);
      changed = changed || key.size() != size;
      guard_part(member);
    }
    if (changed) return Json::object(members);
  }
  return std::nullopt;
}

void Marks::guard(Json::Members& members) const {
  for (auto& member : members) {
    if (const std::optional<Json> other = guarded(member.second)) member.second = *other;
  }
}

Conversation Marks::guarded(Conversation conversation) const {
  for (Message& message : conversation.messages) {
    message.content = guarded(message.content, message.role == Role::assistant);
    if (message.reasoning) message.reasoning = guarded(*message.reasoning, true);
    guard(message.more);
  }
  guard(conversation.variables);
  return conversation;
}

}  // namespace wg::data
