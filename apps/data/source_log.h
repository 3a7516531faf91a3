// What the log says of a run's sources. Internal.
#pragma once

#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/data/sources.h>

namespace wg::data {

SourceSummary summary_of(const SourceFiles& source, int64_t train_tokens, int64_t validation_tokens);

/// Such as "9 records in 2 rows of 64 tokens, 98.4% full".
std::string describe_rows(const RecordCounts& counts, const SourceOptions& options);
/// Warnings of the records that were cut or dropped, if any were.
std::vector<std::string> lost_records(std::string_view name, const RecordCounts& counts, int64_t seq_len,
                                      const SourceOptions& options);

}  // namespace wg::data
