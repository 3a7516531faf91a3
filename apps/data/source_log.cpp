#include <set>

#include <fmt/ranges.h>

#include <widegrad/apps/data/source_log.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

constexpr size_t kSourcesLogged = 12;

void log_source(const SourceSummary& source, std::string_view rest) {
  logging::info("source {} ({}{}): {} to train on, {} to validate on{}", source.name, source.format,
                source.files > 1 ? ", " + format_count(source.files, "file") : "",
                format_count(source.train_tokens, "token"), format_count(source.validation_tokens), rest);
}

}  // namespace

SourceSummary summary_of(const SourceFiles& source, int64_t train_tokens, int64_t validation_tokens) {
  std::set<std::string> formats;
  for (const DataFile& file : source.files) formats.insert(format_name(file));
  return {source.name, fmt::to_string(fmt::join(formats, "; ")), std::ssize(source.files), train_tokens,
          validation_tokens};
}

std::string describe_rows(const RecordCounts& counts, const SourceOptions& options) {
  const bool pairs = options.reading.preferences == Preferences::pairs;
  return fmt::format(
      "{} in {} of {}, {:.1f}% full{}",
      pairs ? format_count(counts.rows, "pair") : format_count(counts.records - counts.dropped, "record"),
      format_count(counts.rows, "row"), format_count(counts.places / counts.rows, "token"),
      100 * double(counts.filled) / double(counts.places),
      options.shares_rows || pairs ? "" : ", one to a row since the model cannot keep them apart");
}

std::vector<std::string> lost_records(std::string_view name, const RecordCounts& counts, int64_t seq_len,
                                      const SourceOptions& options) {
  std::vector<std::string> warnings;
  const std::string all =
      format_count(counts.records, options.reading.preferences == Preferences::pairs ? "side" : "record");
  if (counts.cut > 0) {
    warnings.push_back(fmt::format("{}: cut {} of {} at the end, to fit --seq-len {}, which loses {}", name,
                                   format_count(counts.cut), all, seq_len,
                                   format_count(counts.lost_targets, "target")));
  }
  if (counts.dropped > 0) {
    warnings.push_back(fmt::format("{}: dropped {} of {}, with nothing to score{}", name,
                                   format_count(counts.dropped), all,
                                   counts.cut > 0 ? fmt::format(" within --seq-len {}", seq_len) : ""));
  }
  return warnings;
}

void Sources::log(int64_t examples) const {
  // The last keeps its own line, because it may be the validation data.
  const size_t last = summaries_.size() - 1;
  const size_t first_merged = summaries_.size() > kSourcesLogged + 2 ? kSourcesLogged : last;
  SourceSummary merged = {
      fmt::format("{} and {} more", summaries_[first_merged].name, last - first_merged - 1)};
  std::set<std::string> formats;
  const auto* mixed = dynamic_cast<const MixedDataset*>(train_.get());
  int64_t train_tokens = 0;
  for (size_t i = 0; i <= last; ++i) {
    const SourceSummary& source = summaries_[i];
    train_tokens += source.train_tokens;
    if (i >= first_merged && i < last) {
      formats.insert(source.format);
      merged.files += source.files;
      merged.train_tokens += source.train_tokens;
      merged.validation_tokens += source.validation_tokens;
      merged.format = fmt::to_string(fmt::join(formats, "; "));
      if (i + 1 == last) log_source(merged, "");
      continue;
    }
    std::string rest;
    if (mixed != nullptr && i < mixed->parts().size()) {
      const double share = mixed->share(i), size = double(mixed->parts()[i].data->size());
      rest = fmt::format("; {:.3g}% of the examples", 100 * share);
      if (examples > 0) rest += fmt::format(", {:.3g} epochs", share * double(examples) / size);
    }
    log_source(source, rest);
  }
  logging::info("data: {} tokens to train on, {} to validate on", format_count(train_tokens),
                format_count(validation_.data ? validation_.tokens : 0));
  for (const std::string& note : notes_) logging::info("{}", note);
}

}  // namespace wg::data
