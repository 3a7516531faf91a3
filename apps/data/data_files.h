// Finds the files that a list of data paths means, and tells their formats apart. Internal.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <widegrad/apps/data/read_options.h>

namespace wg::data {

enum class FileFormat { text, json_lines, llmc, raw_uint16, megatron };

struct DataFile {
  std::filesystem::path path;  ///< For Megatron, the .bin.
  FileFormat format;
  int64_t bytes;

  bool holds_tokens() const { return format != FileFormat::text && format != FileFormat::json_lines; }
};

/// For the log, such as "JSON Lines, gzip".
std::string format_name(const DataFile& file);

/// Which files to take from a folder that holds several splits of one data set. Validation is also for eval.
enum class Split { train, validation };

/// Each path is a file, a folder or a Megatron prefix; docs/data.md says what a folder gives. Files in
/// `taken` are left out of folders.
std::vector<DataFile> find_data_files(const std::vector<std::filesystem::path>& paths,
                                      const std::vector<DataFile>& taken = {},
                                      const ReadOptions& options = {.rules = Rules::first},
                                      Split split = Split::train);

}  // namespace wg::data
