#include <algorithm>

#include <widegrad/apps/data/source_log.h>
#include <widegrad/apps/data/source_split.h>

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
  return std::make_shared<Corpus>(files, tokens.tokenizer, vocab_size, options.reading, options.store);
}

/// Where the last tenth of a source's `files` starts. Within a record, it moves to the nearer end.
int64_t start_of_tenth(const Corpus& corpus, const std::vector<Portion>& files) {
  int64_t at = files.back().range.end - tokens_in(files) / 10;
  const auto file = std::ranges::find_if(files, [&](const Portion& p) { return p.range.end > at; });
  if (file == files.end() || !file->holds_records) return at;
  corpus.visit(Mark::record, {at, at + 1}, [&](TokenRange record) {
    at = at - record.begin <= record.end - at ? record.begin : record.end;
  });
  return at;
}

}  // namespace

SplitCorpus split_sources(const std::string& name, const std::vector<SourceFiles>& sources,
                          const TokenOptions& tokens, const SourceOptions& options, bool holds_out) {
  SplitCorpus split = {.corpus = corpus_of(sources, tokens, options),
                       .packs = options.packing == Packing::records};
  const Corpus& corpus = *split.corpus;
  size_t number = 0;
  for (const SourceFiles& source : sources) {
    std::vector<Portion> files;
    for (const DataFile& file : source.files) {
      const TokenRange range = corpus.range_of_file(number++);
      files.push_back({range, options.packing == Packing::records
                                  ? file.format != FileFormat::text
                                  : options.packing == Packing::by_kind && corpus.prompt_tokens(range) > 0});
      split.packs |= files.back().holds_records;
    }
    const int64_t begin = files.front().range.begin, end = files.back().range.end,
                  border = holds_out ? start_of_tenth(corpus, files) : end;
    if (!options.mix.empty() || split.parts.empty())
      split.parts.push_back({options.mix.empty() ? name : source.name});
    SplitCorpus::Part& part = split.parts.back();
    part.tokens += end - begin;
    for (const auto& [range, holds_records] : files) {
      const TokenRange trained = range.within({begin, border}), held = range.within({border, end});
      if (trained.size() > 0) part.portions.push_back({trained, holds_records});
      if (held.size() > 0) split.held_out.push_back({held, holds_records});
    }
    const bool small = end - (holds_out ? border : begin) <= tokens.seq_len;
    part.small_source = small ? std::optional(source.name) : std::nullopt;
    split.summaries.push_back(summary_of(source, border - begin, end - border));
  }
  return split;
}

}  // namespace wg::data
