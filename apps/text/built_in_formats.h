// The built-in chat formats, and the way between a TurnFormat and transformers' Jinja templates. A template
// is known to match one by its checksum, or because Widegrad wrote it. Internal.
#pragma once

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/text/turn_format.h>

namespace wg::data {

std::vector<std::string> chat_format_names();
/// For TurnFormat::from_json(). None if no built-in format has that name.
std::optional<Json> built_in_chat_format(std::string_view name);

/// `format` with the texts that the tokenizer's template would get as bos_token and eos_token.
TurnFormat turn_format_for(const Tokenizer& tokenizer, const Json& format);
/// The format that is known to give the same text as the tokenizer's template.
std::optional<TurnFormat> matching_format(const Tokenizer& tokenizer);
/// False if its template is only what chat_template_of() makes of a format.
bool has_models_template(const Tokenizer& tokenizer);

/// A template that gives the text of `format`. It hands what that cannot express, such as tools, to the
/// `earlier` template if that has a place for it.
std::string chat_template_of(const TurnFormat& format, std::string_view earlier = "");

}  // namespace wg::data
