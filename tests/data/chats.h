// A tokenizer for chats, and a way to see what is scored of them.
#pragma once

#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/core/json.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {

inline constexpr int32_t kTextEnd = 256, kTurnStart = 258, kTurnEnd = 259, kThink = 260,
                         kChatVocabulary = 262;

/// ChatML with tools, calls and a setting. No built-in format is known to match it.
inline constexpr const char* kToolTemplate = R"({% if tools %}
<|im_start|>tools {{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
  {% if m.role == 'assistant' and enable_thinking is false %}!{% endif %}
<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}{{ '!' if enable_thinking is false }}<|im_start|>assistant
{% endif %}
)";

/// Bytes, with ChatML's tokens and those for reasoning, as the files of `folder`.
inline void write_chat_tokenizer(const ScratchDir& dir, const std::string& folder,
                                 const std::string& chat_template) {
  dir.write(folder + "/tokenizer.json", tokenizer_json());
  const std::vector<std::string> added = {"<|im_start|>", "<|im_end|>", "<think>", "</think>"};
  dir.write(folder + "/tokenizer_config.json",
            Json::object({{"eos_token", "<|endoftext|>"}, {"additional_special_tokens", added}}).dump());
  if (!chat_template.empty()) dir.write(folder + "/chat_template.jinja", chat_template);
}

/// The file's texts, with what is scored between « and », and with added tokens in brackets. A record's texts
/// have | between them.
inline std::string shown_records(const std::filesystem::path& file, const data::Tokenizer& tokenizer,
                                 const data::ReadOptions& options) {
  std::string text;
  const auto show = [&](const data::DataFile& /*file*/, const data::TextChunk& chunk) {
    std::vector<bool> scored(chunk.ids.size() + 1, true);
    scored.back() = false;
    for (const data::TokenRange prompt : chunk.prompts)
      std::fill_n(scored.begin() + prompt.begin, prompt.size(), false);
    for (int64_t i = 0; i < std::ssize(chunk.ids); ++i) {
      if (std::ranges::count(chunk.sequels, i, &data::TokenRange::begin) > 0) text += "|";
      if (scored[i] && (i == 0 || !scored[i - 1])) text += "«";
      const std::string_view token = tokenizer.token_bytes(chunk.ids[i]);
      text +=
          chunk.ids[i] < 256 ? std::string(token) : fmt::format("[{}]", token.substr(1, token.size() - 2));
      if (scored[i] && !scored[i + 1]) text += "»";
    }
  };
  data::TextEncoder(tokenizer, options).encode(data::find_data_files({file}, {}, options), show);
  return text;
}

/// Reads records with that tokenizer, under a template or a --chat-format.
class ChatReader {
 public:
  explicit ChatReader(const std::string& chat_template, const std::string& choice = "") {
    write_chat_tokenizer(dir_, "model", chat_template);
    source = train::TokenizerSource::open(dir_ / "model");
    format = train::set_up_chat(source, choice);
  }

  std::string operator()(std::string_view records, data::ReadOptions options = {}) const {
    options.chat = format;
    return shown_records(dir_.write("a.jsonl", records), source.tokenizer, options);
  }

  train::TokenizerSource source;
  std::shared_ptr<const data::ChatFormat> format;

 private:
  ScratchDir dir_;
};

/// A record whose turns are the user's and the assistant's by turns.
inline std::string chat_line(const std::vector<std::string>& contents) {
  std::vector<Json> messages;
  messages.reserve(contents.size());
  for (const std::string& content : contents)
    messages.push_back(
        Json::object({{"role", messages.size() % 2 == 0 ? "user" : "assistant"}, {"content", content}}));
  return Json::object({{"messages", messages}}).dump() + "\n";
}

}  // namespace wg::testing
