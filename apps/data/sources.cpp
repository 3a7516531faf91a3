#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include <widegrad/apps/data/record_dataset.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::data {

/// A source's tokens, of which those from `split` on are held out.
struct SourceTokens {
  std::string name;
  TokenRange all;
  int64_t split;
  std::vector<Portion> files;
};

namespace {

/// Data that fills no window and has fewer tokens than this is taken for a mistake.
constexpr int64_t kFewestTokens = 16;
constexpr size_t kSourcesLogged = 12;

std::shared_ptr<const Corpus> corpus_of(const std::vector<DataFile>& files, const TokenOptions& tokens,
                                        const SourceOptions& options) {
  WG_REQUIRE(tokens.seq_len > 0, "the sequence length must be at least 1, not {}", tokens.seq_len);
  for (const DataFile& file : files) {
    WG_REQUIRE(options.packing != Packing::records || !file.holds_tokens(),
               "--packing records: {} holds tokens, and not records; leave the flag out, or give the records "
               "that it was made from",
               file.path.string());
  }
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

bool has_prompts(const Corpus& corpus, TokenRange range) {
  bool found = false;
  corpus.visit(Mark::prompt, range, [&](TokenRange /*prompt*/) { found = true; });
  return found;
}

/// `files` are the corpus's from number `first` on.
std::vector<Portion> portions_of(const Corpus& corpus, const std::vector<DataFile>& files, size_t first,
                                 const SourceOptions& options) {
  const Packing packing = options.packing;
  std::vector<Portion> portions;
  for (const DataFile& file : files) {
    const TokenRange range = {corpus.start_of_file(first), corpus.start_of_file(first + 1)};
    portions.push_back({range, packing == Packing::records
                                   ? file.format != FileFormat::text
                                   : packing == Packing::by_kind && has_prompts(corpus, range)});
    ++first;
  }
  return portions;
}

bool needs_packing(const std::vector<Portion>& portions, const SourceOptions& options) {
  return options.packing == Packing::records || std::ranges::any_of(portions, &Portion::holds_records);
}

/// Where a source's last tenth starts. Within a record, it moves to the nearer end.
int64_t start_of_tenth(const Corpus& corpus, const SourceTokens& source) {
  int64_t at = source.all.end - (source.all.end - source.all.begin) / 10;
  const auto file = std::ranges::find_if(source.files, [&](const Portion& p) { return p.range.end > at; });
  if (file == source.files.end() || !file->holds_records) return at;
  corpus.visit(Mark::record, {at, at + 1}, [&](TokenRange record) {
    at = at - record.begin <= record.end - at ? record.begin : record.end;
  });
  return at;
}

void add_portions_within(std::vector<Portion>& portions, const std::vector<Portion>& files,
                         TokenRange range) {
  for (const auto& [own, holds_records] : files)
    portions.push_back({{std::max(own.begin, range.begin), std::min(own.end, range.end)}, holds_records});
}

void require_rows(std::string_view name, const RecordDataset& set, int64_t seq_len) {
  if (set.size() > 0) return;
  const RecordCounts counts = set.counts();
  WG_REQUIRE(counts.lost_targets == 0,
             "{}: no record has anything to score within its first {} tokens; raise --seq-len", name,
             seq_len);
  refuse("{}: {}", name,
         counts.records > 0 ? "has no record with anything to score" : "is empty: it has no targets");
}

void warn_of_lost_records(std::string_view name, const RecordCounts& counts, int64_t seq_len,
                          std::vector<std::string>& warnings) {
  const std::string all = format_count(counts.records, "record");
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
}

std::string describe_rows(const RecordCounts& counts, const SourceOptions& options) {
  return fmt::format("{} in {} of {}, {:.1f}% full{}",
                     format_count(counts.records - counts.dropped, "record"),
                     format_count(counts.rows, "row"), format_count(counts.places / counts.rows, "token"),
                     100 * double(counts.filled) / double(counts.places),
                     options.shares_rows ? "" : ", one to a row since the model cannot keep them apart");
}

}  // namespace

Sources::Sources(const Paths& train, const Paths& validation, const TokenOptions& tokens,
                 const SourceOptions& options) {
  require_valid_mix(options, train.size());
  const bool holds_out = validation.empty();
  std::vector<DataFile> files, validation_files;
  if (!holds_out) validation_files = find_data_files(validation, {}, options.reading, Split::validation);
  const std::vector<SourceFiles> found =
      find_sources(train, validation_files, options.reading, !options.mix.empty(), warnings_);
  for (const SourceFiles& source : found) files.insert(files.end(), source.files.begin(), source.files.end());
  const std::shared_ptr<const Corpus> corpus = corpus_of(files, tokens, options);

  std::vector<SourceTokens> sources;
  bool packs = false;
  size_t first_file = 0;
  for (const auto& [name, own] : found) {
    const TokenRange all = {corpus->start_of_file(first_file),
                            corpus->start_of_file(first_file + own.size())};
    sources.push_back({name, all, all.end, portions_of(*corpus, own, first_file, options)});
    first_file += own.size();
    SourceTokens& source = sources.back();
    if (holds_out) source.split = start_of_tenth(*corpus, source);
    packs = packs || needs_packing(source.files, options);
    SourceSummary& summary = summaries_.emplace_back(summary_of(name, own));
    summary.train_tokens = source.split - all.begin;
    validation_.tokens += summary.validation_tokens = all.end - source.split;
  }
  if (packs) {
    pack_records(corpus, sources, tokens.seq_len, options, name_paths(train));
  } else {
    for (const SourceTokens& source : sources) {
      if (!options.mix.empty())
        require_enough_tokens(source.name, source.all.end - source.all.begin, tokens.seq_len);
    }
    require_enough_tokens(name_paths(train), corpus->size(), tokens.seq_len);
    cut_windows(corpus, sources, tokens.seq_len, options, holds_out);
  }
  if (!tokens.tokenizer.end_of_text() && !options.reading.chat && has_prompts(*corpus, {0, corpus->size()})) {
    warnings_.push_back(
        fmt::format("{} no end token, so the model's answers will never stop; give a --tokenizer with one",
                    tokens.tokenizer.is_bytes() ? "bytes have" : "the tokenizer has"));
  }

  if (!holds_out) {
    validation_ = read_for_evaluation(name_paths(validation), validation_files, tokens, options);
    if (!validation_.records)
      require_enough_tokens(name_paths(validation), validation_.tokens, tokens.seq_len);
    summaries_.emplace_back(summary_of(name_paths(validation), validation_files)).validation_tokens =
        validation_.tokens;
  }
  warnings_.insert(warnings_.end(), validation_.warnings.begin(), validation_.warnings.end());
  if (!validation_.data) {
    warnings_.emplace_back("the sources are too small to hold out a tenth, so there is no validation");
  } else if (validation_.records) {
    notes_.push_back("validation: " + describe_rows(*validation_.records, options));
  } else if (validation_.tokens <= tokens.seq_len) {
    notes_.push_back(fmt::format("the validation data is short, so it is one window of {}",
                                 format_count(validation_.tokens - 1, "token")));
  }
}

void Sources::cut_windows(const std::shared_ptr<const Corpus>& corpus,
                          const std::vector<SourceTokens>& sources, int64_t seq_len,
                          const SourceOptions& options, bool holds_out) {
  const bool weighted = !options.mix.empty();
  std::vector<TokenDataset::Stretch> trained, tenths;
  for (const SourceTokens& source : sources) {
    trained.push_back({source.all.begin, source.split - source.all.begin});
    tenths.push_back({source.split, source.all.end - source.split});
  }
  const int64_t trained_tokens = corpus->size() - validation_.tokens,
                longest = std::ranges::max(trained, {}, &TokenDataset::Stretch::count).count;
  const auto windows = [&](const std::vector<TokenDataset::Stretch>& stretches, int64_t length, bool pads) {
    return std::make_shared<TokenDataset>(TokenDataset(corpus, stretches, length, pads));
  };
  // Leaving out the tokens after the last whole window would cost a small source much of its data.
  const auto is_small = [&](size_t i) { return (holds_out ? tenths : trained)[i].count <= seq_len; };
  const int64_t window = std::min(seq_len, (weighted ? longest : trained_tokens) - 1);
  const bool small = is_small(sources.size() - 1);
  if (window < seq_len) {
    notes_.push_back(
        fmt::format("the data is too short for windows of {} tokens, so they have {}", seq_len, window));
  }
  Paths padded;
  if (weighted) {
    std::vector<MixedDataset::Part> parts;
    for (size_t i = 0; i < sources.size(); ++i) {
      parts.push_back({windows({trained[i]}, window, is_small(i)), options.mix[i]});
      if (is_small(i) && (trained[i].count - 1) % window != 0) padded.emplace_back(sources[i].name);
    }
    train_ = std::make_shared<MixedDataset>(std::move(parts));
  } else {
    train_ = windows(trained, window, small);
    if (small && (trained_tokens - 1) % window != 0) padded.emplace_back(sources.back().name);
  }
  if (!padded.empty())
    notes_.push_back(name_paths(padded) + ": is small, so its last window is padded and not left out");
  if (validation_.tokens > 1)
    validation_.data = windows(tenths, std::min(seq_len, validation_.tokens - 1), small);
}

void Sources::pack_records(const std::shared_ptr<const Corpus>& corpus,
                           const std::vector<SourceTokens>& sources, int64_t seq_len,
                           const SourceOptions& options, const std::string& name) {
  const bool weighted = !options.mix.empty();
  std::vector<std::vector<Portion>> trained(weighted ? sources.size() : 1);
  std::vector<Portion> tenths;
  for (size_t i = 0; i < sources.size(); ++i) {
    const SourceTokens& source = sources[i];
    add_portions_within(trained[weighted ? i : 0], source.files, {source.all.begin, source.split});
    add_portions_within(tenths, source.files, {source.split, source.all.end});
  }
  std::vector<std::shared_ptr<RecordDataset>> sets;
  int64_t row_length = 0;
  for (size_t i = 0; i < trained.size(); ++i) {
    sets.push_back(std::make_shared<RecordDataset>(corpus, trained[i], seq_len, options.shares_rows));
    require_rows(weighted ? sources[i].name : name, *sets[i], seq_len);
    row_length = std::max(row_length, sets[i]->row_length());
  }
  RecordCounts counts;
  std::vector<MixedDataset::Part> parts;
  for (size_t i = 0; i < sets.size(); ++i) {
    sets[i]->lengthen_rows(row_length);
    counts += sets[i]->counts();
    if (weighted) parts.push_back({sets[i], options.mix[i]});
  }
  train_ = sets[0];
  if (weighted) train_ = std::make_shared<MixedDataset>(std::move(parts));
  records_ = counts;
  notes_.push_back("packed " + describe_rows(counts, options));

  const auto held = std::make_shared<RecordDataset>(corpus, tenths, seq_len, options.shares_rows);
  counts += held->counts();
  warn_of_lost_records(name, counts, seq_len, warnings_);
  if (held->size() == 0) return;
  validation_.data = held;
  validation_.records = held->counts();
}

EvaluationSet Sources::for_evaluation(const Paths& paths, const TokenOptions& tokens,
                                      const SourceOptions& options) {
  return read_for_evaluation(name_paths(paths),
                             find_data_files(paths, {}, options.reading, Split::validation), tokens, options);
}

EvaluationSet Sources::read_for_evaluation(const std::string& name, const std::vector<DataFile>& files,
                                           const TokenOptions& tokens, const SourceOptions& options) {
  const std::shared_ptr<const Corpus> corpus = corpus_of(files, tokens, options);
  const std::vector<Portion> portions = portions_of(*corpus, files, 0, options);
  EvaluationSet set = {.tokens = corpus->size()};
  WG_REQUIRE(set.tokens > 0, "{}: is empty: it has no tokens", name);
  if (!needs_packing(portions, options)) {
    WG_REQUIRE(set.tokens > 1, "{}: has 1 token, and the first is never scored; add data", name);
    const int64_t window = std::min(tokens.seq_len, set.tokens - 1);
    set.data = std::make_shared<TokenDataset>(TokenDataset(corpus, {{0, set.tokens}}, window, false));
    set.tokens_left_out = (set.tokens - 1) % window;
    if (set.tokens_left_out > 0)
      set.notes.push_back(
          fmt::format("the last window leaves out {}", format_count(set.tokens_left_out, "token")));
    return set;
  }
  const auto rows = std::make_shared<RecordDataset>(corpus, portions, tokens.seq_len, options.shares_rows);
  require_rows(name, *rows, tokens.seq_len);
  const RecordCounts counts = rows->counts();
  set.data = rows;
  set.tokens_left_out = counts.lost_targets;
  set.records = counts;
  warn_of_lost_records(name, counts, tokens.seq_len, set.warnings);
  set.notes.push_back("packed " + describe_rows(counts, options));
  return set;
}

void Sources::log(int64_t examples) const {
  for (const std::string& warning : warnings_) logging::warning("{}", warning);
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
