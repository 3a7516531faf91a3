// How files become documents: which files count, their format, and the keys of a record that hold its text.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <widegrad/apps/text/chat_format.h>

namespace wg::data {

/// What becomes of a record with a chosen and a rejected answer.
enum class Preferences {
  refused,
  chosen,  ///< It is read as its chosen answer alone.
  pairs,   ///< Every record has to be one. It gives a row with the chosen text in one half, and the other.
};

/// A field with a flag's name is that flag. An empty one is a flag that was not given.
struct ReadOptions {
  std::string format;  ///< text, jsonl, json, csv or parquet.
  std::string text_field, prompt_field, completion_field;
  bool skip_bad_records = false;
  std::string messages_field = {};
  std::shared_ptr<const ChatFormat> chat = {};  ///< By default, that of the tokenizer's template.
  /// Makes a chat of a prompt and its answer, and takes a record's conversation before its text.
  bool prefers_chats = false;
  /// Internal: more keys whose values a RecordReader fills in.
  std::vector<std::string> extra_keys = {};
  /// False takes all of a folder of token files, and of one in which nothing is called `train`, with any test
  /// split. It is for resuming a run that began so.
  bool strict_splits = true;
  std::vector<std::string> ignored_keys = {};  ///< --ignore-keys
  Preferences preferences = Preferences::refused;
  bool needs_answers = true;  ///< Internal: false for records that are only asked.
};

/// Refuses options that contradict each other.
void require_valid(const ReadOptions& options);
/// The flags that were given, by name, for a run to record.
std::map<std::string, std::string> settings_of(const ReadOptions& options);
/// `options` as a run with these settings goes on with them: a chat format keeps its date.
ReadOptions resumed_with(ReadOptions options, const std::map<std::string, std::string>& settings);
/// Differs between any two options that may give other documents.
std::string cache_key(const ReadOptions& options);

}  // namespace wg::data
