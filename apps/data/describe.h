// What a data file or folder holds, for `widegrad inspect`.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <widegrad/apps/data/read_options.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::data {

struct DataDescription {
  std::string format;  ///< Such as "llm.c shard, uint16"; for a folder, each format in it.
  int64_t files = 0, bytes = 0, tokens = 0;
  int64_t prompt_tokens = 0;          ///< Those that are not targets.
  std::optional<int64_t> documents;   ///< Where the format records them.
  std::vector<int32_t> first_ids;     ///< Up to 64.
  std::optional<std::string> sample;  ///< Those ids decoded; none where they are not the tokenizer's.
  /// Where there are prompts: each sequence of the first record, with what is scored between « and ».
  std::vector<std::string> scored = {};
  std::vector<bool> first_scored = {};  ///< For each of `first_ids`.
};

DataDescription describe_data(const std::filesystem::path& path, const Tokenizer& tokenizer = {},
                              const ReadOptions& options = {});

/// Lines for a terminal.
std::string to_string(const DataDescription& description);
/// One JSON object, with the fields' names as keys.
std::string to_json(const DataDescription& description);

}  // namespace wg::data
