#include <algorithm>
#include <set>

#include <widegrad/apps/data/held_out.h>

namespace wg::data {
namespace {

/// A stream of fewer records than this is held out as text is.
constexpr size_t kFewestHashed = 10;

TokenRange range_of(const Source& source) {
  return {source.files.front().range.begin, source.files.back().range.end};
}

/// The last `count` tokens. Within a packed record, their start moves to its nearer end.
TokenRange end_of(const Corpus& corpus, const Source& source, int64_t count) {
  TokenRange tail = {range_of(source).end - count, range_of(source).end};
  const auto file =
      std::ranges::find_if(source.files, [&](const Portion& p) { return p.range.end > tail.begin; });
  if (file == source.files.end() || !file->holds_records) return tail;
  corpus.visit(Mark::record, {tail.begin, tail.begin + 1}, [&](TokenRange record) {
    tail.begin = tail.begin - record.begin <= record.end - tail.begin ? record.begin : record.end;
  });
  return tail;
}

/// The hashes of a source's records, and those that it would hold out.
struct Hashed {
  std::vector<uint64_t> all;           // in order
  std::map<uint64_t, int64_t> lowest;  // with the tokens of all their copies
};

/// Takes the lowest hashes, up to the whole record that is nearest to `count` tokens.
Hashed hash_records(const Corpus& corpus, TokenRange range, int64_t count, bool is_limit) {
  constexpr int64_t kBlock = int64_t{1} << 18;
  Hashed hashed;
  std::vector<int32_t> block;
  int64_t first = 0, taken = 0;
  const auto highest = [&] { return std::prev(hashed.lowest.end()); };
  corpus.visit(Mark::record, range, [&](TokenRange record) {
    if (record.end > first + std::ssize(block)) {
      first = record.begin;
      block.resize(std::min(std::max(kBlock, record.size()), range.end - first));
      corpus.read(first, block);
    }
    const uint64_t hash =
        hash_of(std::as_bytes(std::span(block).subspan(record.begin - first, record.size())));
    hashed.all.push_back(hash);
    hashed.lowest[hash] += record.size();
    for (taken += record.size(); hashed.lowest.size() > 1 && taken - highest()->second >= count;) {
      taken -= highest()->second;
      hashed.lowest.erase(highest());
    }
  });
  // Validation reads no more than the limit, though it needs one record.
  const bool too_many = is_limit ? taken > count && (hashed.lowest.size() > 1 || taken > range.size() / 5)
                                 : taken > 0 && 2 * (taken - count) > highest()->second;
  if (too_many) hashed.lowest.erase(highest());
  return hashed;
}

}  // namespace

std::vector<std::vector<TokenRange>> hold_out(const Corpus& corpus, const std::vector<Source>& sources,
                                              const HeldOut& rule) {
  int64_t tenths = 0;
  for (const Source& source : sources) tenths += range_of(source).size() / 10;
  const bool limited = rule.most_tokens > 0 && tenths > rule.most_tokens;
  const auto share_of = [&](const Source& source) {
    const int64_t tenth = range_of(source).size() / 10;
    // The last window's last token is only a target.
    return limited ? static_cast<int64_t>(__extension__ __int128{tenth} * (rule.most_tokens + 1) / tenths)
                   : tenth;
  };

  std::vector<std::vector<uint64_t>> hashes(sources.size());
  std::set<uint64_t> held, trained;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!rule.by_content || !sources[i].of_records) continue;
    Hashed hashed = hash_records(corpus, range_of(sources[i]), share_of(sources[i]), limited);
    const bool packed = std::ranges::any_of(sources[i].files, &Portion::holds_records);
    if (hashed.all.size() < (packed ? 1 : kFewestHashed)) continue;
    for (const auto& record : hashed.lowest) held.insert(record.first);
    trained.insert(std::ranges::max(hashed.all));  // so that every source keeps one
    hashes[i] = std::move(hashed.all);
  }

  std::vector<std::vector<TokenRange>> ranges(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (hashes[i].empty()) {
      ranges[i] = {end_of(corpus, sources[i], share_of(sources[i]))};
      continue;
    }
    // A copy in another source goes the same way.
    auto next = hashes[i].begin();
    corpus.visit(Mark::record, range_of(sources[i]), [&](TokenRange record) {
      if (const uint64_t hash = *next++; held.contains(hash) && !trained.contains(hash))
        ranges[i].push_back(record);
    });
  }
  return ranges;
}

}  // namespace wg::data
