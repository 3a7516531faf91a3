#include <utility>

#include <widegrad/apps/data/prompts.h>
#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

/// What the last answer adds to `prompt`, without the token that ends it.
std::string written_answer(const Conversation& chat, const ChatFormat& format, const Tokenizer& tokenizer,
                           std::span<const int32_t> prompt) {
  const Document whole = format.render(chat).back();
  const std::string_view text = std::string_view(whole.text).substr(0, whole.answers.back().end);
  const std::string all = tokenizer.decode(tokenizer.encode_guarded(text)), start = tokenizer.decode(prompt);
  const std::string answer(std::ranges::mismatch(all, start).in1, all.end());
  return format.end_of_turn().empty() ? answer : answer.substr(0, answer.rfind(format.end_of_turn()));
}

Prompt prompt_of(Conversation chat, const ChatFormat& format, const Tokenizer& tokenizer) {
  Conversation asked = chat;
  const bool answered = !chat.messages.empty() && chat.messages.back().role == Role::assistant;
  if (answered) asked.messages.pop_back();
  WG_REQUIRE(!asked.messages.empty(), "has no message to answer");
  Prompt prompt = {format.prompt_ids(asked), /*is_chat=*/true};
  for (Message& message : chat.messages) message.scored = &message == &chat.messages.back();
  if (answered) prompt.expected = written_answer(chat, format, tokenizer, prompt.ids);
  return prompt;
}

Prompt prompt_of(const Document& record, const Tokenizer& tokenizer) {
  if (record.prompt.empty()) return {encode_prompt(tokenizer, record.text)};
  return {encode_prompt(tokenizer, record.prompt), false,
          record.text.empty() ? std::nullopt : std::optional(record.text)};
}

void read_prompt_lines(ByteStream& stream, const Tokenizer& tokenizer, const ReadOptions& options,
                       const std::function<void(Prompt)>& take) {
  WG_REQUIRE(!options.needs_answers, "{}: is plain text, which has no answers to compare with",
             stream.name());
  RecordText text(stream);
  while (const size_t size = text.end_of_line()) {
    std::string line(text.rest().substr(0, size));
    line.erase(line.find_last_not_of(" \t\r\n") + 1);
    require_utf8(line, stream.name(), text.line());
    text.skip(size);
    if (trimmed(line).empty()) continue;
    take(options.prefers_chats ? prompt_of({{{Role::user, line}}}, *options.chat, tokenizer)
                               : Prompt{encode_prompt(tokenizer, line)});
  }
}

}  // namespace

std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> ids = tokenizer.encode(text);
  const std::optional<int32_t> begin = tokenizer.begin_of_text();
  if (begin && (ids.empty() || ids[0] != *begin)) ids.insert(ids.begin(), *begin);
  if (!ids.empty()) return ids;
  return tokenizer.end_of_text() ? std::vector{*tokenizer.end_of_text()} : tokenizer.encode("\n");
}

void read_prompts(const DataFile& file, const Tokenizer& tokenizer, const ReadOptions& options,
                  const std::function<void(Prompt)>& take) {
  WG_REQUIRE(!file.holds_tokens(), "{}: holds tokens, and not prompts", file.path.string());
  ByteStream stream(file);
  if (file.format == FileFormat::text) return read_prompt_lines(stream, tokenizer, options, take);
  DocumentReader reader = read_documents(file, stream, options);
  Prompt prompt;
  const auto use = [&](std::span<Content> contents) {
    auto* const chat = std::get_if<Conversation>(contents.data());
    prompt = chat != nullptr ? prompt_of(std::move(*chat), *options.chat, tokenizer)
                             : prompt_of(std::get<Document>(contents[0]), tokenizer);
    WG_REQUIRE(prompt.expected || !options.needs_answers, "does not end in an answer to compare with");
  };
  while (reader.next(use)) take(std::exchange(prompt, {}));
}

}  // namespace wg::data
