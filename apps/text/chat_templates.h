// The built-in chat formats, and the way between formats and transformers' Jinja templates. No template is
// interpreted: one is known by its checksum, or because Widegrad wrote it.
#pragma once

#include <widegrad/apps/text/chat_format.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::data {

std::vector<std::string> chat_format_names();
/// Says that a model has no known format, and how to give one.
std::string no_chat_format();
/// For ChatFormat::from_json(). None if no built-in format has that name.
std::optional<Json> built_in_chat_format(std::string_view name);

/// The format that is known to give the same text as this template, for ChatFormat::from_json().
std::optional<Json> chat_format_of(std::string_view jinja);
/// `format` with the texts that the tokenizer's template would get as bos_token and eos_token.
std::shared_ptr<const ChatFormat> chat_format_for(const Tokenizer& tokenizer, const Json& format);
/// The format that the tokenizer's template is known to match. Null if there is none, or if the tokenizer has
/// no token for its end of turn.
std::shared_ptr<const ChatFormat> own_chat_format(const Tokenizer& tokenizer);
/// A template that gives the text of `format`.
std::string chat_template_of(const ChatFormat& format);

}  // namespace wg::data
