// Finds the files that a list of data paths means, and tells their formats apart. Internal.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <widegrad/apps/data/read_options.h>
#include <widegrad/core/file.h>

namespace wg::data {

enum class FileFormat { text, json_lines, llmc, raw_uint16, megatron, json, csv, tsv, parquet };

struct DataFile {
  std::filesystem::path path;  ///< For Megatron, the .bin.
  FileFormat format;
  int64_t bytes;            ///< As it is stored.
  std::string compression;  ///< Such as "gzip", or empty.
  bool piped = false;       ///< It can be read only once, so its format is found then.
  std::string label = {};   ///< What messages call it, where that is not its path.

  std::string name() const { return label.empty() ? path.string() : label; }
  bool holds_tokens() const {
    return format == FileFormat::llmc || format == FileFormat::raw_uint16 || format == FileFormat::megatron;
  }
};

/// For the log, such as "JSON Lines, gzip".
std::string format_name(const DataFile& file);

/// None for a binary file of no known format.
std::optional<DataFile> classify_file(const std::filesystem::path& path, const ReadOptions& options);

/// For what holds the files' text, as their tokens do. It is private unless everyone may read them all.
AtomicFile::Access access_of_copy(const std::vector<DataFile>& files);

/// In lower case.
std::string lower_extension(const std::filesystem::path& path);
/// The same for every name of a file, but for hard links.
std::filesystem::path resolved(const std::filesystem::path& path);

/// Which files to take from a folder that holds several splits of one data set. Validation is also for eval.
enum class Split { train, validation };

/// Each path is a file, a folder or a Megatron prefix; docs/data.md says what a folder gives. Files in
/// `taken` are left out of folders.
std::vector<DataFile> find_data_files(const std::vector<std::filesystem::path>& paths,
                                      const std::vector<DataFile>& taken = {},
                                      const ReadOptions& options = {}, Split split = Split::train);

}  // namespace wg::data
