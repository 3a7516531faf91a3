#include <algorithm>

#include <widegrad/apps/data/chat/keys.h>
#include <widegrad/apps/data/chat/messages.h>
#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

/// They are refused unless they are empty.
constexpr std::string_view kUnsupportedMessageKeys[] = {"refusal", "audio", "images"};
/// ShareGPT's role for a message whose text is a call.
constexpr std::string_view kCallRole = "function_call";

Role role_of(const Json& name) {
  using enum Role;
  static const std::pair<std::string_view, Role> kRoles[] = {{"system", system},
                                                             {"developer", system},
                                                             {"user", user},
                                                             {"human", user},
                                                             {"assistant", assistant},
                                                             {"gpt", assistant},
                                                             {"model", assistant},
                                                             {kCallRole, assistant},
                                                             {"tool", tool},
                                                             {"function", tool},
                                                             {"observation", tool},
                                                             {"ipython", tool},
                                                             {"function_response", tool}};
  const auto text = name.as<std::string>();
  for (const auto& [spelling, role] : kRoles)
    if (same_key(text, spelling)) return role;
  name.reject(fmt::format(R"(is "{}", but only system, user, assistant and tool turns are supported)",
                          excerpt(text)));
}

/// OpenAI and ShareGPT keep JSON inside a string.
Json unquoted(const Json& value) {
  if (!value.is_string()) return value;
  try {
    return Json::parse(value.as<std::string>(), "its text", Json::Keys::as_written);
  } catch (const InputError& error) {
    value.reject(fmt::format("must hold JSON, but {}", error.what()));
  }
}

Json with_member(const Json& object, const std::string& key, const Json& value) {
  Json::Members members = object.members();
  const auto old = std::ranges::find(members, key, &Json::Members::value_type::first);
  (old != members.end() ? *old : members.emplace_back(key, value)).second = value;
  return Json::object(members);
}

Json as_function(const Json& function) {
  return Json::object({{"type", "function"}, {"function", function}});
}

/// {"type": "function", "function": {"name": ..., "arguments": {...}}}, with any other keys.
Json call_of(const Json& call) {
  const Json function = call.has("function") ? call["function"] : call;
  function.get<std::string>("name");
  const bool bare = !function.has("arguments") || function["arguments"].dump() == R"("")";
  WG_REQUIRE(!bare || !function.has("parameters"), R"({} has "parameters", where a call has "arguments")",
             function.where());
  const Json arguments = bare ? Json::object({}) : unquoted(function["arguments"]);
  if (!arguments.is_object()) function["arguments"].reject("must be an object, or a string that holds one");
  const Json parsed = with_member(function, "arguments", arguments);
  if (call.has("function")) return with_member(call, "function", parsed);
  return call.has("id") ? with_member(as_function(parsed), "id", call["id"]) : as_function(parsed);
}

Json calls_of(const Json& given) {
  const Json value = unquoted(given);
  std::vector<Json> calls = value.is_array() ? value.elements() : std::vector{value};
  for (Json& call : calls) call = call_of(unquoted(call));
  return calls;
}

bool holds_parts(const Json& content) {
  return content.is_array() && std::ranges::all_of(content.elements(), [](const Json& part) {
           return part.is_object() && part.has("type") && (part.has("text") || part.has("value"));
         });
}

/// A message is learned whole or not at all, so its parts have to agree with it.
void read_content(const Json& content, const ReadOptions& options, Message& message,
                  std::optional<bool>& learned) {
  if (message.role == Role::tool && !content.is_string() && !holds_parts(content)) {
    message.content = content.line();
    return;
  }
  if (!content.is_array()) {
    message.content = content.as<std::string>();
    return;
  }
  const std::optional<bool> of_message = learned;
  std::optional<bool> so_far;
  for (const Json& part : content.elements()) {
    const auto type = part.get<std::string>("type");
    if (type != "text")
      part.reject(fmt::format(R"(is of type "{}", but only text is supported)", excerpt(type)));
    message.content += part.get<std::string>(part.has("value") ? "value" : "text");
    const std::optional<bool> said = is_learned(part.members(), options);
    const bool own = said.value_or(of_message.value_or(true));
    if (so_far.value_or(of_message.value_or(own)) != own)
      part.reject("is to be learned otherwise than the rest of its message, which is not supported");
    so_far = own;
    if (said) learned = said;
  }
}

}  // namespace

Message message_of(const Json& entry, const ReadOptions& options) {
  const char* const role_key = entry.has("from") && !entry.has("role") ? "from" : "role";
  const char* const content_key = entry.has("value") && !entry.has("content") ? "value" : "content";
  Message message = {role_of(entry[role_key])};
  Json::Members members = entry.members();
  // On a record these name a class or an answer. On a message, a truth under one says whether to learn it.
  for (auto& [key, value] : members) {
    const bool is_verdict = key == "label" || key == "target" || key == "is_target";
    if (is_verdict && !is_ignored(key, options) && (value.dump() == "true" || value.dump() == "false"))
      key = "learn";
  }
  std::optional<bool> learned = is_learned(members, options);
  std::optional<Json> calls;
  for (const auto& [key, value] : members) {
    if (key == role_key || key == content_key || is_loss_key(key) || is_ignored(key, options) ||
        holds_nothing(value))
      continue;
    const bool for_template = std::ranges::count(kTemplateMessageKeys, key) > 0;
    if (std::ranges::count(kUnsupportedMessageKeys, key) > 0 || (is_prompt_key(key) && !for_template))
      value.reject("is not supported, and the chat would differ without it" + advise_ignoring(key));
    if (key == "reasoning_content") {
      message.reasoning = value.as<std::string>();
    } else if (key == "tool_calls" || key == kCallRole) {
      if (calls || message.role != Role::assistant)
        value.reject("must be the only calls of an assistant's message");
      calls = calls_of(value);
    } else {
      message.more.emplace_back(key, value);
    }
  }
  if (same_key(entry.get<std::string>(role_key), kCallRole)) {
    calls = calls_of(entry[content_key]);
  } else if (calls && !entry.has(content_key)) {
    message.has_content = false;
    if (std::ranges::count(members, "content", &Json::Members::value_type::first) > 0)
      message.more.emplace_back("content", nullptr);
  } else {
    read_content(entry[content_key], options, message, learned);
  }
  if (calls) message.more.emplace_back("tool_calls", *calls);
  if (message.role != Role::assistant && learned == true)
    entry.reject("asks to be trained on, but only an assistant's turns can be");
  message.scored = learned.value_or(true);
  return message;
}

Json tools_of(const Json& list, bool wraps) {
  std::vector<Json> tools = list.elements();
  for (Json& tool : tools) {
    tool = unquoted(tool);
    if (!tool.has("function") && wraps) tool = as_function(tool);
  }
  return tools;
}

}  // namespace wg::data
