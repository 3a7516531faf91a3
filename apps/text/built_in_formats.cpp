#include <fmt/ranges.h>

#include <widegrad/apps/text/built_in_formats.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/core/file.h>

namespace wg::data {
namespace {

/// Each format has the keys of the one it is "like", where it has none of its own. "templates" has the
/// checksums of the published templates that it matches.
constexpr std::string_view kBuiltInFormats = R"json({
  "chatml": {
    "system": {"before": "<|im_start|>system\n", "after": "<|im_end|>\n"},
    "user": {"before": "<|im_start|>user\n", "after": "<|im_end|>\n"},
    "assistant": {"before": "<|im_start|>assistant\n", "after": "\n"},
    "end_of_turn": "<|im_end|>", "special_tokens": ["<|im_start|>"],
    "templates": ["8fb5d937b1e8f5d0"]},
  "smollm2": {
    "like": "chatml", "default_system": "You are a helpful AI assistant named SmolLM, trained by Hugging Face",
    "templates": ["99ab995e9629dacd"]},
  "qwen2": {
    "like": "chatml", "default_system": "You are a helpful assistant.",
    "templates": ["d5d943bd0bd9082f", "c31e98db8c19d1d3"]},
  "qwen2.5": {
    "like": "chatml", "default_system": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    "templates": ["2469c9508f79506e", "ef2b96adf9b87224"]},
  "qwen3": {
    "like": "chatml", "thinking": true,
    "templates": ["c9e0155c80737cf2", "0283f874ff58d644", "0851ab9cd45ab48a"]},
  "llama3": {
    "start": "{bos}",
    "system": {"before": "<|start_header_id|>system<|end_header_id|>\n\n", "after": "<|eot_id|>", "trim": true},
    "user": {"before": "<|start_header_id|>user<|end_header_id|>\n\n", "after": "<|eot_id|>", "trim": true},
    "assistant": {"before": "<|start_header_id|>assistant<|end_header_id|>\n\n", "trim": true},
    "end_of_turn": "<|eot_id|>", "special_tokens": ["<|start_header_id|>", "<|end_header_id|>"],
    "templates": ["9799ad6e2dea0594"]},
  "llama3.1": {
    "like": "llama3", "default_system": "",
    "system_preamble": "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n",
    "templates": ["6ca7779b7730196a"]},
  "llama3.2": {
    "like": "llama3", "default_system": "",
    "system_preamble": "Cutting Knowledge Date: December 2023\nToday Date: {date}\n\n",
    "templates": ["c3d57e38f5ff0756"]},
  "tinyllama": {
    "system": {"before": "<|system|>\n", "after": "{eos}\n"},
    "user": {"before": "<|user|>\n", "after": "{eos}\n"},
    "assistant": {"before": "<|assistant|>\n", "after": "\n"},
    "end_of_turn": "{eos}",
    "templates": ["1db34e9fc60441d8"]},
  "mistral": {
    "start": "{bos}", "system": {"after": "\n\n"}, "system_in_user_turn": true, "alternating": true,
    "user": {"before": " [INST] ", "after": " [/INST]"},
    "assistant": {}, "answer_start": " ", "end_of_turn": "{eos}",
    "templates": ["f89cfc57f651ff3d", "554f5a0cf8416be9"]},
  "mistral-v0.3": {
    "start": "{bos}", "alternating": true,
    "user": {"before": "[INST] ", "after": "[/INST]"},
    "assistant": {"trim": true}, "answer_start": " ", "end_of_turn": "{eos}",
    "special_tokens": ["[INST]", "[/INST]"],
    "templates": ["c6614466504d495b"]}
})json";

// A template of ours is a line that holds the format, and then this body. Exports are recognised by the
// body's text, so an edit has to keep the earlier text known.
constexpr std::string_view kTemplateOpening = "{%- set chat = ", kTemplateBody = R"jinja( -%}
{{- chat.start -}}
{%- set own_system = messages[0].role == 'system' -%}
{%- set state = namespace(system='') -%}
{%- if own_system and chat.system is not defined -%}
  {{- raise_exception('This chat format has no system message.') -}}
{%- endif -%}
{%- if own_system or chat.default_system is defined -%}
  {%- set content = messages[0].content if own_system else chat.default_system -%}
  {%- set preamble = chat.system_preamble -%}
  {%- if '{date}' in preamble -%}
    {%- set preamble = preamble.replace('{date}', strftime_now('%d %b %Y')) -%}
  {%- endif -%}
  {%- set content = content | trim if chat.system.trim else content -%}
  {%- set state.system = chat.system.before + preamble + content + chat.system.after -%}
{%- endif -%}
{%- if not chat.system_in_user_turn -%}
  {{- state.system -}}
  {%- set state.system = '' -%}
{%- endif -%}
{%- for message in (messages[1:] if own_system else messages) -%}
  {%- if message.role not in ['system', 'user', 'assistant'] or chat[message.role] is not defined -%}
    {{- raise_exception('This chat format has no role ' + message.role + '.') -}}
  {%- endif -%}
  {%- if chat.alternating and message.role != ['user', 'assistant'][loop.index0 % 2] -%}
    {{- raise_exception('User and assistant have to take turns.') -}}
  {%- endif -%}
  {%- set turn = chat[message.role] -%}
  {%- set content = message.content -%}
  {%- if chat.thinking and message.role == 'assistant' -%}
    {%- set reasoning = '' -%}
    {%- if message.reasoning_content is string -%}
      {%- set reasoning = message.reasoning_content -%}
    {%- elif '</think>' in content -%}
      {%- set parts = content.split('</think>') -%}
      {%- set reasoning = parts[0].split('<think>')[-1] -%}
      {%- set content = parts[-1].lstrip('\n') -%}
    {%- endif -%}
    {%- if loop.last -%}
      {%- set content = '<think>\n' + reasoning.strip('\n') + '\n</think>\n\n' + content.lstrip('\n') -%}
    {%- endif -%}
  {%- endif -%}
  {%- set content = content | trim if turn.trim else content -%}
  {%- if message.role == 'assistant' -%}
    {%- set content = chat.answer_start + content + chat.end_of_turn -%}
  {%- endif -%}
  {{- turn.before + state.system + content + turn.after -}}
  {%- set state.system = '' -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- chat.assistant.before -}}
{%- endif -%})jinja";

