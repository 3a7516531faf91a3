#include <algorithm>
#include <cmath>

#include <widegrad/apps/data/source_log.h>
#include <widegrad/apps/data/source_split.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

/// Data that fills no window and has fewer tokens than this is taken for a mistake.
constexpr int64_t kFewestTokens = 16;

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

Rows rows_of(const SplitCorpus& split, std::span<const Portion> portions, int64_t seq_len,
             const SourceOptions& options, int64_t most_pieces = INT64_MAX) {
  if (options.reading.preferences == Preferences::pairs) return Rows::paired(split.corpus, portions, seq_len);
  return Rows::packed(split.corpus, portions, seq_len, options.shares_rows, most_pieces);
}

Rows rows_of_records(const SplitCorpus& split, const SplitCorpus::Part& part, int64_t seq_len,
                     const SourceOptions& options) {
  Rows rows = rows_of(split, part.portions, seq_len, options);
  if (rows.size() > 0) return rows;
  WG_REQUIRE(rows.counts().lost_targets == 0,
             "{}: no record has anything to score within its first {} tokens; raise --seq-len", part.name,
             seq_len);
  refuse("{}: {}", part.name,
         rows.counts().records > 0 ? "has no record with anything to score" : "is empty: it has no targets");
}

std::shared_ptr<const Dataset> mix_rows(std::vector<Rows> rows, const std::vector<double>& weights) {
  if (weights.empty()) return std::make_shared<TokenDataset>(std::move(rows[0]));
  std::vector<MixedDataset::Part> parts(rows.size());
  for (size_t i = 0; i < rows.size(); ++i)
    parts[i] = {std::make_shared<TokenDataset>(std::move(rows[i])), weights[i]};
  return std::make_shared<MixedDataset>(std::move(parts));
}

}  // namespace

Sources::Sources(const Paths& train, const Paths& validation, const TokenOptions& tokens,
                 const SourceOptions& options) {
  require_valid_mix(options, train.size());
  SourceFiles named = {name_paths(validation)};
  if (!validation.empty()) named.files = find_data_files(validation, {}, options.reading, Split::validation);
  const std::vector<SourceFiles> sources =
      find_sources(train, named.files, options.reading, !options.mix.empty());
  std::vector<DataFile> files = named.files;
  for (const SourceFiles& source : sources)
    files.insert(files.end(), source.files.begin(), source.files.end());
  const std::optional<Vocabulary> made_with =
      require_one_tokenizer(files, tokens.tokenizer, tokens.vocab_size);
  lacks_tokenizer_ = made_with && made_with != vocabulary_of(tokens.tokenizer, made_with->size);
  TokenOptions fitted = tokens;
  fitted.seq_len = seq_len_ = read_training(name_paths(train), sources, tokens, options, validation.empty());
  if (!validation.empty()) {
    validation_ = read_for_evaluation(named.name, named.files, fitted, options);
    if (!validation_.records) require_enough_tokens(named.name, validation_.tokens, seq_len_);
    summaries_.push_back(summary_of(named, 0, validation_.tokens));
  }
  for (const std::string& warning : validation_.warnings) logging::warning("{}", warning);
  if (!validation_.data) {
    logging::warning(
        "the sources are too small to hold out a tenth, or too much alike, so there is no validation");
  } else if (validation_.records) {
    notes_.push_back("validation: " + describe_rows(*validation_.records, options));
  } else if (validation_.tokens <= seq_len_) {
    notes_.push_back(fmt::format("the validation data is short, so it is one window of {}",
                                 format_count(validation_.tokens - 1, "token")));
  }
}

TokenDataset Sources::all_of(const std::string& name, const std::vector<SourceFiles>& files,
                             const TokenOptions& tokens) {
  Sources sources;
  sources.read_training(name, files, tokens, {}, false);
  return dynamic_cast<const TokenDataset&>(sources.train());
}

int64_t Sources::read_training(const std::string& name, const std::vector<SourceFiles>& files,
                               const TokenOptions& tokens, const SourceOptions& options, bool holds_out) {
  const SplitCorpus split = split_sources(name, files, tokens, options, holds_out);
  summaries_ = split.summaries;
  validation_.tokens = tokens_in(split.held_out);
  train_ = mix_rows(
      split.packs ? pack_records(name, split, split.seq_len, options) : cut_windows(split, split.seq_len),
      options.mix);
  const Tokenizer& tokenizer = tokens.tokenizer;
  if (!tokenizer.end_of_text() && split.corpus->prompt_tokens({0, split.corpus->size()}) > 0 &&
      !options.reading.chat && !tokenizer.chat_template()) {
    logging::warning("{} no end token, so the model's answers will never stop; give a --tokenizer with one",
                     tokenizer.is_bytes() ? "bytes have" : "the tokenizer has");
  }
  return split.packs ? tokens.seq_len : split.seq_len;
}

