#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include <widegrad/apps/data/corpus.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

/// Data that fills no window and has fewer tokens than this is taken for a mistake.
constexpr int64_t kFewestTokens = 16;
constexpr size_t kSourcesLogged = 12;

std::shared_ptr<const Corpus> corpus_of(const std::vector<DataFile>& files, const TokenOptions& tokens,
                                        const SourceOptions& options) {
  WG_REQUIRE(tokens.seq_len > 0, "the sequence length must be at least 1, not {}", tokens.seq_len);
  const int64_t vocab_size = tokens.vocab_size > 0 ? tokens.vocab_size : tokens.tokenizer.vocab_size();
  return std::make_shared<Corpus>(files, tokens.tokenizer, vocab_size, options.reading, options.store);
}

void require_enough_tokens(std::string_view name, int64_t tokens, int64_t seq_len) {
  WG_REQUIRE(tokens > 0, "{}: is empty: it has no tokens", name);
  WG_REQUIRE(tokens > seq_len || tokens >= kFewestTokens,
             "{}: has {} tokens, too few for one window of {} + 1; add data or lower --seq-len", name, tokens,
             seq_len);
}

void require_valid_mix(const SourceOptions& options, size_t paths) {
  if (options.mix.empty()) return;
  WG_REQUIRE(options.reading.rules != Rules::first,
             "--mix: this run began before sources could be mixed; leave it out, or start a new run");
  WG_REQUIRE(options.mix.size() == paths,
             "--mix has {} and --data has {}; give one weight for each path, and name a folder in place of "
             "files that share one",
             format_count(std::ssize(options.mix), "weight"), format_count(int64_t(paths), "path"));
  for (const double weight : options.mix) {
    WG_REQUIRE(weight > 0 && std::isfinite(weight),
               "--mix: a weight must be above 0, got {}; to use none of a path, leave it out", weight);
  }
}

SourceSummary summary_of(std::string name, const std::vector<DataFile>& files) {
  std::set<std::string> formats;
  for (const DataFile& file : files) formats.insert(format_name(file));
  return {std::move(name), fmt::to_string(fmt::join(formats, "; ")), std::ssize(files)};
}

void log_source(const SourceSummary& source, std::string_view rest) {
  logging::info("source {} ({}{}): {} to train on, {} to validate on{}", source.name, source.format,
                source.files > 1 ? ", " + format_count(source.files, "file") : "",
                format_count(source.train_tokens, "token"), format_count(source.validation_tokens), rest);
}

}  // namespace

