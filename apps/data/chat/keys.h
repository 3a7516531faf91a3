// Keys that say whether to learn a text, or that would add to a prompt. Passing over one in silence would
// train on something else than was meant, so each is honoured or refused. Internal.
#pragma once

#include <widegrad/apps/data/readers/records.h>

namespace wg::data {

/// Such as "weight", "loss_mask" or "trainOnThis".
bool is_loss_key(std::string_view key);
/// Such as "context" or "system_prompt".
bool is_prompt_key(std::string_view key);
bool is_ignored(std::string_view key, const ReadOptions& options);

/// Tables fill what a record lacks with nulls, also inside objects.
bool holds_nothing(const Json& value);

/// What the loss keys among these members say, if any does. Refuses one that it cannot honour.
std::optional<bool> is_learned(const Json::Members& members, const ReadOptions& options);
/// The same for a record. One that is a plain text has no turns to choose among, and is often described by
/// many other keys. So only what clearly speaks of it counts there.
bool is_learned(const std::vector<Field>& fields, const ReadOptions& options, bool is_plain_text);

/// Such as `; --ignore-keys NAME leaves it out`.
std::string advise_ignoring(std::string_view key);

}  // namespace wg::data
