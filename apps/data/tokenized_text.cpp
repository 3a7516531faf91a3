#include <algorithm>
#include <cstring>
#include <numeric>

#include <widegrad/apps/data/tokenized_text.h>
#include <widegrad/core/json.h>

namespace wg::data {
namespace {

/// The layout's number, and the release that brought it in. Change them when the layout changes, or when the
/// same files and options give other tokens: every stored run then tokenizes its text again.
constexpr int kLayoutVersion = 2;
constexpr const char* kLayoutRelease = "0.1.0";
constexpr int64_t kChecksumDigits = 16;
constexpr size_t kRangesPerBlock = 4096;

/// In the index, before the ranges of each block.
struct BlockHeader {
  int64_t mark, ranges;
};

IdType narrowest_id_type(const Tokenizer& tokenizer) {
  const int64_t ids = tokenizer.vocab_size();
  return ids <= 256 ? IdType(uint8_t{}) : ids <= 65536 ? IdType(uint16_t{}) : int32_t{};
}

/// Those of the `sorted` ranges, which do not overlap each other, that overlap `range`.
std::span<const TokenRange> overlapping(std::span<const TokenRange> sorted, TokenRange range) {
  const auto first = std::ranges::partition_point(sorted, [&](TokenRange r) { return r.end <= range.begin; });
  return {first,
          std::partition_point(first, sorted.end(), [&](TokenRange r) { return r.begin < range.end; })};
}

}  // namespace

void refuse_token_id(std::string_view name, int64_t number, std::string_view place, int64_t id,
                     int64_t vocab_size) {
  refuse(
      "{}: token {}{} has id {}, outside the vocabulary of {}; use the model and tokenizer that the data is "
      "for",
      name, number, place, id, vocab_size);
}

int64_t TextJob::bytes() const {
  int64_t sum = 0;
  for (const DataFile& file : files) sum += file.bytes;
  return sum;
}

std::string text_key(const TextJob& job, std::string_view tokenizer, const OnBytes& on_bytes) {
  Checksum key;
  const auto add = [&](const std::vector<Json>& facts) { key.add(as_bytes(Json::array(facts).dump())); };
  add({kLayoutVersion, kLayoutRelease, tokenizer, job.tokenizer.end_of_text(), job.tokenizer.begin_of_text(),
       job.vocab_size, cache_key(job.reading)});
  for (const DataFile& file : job.files) {
    InputFile input(file.path);
    add({format_name(file), file.path.extension().string(), input.size()});
    for (std::string part; !(part = input.read(1 << 20)).empty();) {
      key.add(as_bytes(part));
      on_bytes(std::ssize(part));
    }
  }
  return key.hex();
}

void write_tokenized_text(const TextJob& job, const AppendBytes& ids, const AppendBytes& index,
                          const OnBytes& on_bytes) {
  Checksum ids_sum, index_sum;
  const auto add_to_index = [&](std::span<const std::byte> bytes) {
    index_sum.add(bytes);
    index(bytes);
  };
  std::array<std::vector<TokenRange>, kMarks.size()> blocks;
  const auto end_block = [&](Mark mark) {
    std::vector<TokenRange>& block = blocks[static_cast<size_t>(mark)];
    if (block.empty()) return;
    const BlockHeader header = {static_cast<int64_t>(mark), std::ssize(block)};
    add_to_index(std::as_bytes(std::span(&header, 1)));
    add_to_index(std::as_bytes(std::span(block)));
    block.clear();
  };
  std::vector<int64_t> counts(job.files.size());
  int64_t total = 0;
  TextEncoder(job.tokenizer, job.reading)
      .encode(job.files, [&](const DataFile& file, const TextChunk& chunk) {
        int64_t& count = counts.at(&file - job.files.data());
        const auto bad = std::ranges::find_if(chunk.ids, [&](int32_t id) { return id >= job.vocab_size; });
        if (bad != chunk.ids.end())
          refuse_token_id(file.name(), count + (bad - chunk.ids.begin()), "", *bad, job.vocab_size);
        const std::vector<std::byte> packed = pack_ids(chunk.ids, narrowest_id_type(job.tokenizer));
        ids_sum.add(packed);
        ids(packed);
        for (const Mark mark : kMarks) {
          std::vector<TokenRange>& block = blocks[static_cast<size_t>(mark)];
          for (const TokenRange range : chunk.ranges(mark)) {
            block.push_back({total + range.begin, total + range.end});
            if (block.size() == kRangesPerBlock) end_block(mark);
          }
        }
        count += std::ssize(chunk.ids);
        total += std::ssize(chunk.ids);
        on_bytes(chunk.bytes);
      });
  std::ranges::for_each(kMarks, end_block);
  add_to_index(std::as_bytes(std::span(counts)));
  add_to_index(as_bytes(ids_sum.hex()));
  index(as_bytes(index_sum.hex()));
}

TokenizedText::TokenizedText(const TextJob& job, const std::filesystem::path& ids,
                             const std::filesystem::path& index)
    : ids_(ids), index_(index), type_(narrowest_id_type(job.tokenizer)), counts_(job.files.size()) {
  const auto counts = std::as_writable_bytes(std::span(counts_));
  const int64_t block_bytes = index_.size() - std::ssize(counts) - 2 * kChecksumDigits;
  WG_REQUIRE(block_bytes >= 0 && block_bytes % sizeof(TokenRange) == 0, "{} is truncated", shown_path(index));
  Checksum sum;
  for (auto left = index_.bytes().first(block_bytes); !left.empty();) {
    BlockHeader header = {};
    std::memcpy(&header, left.data(), sizeof header);
    WG_REQUIRE(header.mark >= 0 && header.mark < std::ssize(blocks_) && header.ranges > 0 &&
                   static_cast<size_t>(header.ranges) <= (left.size() - sizeof header) / sizeof(TokenRange),
               "{} is damaged", shown_path(index));
    const std::span ranges(reinterpret_cast<const TokenRange*>(left.data() + sizeof header), header.ranges);
    const auto block = left.first(sizeof header + ranges.size_bytes());
    sum.add(block);
    blocks_[header.mark].push_back({ranges, ranges.back().end});
    index_.release(block);
    left = left.subspan(block.size());
  }
  const auto rest = index_.bytes().subspan(block_bytes);
  sum.add(rest.first(rest.size() - kChecksumDigits));
  WG_REQUIRE(sum.hex() == as_text(rest.last(kChecksumDigits)), "{} does not match its checksum",
             shown_path(index));
  std::memcpy(counts.data(), rest.data(), counts.size());
  checksum_ = as_text(rest.subspan(counts.size(), kChecksumDigits));
  const int64_t needed = std::accumulate(counts_.begin(), counts_.end(), int64_t{0}) * size_of(type_);
  WG_REQUIRE(ids_.size() == needed, "{} has {} bytes instead of {}", shown_path(ids), ids_.size(), needed);
}

void TokenizedText::verify() const {
  WG_REQUIRE(file_checksum(ids_) == checksum_, "{} does not match its checksum", shown_path(ids_.path()));
}

void TokenizedText::visit(Mark mark, TokenRange range, const std::function<void(TokenRange)>& visit) const {
  const std::vector<Block>& blocks = blocks_[static_cast<size_t>(mark)];
  for (auto block = std::ranges::upper_bound(blocks, range.begin, {}, &Block::end); block != blocks.end();
       ++block) {
    const auto found = overlapping(block->ranges, range);
    const std::vector<TokenRange> copy(found.begin(), found.end());
    index_.require_unchanged();
    index_.release(std::as_bytes(block->ranges));
    for (const TokenRange marked : copy) visit(marked);
    if (block->end >= range.end) return;
  }
}

}  // namespace wg::data
