// What a file's records hold, and what becomes of one that cannot be used. Internal.
#pragma once

#include <deque>
#include <set>

#include <widegrad/apps/data/chat/layouts.h>

namespace wg::data {

/// Records that are empty, or marked as not to be learned, are passed over.
class DocumentReader {
 public:
  /// `advice` ends each refusal.
  DocumentReader(std::unique_ptr<RecordReader> records, std::string name, const ReadOptions& options,
                 std::string advice)
      : records_(std::move(records)), name_(std::move(name)), advice_(std::move(advice)), options_(options) {}

  /// Calls `use` with the next good record's content, or with the two sides of a pair. If that refuses, the
  /// record is a bad one. False at the end, where it warns of what was left out.
  bool next(const std::function<void(std::span<Content>)>& use);
  /// The next record's texts. None at the end.
  std::vector<Document> next();
  int64_t position() const { return records_->position(); }

 private:
  /// A record that has been read, and not yet passed on.
  struct Entry {
    Record record;
    int64_t number = 0;
    std::vector<Content> contents = {};  ///< None if it is bad, or is passed over.
    std::vector<std::function<std::vector<Document>()>> renderings = {};  ///< Of its conversations.
    std::string refusal = {};  ///< One that skipping does not get past.
  };

  std::optional<Entry> next_entry();
  /// Runs `work` for an entry that has contents, and notes a refusal in it.
  static void attempt(Entry& entry, const std::function<void()>& work);
  /// Whether it has contents and no fault. Refuses a bad one, unless those are skipped.
  bool accept(const Entry& entry);
  /// Keeps a template busy with the records that come next.
  void read_ahead();
  /// Refuses a bad record.
  std::vector<Content> read(const Record& record);
  Content read_one(const Record& record);
  void require_prompt_keys_used(const Record& record, const Content& content);
  void warn_once(const std::string& kind, const Record& record, std::string_view text);
  void note_bad(const Entry& entry);
  void finish() const;

  std::unique_ptr<RecordReader> records_;
  std::string name_, advice_;
  const ReadOptions& options_;
  int64_t count_ = 0, bad_ = 0, unlearned_ = 0;
  std::vector<std::string> bad_places_;  // the first few
  std::string first_fault_;
  std::set<std::string> warned_;
  std::deque<Entry> ahead_;
};

}  // namespace wg::data
