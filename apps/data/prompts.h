// The questions of a file, for a model to answer. Internal.
#pragma once

#include <widegrad/apps/data/data_files.h>

namespace wg::data {

struct Prompt {
  std::vector<int32_t> ids;
  bool is_chat = false;
  /// The record's own last answer, as the model would have to write it.
  std::optional<std::string> expected = {};
};

/// The ids of a text to go on from, with the beginning token. An empty one starts a document or a line.
std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, std::string_view text);

/// Calls `take` for each record in order. Of a text file, each line that is not blank is a prompt. If the
/// options need answers, a record without one is bad.
void read_prompts(const DataFile& file, const Tokenizer& tokenizer, const ReadOptions& options,
                  const std::function<void(Prompt)>& take);

}  // namespace wg::data
