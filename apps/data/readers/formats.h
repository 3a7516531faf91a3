// Tells text from the formats of records, by a file's name or else by how it starts. Internal.
#pragma once

#include <widegrad/apps/data/data_files.h>
#include <widegrad/apps/data/readers/documents.h>
#include <widegrad/apps/data/readers/fields.h>

namespace wg::data {

/// The name in lower case, without a suffix of compression: "Train.CSV.gz" gives "train.csv".
std::filesystem::path plain_name(const std::filesystem::path& path);

/// The format of records that the extension stands for, if any.
std::optional<FileFormat> format_by_name(const std::filesystem::path& path);

/// The format of `stream`, which has not been read yet, or none if it is binary and of no known format.
/// Refuses a file whose name says text and whose content says records.
std::optional<FileFormat> detect_format(const std::filesystem::path& path, const ByteStream& stream,
                                        const ReadOptions& options);

/// For a file of records. `stream` and `options` outlive the reader.
std::unique_ptr<RecordReader> read_records(const DataFile& file, ByteStream& stream,
                                           const ReadOptions& options);
DocumentReader read_documents(const DataFile& file, ByteStream& stream, const ReadOptions& options);

/// What files hold, going by the first records of each.
struct RecordKinds {
  bool chats = false, preferences = false;
};
/// It logs and refuses nothing, and passes over pipes: the reading proper says what is wrong.
RecordKinds look_at_records(const std::vector<std::filesystem::path>& paths, const ReadOptions& options,
                            Split split = Split::train);

}  // namespace wg::data
