// How files become documents: which files count, their format, and the keys of a record that hold its text.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <widegrad/apps/text/chat_format.h>

namespace wg::data {

/// A field with a flag's name is that flag. An empty one is a flag that was not given.
struct ReadOptions {
  std::string format;  ///< text, jsonl, json, csv or parquet.
  std::string text_field, prompt_field, completion_field;
  bool skip_bad_records = false;
  std::string messages_field = {};
  std::shared_ptr<const ChatFormat> chat =
      {};                      ///< By default, the one that the tokenizer's template matches.
  bool prefers_chats = false;  ///< For a record that has a conversation as well as a text or a prompt.
  /// Internal: more keys whose values a RecordReader fills in.
  std::vector<std::string> extra_keys = {};
  /// False takes all of a folder of token files, and of one in which nothing is called `train`, with any test
  /// split. It is for resuming a run that began so.
  bool strict_splits = true;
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