// Around a model's own template and one of ours.
constexpr std::string_view kChoiceOpening = "{%- if ",
                           kChoiceMiddle = "{% else %}\n{#- The format that it was tuned in. -#}\n",
                           kChoiceEnd = "\n{%- endif -%}";

/// Either may be empty.
struct TemplateParts {
  std::string ours;  ///< The format's JSON.
  std::string models;
};

TemplateParts take_apart(std::string_view jinja) {
  // Jinja reads CRLF as LF, and drops the last line end.
  std::string text = replaced(jinja, "\r\n", "\n");
  if (text.ends_with('\n')) text.pop_back();
  std::string_view ours = text, models;
  const size_t middle = text.rfind(kChoiceMiddle);
  if (text.starts_with(kChoiceOpening) && text.ends_with(kChoiceEnd) && middle != text.npos) {
    models = ours.substr(0, middle).substr(std::min(text.find('\n') + 1, middle));
    ours.remove_prefix(middle + kChoiceMiddle.size());
    ours.remove_suffix(std::min(kChoiceEnd.size(), ours.size()));
  }
  if (!ours.starts_with(kTemplateOpening) || !ours.ends_with(kTemplateBody)) return {"", text};
  ours.remove_suffix(kTemplateBody.size());
  return {std::string(ours.substr(kTemplateOpening.size())), std::string(models)};
}

const Json& built_in_formats() {
  static const Json kFormats = Json::parse(kBuiltInFormats, "the built-in chat formats");
  return kFormats;
}

}  // namespace

std::vector<std::string> chat_format_names() {
  std::vector<std::string> names;
  for (const auto& [name, format] : built_in_formats().members()) names.push_back(name);
  return names;
}

std::optional<Json> built_in_chat_format(std::string_view name) {
  if (!built_in_formats().has(name)) return std::nullopt;
  const Json own = built_in_formats()[name];
  std::map<std::string, Json> keys = {{"name", name}};
  for (const Json& layer : {own, own.has("like") ? built_in_formats()[own.get<std::string>("like")] : own}) {
    for (const auto& [key, value] : layer.members())
      if (key != "like" && key != "templates") keys.emplace(key, value);
  }
  return Json(keys);
}

TurnFormat turn_format_for(const Tokenizer& tokenizer, const Json& format) {
  const Json config = parse_file(tokenizer.files(), kTokenizerConfig, "");
  const auto token = [&](const char* key, std::optional<int32_t> id, const char* otherwise) -> std::string {
    if (config.has(key))
      return config[key].is_object() ? config[key].get<std::string>("content") : config.get<std::string>(key);
    return id ? tokenizer.spelling(*id) : otherwise;
  };
  return TurnFormat::from_json(format, token("bos_token", tokenizer.begin_of_text(), ""),
                               token("eos_token", tokenizer.end_of_text(), "</s>"));
}

std::optional<TurnFormat> matching_format(const Tokenizer& tokenizer) {
  const auto [ours, models] = take_apart(tokenizer.chat_template().value_or(""));
  if (!ours.empty()) return turn_format_for(tokenizer, Json::parse(ours, "the chat template's format"));
  const std::string sum = checksum(as_bytes(models));
  for (const auto& [name, format] : built_in_formats().members()) {
    for (const Json& known : format["templates"].elements())
      if (known.as<std::string>() == sum)
        return turn_format_for(tokenizer, built_in_chat_format(name).value());
  }
  return std::nullopt;
}

bool has_models_template(const Tokenizer& tokenizer) {
  return !take_apart(tokenizer.chat_template().value_or("")).models.empty() ||
         tokenizer.chat_templates().size() > 1;
}

std::string chat_template_of(const TurnFormat& format, std::string_view earlier) {
  // Servers set enable_thinking unasked, so only turning it off counts.
  constexpr std::pair<const char*, const char*> kConditions[] = {
      {"tools", "tools"},
      {"tool_calls", "messages | selectattr('tool_calls', 'defined') | selectattr('tool_calls') | list"},
      {"documents", "documents"},
      {"enable_thinking", "enable_thinking is false"},
      {"reasoning_effort", "reasoning_effort is defined"}};
  const std::string models = take_apart(earlier).models,
                    ours = fmt::format("{}{}{}", kTemplateOpening, format.to_json().line(), kTemplateBody);
  std::vector<std::string_view> conditions;
  for (const auto& [word, condition] : kConditions)
    if (models.find(word) != models.npos) conditions.emplace_back(condition);
  if (conditions.empty()) return ours + "\n";
  return fmt::format("{}{} %}}\n{}{}{}{}\n", kChoiceOpening, fmt::join(conditions, " or "), models,
                     kChoiceMiddle, ours, kChoiceEnd);
}

}  // namespace wg::data
