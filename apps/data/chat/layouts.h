// The layouts in which a record holds a conversation or a preference: OpenAI's, TRL's, ShareGPT's and
// Alpaca's. A refusal reads on from the record's place. Internal.
#pragma once

#include <variant>

#include <widegrad/apps/data/readers/records.h>

namespace wg::data {

/// What a record holds, before any chat format is applied.
using Content = std::variant<Document, Conversation>;

/// Whether a conversation may be made of this key's value, or be refused for it.
bool is_chat_key(std::string_view key, const ReadOptions& options);
/// Whether these keys are those of a conversation or of a preference, whatever their values.
bool names_a_conversation(const std::vector<Field>& fields, const ReadOptions& options);
bool names_a_preference(const std::vector<Field>& fields, const ReadOptions& options);

/// Whether the value is a list, or a table's cell that spells a list of messages.
bool holds_messages(const Field& field);
/// Refuses a record of unpaired preferences whose answer is marked as bad.
void refuse_bad_answer(const std::vector<Field>& fields);

/// None if the record has no conversation. Refuses one that is malformed, or has a key that would change its
/// text and cannot be honoured.
std::optional<Conversation> read_conversation(const std::vector<Field>& fields, const ReadOptions& options);

/// Whether it has a chosen or a rejected answer that is not blank.
bool holds_preference(const std::vector<Field>& fields, const ReadOptions& options);
/// Its chosen and its rejected side, of which only what differs is scored.
std::array<Content, 2> read_preference(const std::vector<Field>& fields, const ReadOptions& options);

}  // namespace wg::data
