// Finding a record's fields, and which of them are used. Internal.
#pragma once

#include <widegrad/apps/data/readers/records.h>

namespace wg::data {

/// Whether `key` is `name` in any case, or with spaces around it.
bool same_key(std::string_view key, std::string_view name);
/// The fields called `name`: exactly that if there are any, or else in another case.
std::vector<const Field*> fields_called(const std::vector<Field>& fields, std::string_view name);

// The refusals of these four read on from a record's place.
/// Null if the key is missing or its value is null. Refuses a key that is there twice.
const Field* find_field(const std::vector<Field>& fields, std::string_view name);
void require_unicode(std::string_view key, std::string_view text);
const std::string& require_text(const Field& field);
/// The same, and a blank cell is no answer.
const std::string& require_answer(const Field& field);

/// The keys of a text, and of a prompt with its completion. The flags of one form turn the others off, which
/// leaves their keys empty.
struct WantedKeys {
  std::string_view text, prompt, completion;
  explicit WantedKeys(const ReadOptions& options);
};

bool has_field_flags(const ReadOptions& options);
bool is_named_by_flag(std::string_view key, const ReadOptions& options);
/// Whether a reader has to fill in this key's text. Keys match in any case, and with spaces around them.
bool is_wanted(std::string_view key, const ReadOptions& options);
/// Whether these keys are enough for a document, whatever their values.
bool names_a_document(const std::vector<Field>& fields, const ReadOptions& options);
/// For fields that are not: "needs ..., but has ...", and the flags that would use them.
std::string explain_missing(const std::vector<Field>& fields, const ReadOptions& options);
/// As a shell takes it, or empty.
std::string likely_prompt_key(const std::vector<Field>& fields);
/// The flags that would use such fields.
std::string suggest_flags(const std::vector<Field>& fields, const ReadOptions& options);
/// A key as a shell takes it.
std::string as_argument(std::string_view key);

}  // namespace wg::data
