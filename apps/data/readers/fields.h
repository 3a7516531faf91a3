// Which fields of a record make its document, and what becomes of a record that has none. Internal.
#pragma once

#include <set>

#include <widegrad/apps/data/readers/records.h>
#include <widegrad/apps/text/document.h>

namespace wg::data {

/// Whether `key` is `name` in any case, or with spaces around it.
bool same_key(std::string_view key, std::string_view name);
/// The fields called `name`: exactly that if there are any, or else in another case.
std::vector<const Field*> fields_called(const std::vector<Field>& fields, std::string_view name);

// The refusals of these three read on from a record's place.
/// Null if the key is missing or its value is null. Refuses a key that is there twice.
const Field* find_field(const std::vector<Field>& fields, std::string_view name);
void require_unicode(std::string_view key, std::string_view text);
const std::string& require_text(const Field& field);

/// The keys of a text, and of a prompt with its completion. The flags of one form turn the others off, which
/// leaves their keys empty.
struct WantedKeys {
  std::string_view text, prompt, completion;
  explicit WantedKeys(const ReadOptions& options);
};

bool has_field_flags(const ReadOptions& options);
/// Whether a reader has to fill in this key's text. Keys match in any case, and with spaces around them.
bool is_wanted(std::string_view key, const ReadOptions& options);
/// Whether these keys are enough for a document, whatever their values.
bool names_a_document(const std::vector<Field>& fields, const ReadOptions& options);
/// For fields that are not: "needs ..., but has ...", and the flags that would use them.
std::string explain_missing(const std::vector<Field>& fields, const ReadOptions& options);

/// The documents of one file. Empty ones are passed over.
class DocumentReader {
 public:
  /// `advice` ends each refusal.
  DocumentReader(std::unique_ptr<RecordReader> records, std::string name, const ReadOptions& options,
                 std::string advice)
      : records_(std::move(records)), name_(std::move(name)), advice_(std::move(advice)), options_(options) {}

  /// None at the end, where it warns of what was left out.
  std::optional<Document> next();
  int64_t position() const { return records_->position(); }

 private:
  /// Refuses a bad record. None for a conversation, where there is no chat format.
  std::optional<Document> read(const Record& record);
  void note_unused(const Record& record, const Document& document);
  void note_bad(const Record& record);
  void finish() const;

  std::unique_ptr<RecordReader> records_;
  std::string name_, advice_;
  const ReadOptions& options_;
  int64_t count_ = 0, bad_ = 0;
  std::vector<std::string> bad_places_;  // the first few
  std::string first_fault_;
  std::set<std::string> unused_;  // keys that were warned of
  bool warned_of_form_ = false;
};

}  // namespace wg::data
