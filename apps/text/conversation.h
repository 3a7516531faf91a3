// A conversation, before a chat format makes text of it.
#pragma once

#include <optional>

#include <widegrad/core/json.h>

namespace wg::data {

enum class Role { system, user, assistant, tool };

struct Message {
  Role role;
  std::string content;
  bool scored = true;  ///< For an assistant's turn.
  std::optional<std::string> reasoning = {};
  /// Its other keys, as a template gets them: "tool_calls", "name" and so on.
  Json::Members more = {};
  bool has_content = true;  ///< False if "content" was left out beside a call, or is null among `more`.
};

struct Conversation {
  std::vector<Message> messages;
  /// What a template gets beside the messages: "tools", "documents", "enable_thinking" and so on.
  Json::Members variables = {};
};

/// Of all the texts that one conversation gives.
inline constexpr size_t kMaxChatText = 16'000'000;

/// Keys of a message that only a template can honour. It has to name the key, or the message is refused.
inline constexpr std::string_view kTemplateMessageKeys[] = {
    "tool_calls", "reasoning", "thinking",    "tools",        "functions",    "documents",
    "context",    "system",    "instruction", "instructions", "system_prompt"};

}  // namespace wg::data
