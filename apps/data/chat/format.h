// The formats in which a record holds a conversation: `messages`, ShareGPT and Alpaca. A ChatFormat turns
// that conversation into text.
#pragma once

#include <widegrad/apps/data/readers/records.h>
#include <widegrad/apps/text/chat_format.h>

namespace wg::data {

/// Whether a conversation may be made of this key's value, or be refused for it.
bool is_chat_key(std::string_view key, const ReadOptions& options);
/// Whether these keys are those of a conversation, whatever their values.
bool names_a_conversation(const std::vector<Field>& fields, const ReadOptions& options);

/// Whether the value is a list, or a table's cell that spells a list of messages.
bool holds_messages(const Field& field);
/// Refuses a record of unpaired preferences whose answer is marked as bad.
void refuse_bad_answer(const std::vector<Field>& fields);

/// None if the record has no conversation. Refuses one that is malformed, or has a key that would change its
/// text and cannot be honoured. The message reads on from the record's place.
std::optional<std::vector<Message>> read_conversation(const std::vector<Field>& fields,
                                                      const ReadOptions& options);

}  // namespace wg::data