std::vector<Rows> Sources::cut_windows(const SplitCorpus& split, int64_t seq_len) {
  int64_t longest = 0;
  for (const SplitCorpus::Part& part : split.parts) {
    require_enough_tokens(part.name, part.tokens, seq_len);
    longest = std::max(longest, tokens_in(part.portions));
  }
  const int64_t window = std::min(seq_len, longest - 1);
  if (window < seq_len) {
    notes_.push_back(
        fmt::format("the data is too short for windows of {} tokens, so they have {}", seq_len, window));
  }
  std::vector<Rows> rows;
  Paths padded;
  for (const SplitCorpus::Part& part : split.parts) {
    rows.push_back(Rows::stream(*split.corpus, part.portions, window, part.ends_small(seq_len)));
    if (rows.back().size() * window >= rows.back().tokens()) padded.emplace_back(part.last_source.first);
  }
  if (!padded.empty())
    notes_.push_back(name_paths(padded) + ": is small, so its last window is padded and not left out");
  if (validation_.tokens > 1) {
    validation_.data = std::make_shared<TokenDataset>(Rows::stream(*split.corpus, split.held_out,
                                                                   std::min(seq_len, validation_.tokens - 1),
                                                                   split.parts.back().ends_small(seq_len)));
  }
  return rows;
}

std::vector<Rows> Sources::pack_records(const std::string& name, const SplitCorpus& split, int64_t seq_len,
                                        const SourceOptions& options) {
  std::vector<Rows> rows;
  RecordCounts tight;
  for (const SplitCorpus::Part& part : split.parts)
    tight += rows.emplace_back(rows_of_records(split, part, seq_len, options)).counts();
  int64_t length = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    // One long record may keep the rows long, so they are then left partly empty.
    if (tight.rows < options.least_rows) {
      rows[i] = rows_of(split, split.parts[i].portions, seq_len, options,
                        std::max<int64_t>((tight.records - tight.dropped) / options.least_rows, 1));
    }
    length = std::max(length, rows[i].length());
  }
  RecordCounts counts;
  for (Rows& part : rows) {
    part.lengthen(length);
    counts += part.counts();
  }
  records_ = counts;
  notes_.push_back("packed " + describe_rows(counts, options));

  Rows held = rows_of(split, split.held_out, seq_len, options);
  counts += held.counts();
  for (const std::string& warning : lost_records(name, counts, seq_len, options))
    logging::warning("{}", warning);
  if (held.size() > 0) {
    validation_.records = held.counts();
    validation_.data = std::make_shared<TokenDataset>(std::move(held));
  }
  return rows;
}

EvaluationSet Sources::for_evaluation(const Paths& paths, const TokenOptions& tokens,
                                      const SourceOptions& options) {
  return read_for_evaluation(name_paths(paths),
                             find_data_files(paths, {}, options.reading, Split::validation), tokens, options);
}

EvaluationSet Sources::read_for_evaluation(const std::string& name, const std::vector<DataFile>& files,
                                           const TokenOptions& tokens, const SourceOptions& options) {
  const SplitCorpus split = split_sources(name, {{name, files}}, tokens, options, false);
  EvaluationSet set = {.tokens = split.corpus->size()};
  WG_REQUIRE(set.tokens > 0, "{}: is empty: it has no tokens", name);
  if (!split.packs) {
    WG_REQUIRE(set.tokens > 1, "{}: has 1 token, and the first is never scored; add data", name);
    const int64_t window = std::min(tokens.seq_len, set.tokens - 1);
    set.data =
        std::make_shared<TokenDataset>(Rows::stream(*split.corpus, split.parts[0].portions, window, false));
    set.tokens_left_out = (set.tokens - 1) % window;
    if (set.tokens_left_out > 0)
      set.notes.push_back(
          fmt::format("the last window leaves out {}", format_count(set.tokens_left_out, "token")));
    return set;
  }
  Rows rows = rows_of_records(split, split.parts[0], tokens.seq_len, options);
  const RecordCounts counts = rows.counts();
  set.data = std::make_shared<TokenDataset>(std::move(rows));
  set.tokens_left_out = counts.lost_targets;
  set.records = counts;
  set.warnings = lost_records(name, counts, tokens.seq_len, options);
  set.notes.push_back("packed " + describe_rows(counts, options));
  return set;
}

}  // namespace wg::data