Sources::Sources(const Paths& train, const Paths& validation, const TokenOptions& tokens,
                 const SourceOptions& options) {
  require_valid_mix(options, train.size());
  const bool weighted = !options.mix.empty(), holds_out = validation.empty();
  const int64_t seq_len = tokens.seq_len;
  std::vector<DataFile> files, validation_files;
  if (!holds_out) validation_files = find_data_files(validation, {}, options.reading, Split::validation);
  const std::vector<SourceFiles> sources =
      find_sources(train, validation_files, options.reading, weighted, warnings_);
  for (const SourceFiles& source : sources)
    files.insert(files.end(), source.files.begin(), source.files.end());
  const std::shared_ptr<const Corpus> corpus = corpus_of(files, tokens, options);

  std::vector<TokenDataset::Stretch> trained, tenths;
  int64_t trained_tokens = 0, held_tokens = 0, longest = 0;
  size_t next_file = 0;
  for (const SourceFiles& source : sources) {
    const int64_t first = corpus->start_of_file(next_file);
    next_file += source.files.size();
    const int64_t all = corpus->start_of_file(next_file) - first, tenth = holds_out ? all / 10 : 0;
    trained.push_back({first, all - tenth});
    tenths.push_back({first + all - tenth, tenth});
    SourceSummary& summary = summaries_.emplace_back(summary_of(source.name, source.files));
    trained_tokens += summary.train_tokens = all - tenth;
    held_tokens += summary.validation_tokens = tenth;
    longest = std::max(longest, all - tenth);
    if (weighted) require_enough_tokens(source.name, all, seq_len);
  }
  require_enough_tokens(name_paths(train), corpus->size(), seq_len);

  // Leaving out the tokens after the last whole window would cost a small source much of its data.
  const auto is_small = [&](int64_t own, int64_t tenth) { return (holds_out ? tenth : own) <= seq_len; };
  const auto note_padding = [&](const std::string& name) {
    notes_.push_back(name + ": is small, so its last window is padded and not left out");
  };
  const int64_t window = std::min(seq_len, (weighted ? longest : trained_tokens) - 1);
  const bool small = is_small(trained.back().count, tenths.back().count);
  joined_ = TokenDataset(corpus, trained, window, small);
  if (window < seq_len) {
    notes_.push_back(
        fmt::format("the data is too short for windows of {} tokens, so they have {}", seq_len, window));
  } else if (small && !weighted && (trained_tokens - 1) % window != 0) {
    note_padding(sources.back().name);
  }

  if (weighted) {
    std::vector<MixedDataset::Part> parts;
    Paths padded;
    for (size_t i = 0; i < sources.size(); ++i) {
      const bool pads = is_small(trained[i].count, tenths[i].count);
      parts.push_back(
          {std::make_shared<TokenDataset>(TokenDataset(corpus, {trained[i]}, window, pads)), options.mix[i]});
      if (pads && (trained[i].count - 1) % window != 0) padded.emplace_back(sources[i].name);
    }
    mixed_.emplace(std::move(parts));
    if (!padded.empty()) note_padding(name_paths(padded));
  }

  if (!holds_out) {
    const std::shared_ptr<const Corpus> held = corpus_of(validation_files, tokens, options);
    held_tokens = held->size();
    require_enough_tokens(name_paths(validation), held_tokens, seq_len);
    validation_ = TokenDataset(held, {{0, held_tokens}}, std::min(seq_len, held_tokens - 1), false);
    summaries_.emplace_back(summary_of(name_paths(validation), validation_files)).validation_tokens =
        held_tokens;
  } else if (held_tokens > 1) {
    validation_ = TokenDataset(corpus, tenths, std::min(seq_len, held_tokens - 1), small);
  }
  if (!validation_) {
    warnings_.emplace_back("the sources are too small to hold out a tenth, so there is no validation");
  } else if (held_tokens <= seq_len) {
    notes_.push_back(fmt::format("the validation data is short, so it is one window of {}",
                                 format_count(held_tokens - 1, "token")));
  }
}

TokenDataset Sources::for_evaluation(const Paths& paths, const TokenOptions& tokens,
                                     const SourceOptions& options) {
  const std::shared_ptr<const Corpus> corpus =
      corpus_of(find_data_files(paths, {}, options.reading, Split::validation), tokens, options);
  require_enough_tokens(name_paths(paths), corpus->size(), tokens.seq_len);
  return {corpus, {{0, corpus->size()}}, std::min(tokens.seq_len, corpus->size() - 1), false};
}

const Dataset& Sources::train() const { return mixed_ ? static_cast<const Dataset&>(*mixed_) : *joined_; }

void Sources::log(int64_t examples) const {
  for (const std::string& warning : warnings_) logging::warning("{}", warning);
  // The last keeps its own line, because it may be the validation data.
  const size_t last = summaries_.size() - 1;
  const size_t first_merged = summaries_.size() > kSourcesLogged + 2 ? kSourcesLogged : last;
  SourceSummary merged = {
      fmt::format("{} and {} more", summaries_[first_merged].name, last - first_merged - 1)};
  std::set<std::string> formats;
  for (size_t i = 0; i <= last; ++i) {
    const SourceSummary& source = summaries_[i];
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
    if (mixed_ && i < mixed_->parts().size()) {
      const double share = mixed_->share(i), size = double(mixed_->parts()[i].data->size());
      rest = fmt::format("; {:.3g}% of the examples", 100 * share);
      if (examples > 0) rest += fmt::format(", {:.3g} epochs", share * double(examples) / size);
    }
    log_source(source, rest);
  }
  logging::info("data: {} tokens to train on, {} to validate on", format_count(joined_->tokens()),
                format_count(validation_ ? validation_->tokens() : 0));
  for (const std::string& note : notes_) logging::info("{}", note);
}

}  // namespace wg::data
