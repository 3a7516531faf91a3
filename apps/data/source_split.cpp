#include <algorithm>

#include <widegrad/apps/data/held_out.h>
#include <widegrad/apps/data/source_log.h>
#include <widegrad/apps/data/source_split.h>
#include <widegrad/core/allocator.h>

namespace wg::data {
namespace {

std::shared_ptr<const Corpus> corpus_of(const std::vector<SourceFiles>& sources, const TokenOptions& tokens,
                                        const SourceOptions& options) {
  std::vector<DataFile> files;
  for (const SourceFiles& source : sources)
    files.insert(files.end(), source.files.begin(), source.files.end());
  WG_REQUIRE(tokens.seq_len > 0, "the sequence length must be at least 1, not {}", tokens.seq_len);
  for (const DataFile& file : files) {
    WG_REQUIRE(options.packing != Packing::records || !file.holds_tokens(),
               "--packing records: {} holds tokens, and not records; leave the flag out, or give the records "
               "that it was made from",
               file.path.string());
  }
  const int64_t vocab_size = tokens.vocab_size > 0 ? tokens.vocab_size : tokens.tokenizer.vocab_size();
  require_one_tokenizer(files, tokens.tokenizer, vocab_size);
  return std::make_shared<Corpus>(files, tokens.tokenizer, vocab_size, options.reading, options.store);
}

Source source_of(const SourceFiles& named, const Corpus& corpus, size_t first_file, Packing packing) {
  Source source = {.of_records = true};
  for (const DataFile& file : named.files) {
    const TokenRange range = corpus.range_of_file(first_file++);
    source.files.push_back({range, packing == Packing::records
                                       ? file.format != FileFormat::text
                                       : packing == Packing::by_kind && corpus.prompt_tokens(range) > 0});
    source.of_records &= file.format != FileFormat::text && !file.holds_tokens();
  }
  return source;
}

/// Adds each stretch of the files to one list or the other, and returns how many tokens are held out.
int64_t divide(const std::vector<Portion>& files, const std::vector<TokenRange>& ranges,
               std::vector<Portion>& trained, std::vector<Portion>& held) {
  int64_t count = 0;
  auto next = ranges.begin();
  for (const Portion& file : files) {
    for (int64_t at = file.range.begin; at < file.range.end;) {
      while (next != ranges.end() && next->end <= at) ++next;
      const bool is_held = next != ranges.end() && next->begin <= at;
      const int64_t end = std::min(file.range.end, next == ranges.end() ? INT64_MAX
                                                   : is_held            ? next->end
                                                                        : next->begin);
      (is_held ? held : trained).push_back({{at, end}, file.holds_records});
      count += is_held ? end - at : 0;
      at = end;
    }
  }
  return count;
}

/// The longest rows, up to `seq_len`, of which the training tokens fill `least_rows`.
int64_t row_length(const SplitCorpus& split, const std::vector<Source>& sources, int64_t seq_len,
                   int64_t least_rows) {
  constexpr int64_t kMultiple = 16;
  int64_t tokens = 0;
  for (const SplitCorpus::Part& part : split.parts) tokens += tokens_in(part.portions);
  if (least_rows <= 0 || tokens / least_rows >= seq_len) return seq_len;
  int64_t longest = kMultiple;
  for (const Source& source : sources) {
    for (const Portion& file : source.files) {
      if (!file.holds_records) continue;
      split.corpus->visit_sequences(
          file.range, [&](TokenRange record) { longest = std::max(longest, record.size() - 1); });
    }
  }
  return std::min(seq_len,
                  std::max(round_up(longest, kMultiple), tokens / least_rows / kMultiple * kMultiple));
}

}  // namespace

SplitCorpus split_sources(const std::string& name, const std::vector<SourceFiles>& named,
                          const TokenOptions& tokens, SourceOptions options, bool holds_out) {
  if (options.reading.preferences == Preferences::pairs) {
    WG_REQUIRE(options.packing != Packing::stream,
               "--packing stream: DPO keeps each pair in a row of its own");
    options.packing = Packing::records;
  }
  SplitCorpus split = {.corpus = corpus_of(named, tokens, options),
                       .packs = options.packing == Packing::records};
  std::vector<Source> sources;
  size_t files = 0;
  for (const SourceFiles& each : named) {
    sources.push_back(source_of(each, *split.corpus, files, options.packing));
    split.packs |= std::ranges::any_of(sources.back().files, &Portion::holds_records);
    files += each.files.size();
  }
  std::vector<std::vector<TokenRange>> held(sources.size());
  if (holds_out) held = hold_out(*split.corpus, sources, options.held_out);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!options.mix.empty() || split.parts.empty())
      split.parts.push_back({options.mix.empty() ? name : named[i].name});
    SplitCorpus::Part& part = split.parts.back();
    const int64_t all = tokens_in(sources[i].files),
                  out = divide(sources[i].files, held[i], part.portions, split.held_out);
    part.tokens += all;
    part.last_source = {named[i].name, holds_out ? all / 10 : all};
    split.summaries.push_back(summary_of(named[i], all - out, out));
  }
  split.seq_len = row_length(split, sources, tokens.seq_len, options.least_rows);
  return split;
}

}  // namespace wg::data
