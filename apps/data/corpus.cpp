#include <algorithm>
#include <cstring>
#include <utility>

#include <widegrad/apps/data/corpus.h>
#include <widegrad/core/device.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

[[noreturn]] void refuse_token_id(const std::filesystem::path& path, int64_t number, std::string_view place,
                                  int64_t id, int64_t vocab_size) {
  refuse(
      "{}: token {}{} has id {}, outside the vocabulary of {}; use the model and tokenizer that the data is "
      "for",
      path.string(), number, place, id, vocab_size);
}

void require_text_fits(const std::vector<DataFile>& files) {
  int64_t bytes = 0;
  for (const DataFile& file : files) bytes += file.holds_tokens() ? 0 : file.bytes;
  if (bytes < int64_t{256} << 20) return;
  WG_REQUIRE(
      bytes < device_info(Device::cpu()).memory_bytes,
      "{}: {} GB of text is too much to tokenize in memory; turn it into shards with `widegrad tokenize`",
      files[0].path.string(), bytes / 1'000'000'000);
  logging::info("tokenizing {} MB of text; shards from `widegrad tokenize` would open at once",
                bytes / 1'000'000);
}

}  // namespace

Corpus::Corpus(const std::vector<DataFile>& files, const Tokenizer& tokenizer, int64_t vocab_size)
    : vocab_size_(std::min<int64_t>(vocab_size, INT32_MAX)) {
  require_text_fits(files);
  TextEncoder encoder(tokenizer, tokenizer.end_of_text());
  for (auto file = files.begin(); file != files.end();) {
    const auto tokens = std::find_if(file, files.end(), std::mem_fn(&DataFile::holds_tokens));
    add_text({file, tokens}, encoder);
    file = tokens;
    if (file != files.end()) add_tokens(*file++);
  }
  compute_checksum();
}

Corpus::Corpus(std::string_view text, const Tokenizer& tokenizer, int64_t vocab_size)
    : vocab_size_(vocab_size) {
  add_chunk({.ids = tokenizer.encode(text), .documents = 1}, "the text", 0);
  compute_checksum();
}

void Corpus::add_tokens(const DataFile& file) {
  const TokenFile tokens = open_token_file(file);
  const int64_t count = std::ssize(tokens.ids) / size_of(tokens.type);
  parts_.push_back({size_, count, tokens.type, tokens.ids, tokens.file});
  size_ += count;
  formats_.insert(tokens.format);
  documents_ = documents_ && tokens.documents ? std::optional(*documents_ + *tokens.documents) : std::nullopt;
  tokens.file.release(tokens.file.bytes());
}

void Corpus::add_text(std::span<const DataFile> files, TextEncoder& encoder) {
  for (const DataFile& file : files) formats_.insert(file.format == FileFormat::text ? "text" : "JSON Lines");
  const DataFile* current = nullptr;
  int64_t start_of_file = 0;
  encoder.encode(files, [&](const DataFile& file, const TextChunk& chunk) {
    if (std::exchange(current, &file) != &file) start_of_file = size_;
    add_chunk(chunk, file.path, start_of_file);
  });
}

void Corpus::add_chunk(const TextChunk& chunk, const std::filesystem::path& path, int64_t start_of_file) {
  if (chunk.ids.empty()) return;
  const auto largest = std::ranges::max_element(chunk.ids);
  if (*largest >= vocab_size_) {
    const auto bad = std::ranges::find_if(chunk.ids, [&](int32_t id) { return id >= vocab_size_; });
    refuse_token_id(path, size_ - start_of_file + (bad - chunk.ids.begin()), "", *bad, vocab_size_);
  }
  const IdType type = *largest < 256 ? IdType(uint8_t{}) : *largest < 65536 ? IdType(uint16_t{}) : int32_t{};
  parts_.push_back({size_, std::ssize(chunk.ids), type, {}, std::nullopt, pack_ids(chunk.ids, type)});
  for (const TokenRange& prompt : chunk.prompts)
    prompts_.push_back({size_ + prompt.begin, size_ + prompt.end});
  size_ += std::ssize(chunk.ids);
  if (documents_) *documents_ += chunk.documents;
}

// The sample is also a first check of the ids, before a run has made anything. Saved runs depend on the rule.
void Corpus::compute_checksum() {
  constexpr int64_t kWholeUpTo = int64_t{1} << 24, kSamples = 256, kSampleTokens = 4096;
  Checksum sum;
  std::vector<int32_t> ids;
  const auto add = [&](int64_t first, int64_t count) {
    ids.resize(count);
    read(first, ids);
    sum.add(std::as_bytes(std::span(ids)));
  };
  if (size_ <= kWholeUpTo) {
    constexpr int64_t kBlock = int64_t{1} << 18;
    for (int64_t first = 0; first < size_; first += kBlock) add(first, std::min(kBlock, size_ - first));
  } else {
    for (int64_t i = 0; i < kSamples; ++i) add(size_ / kSamples * i, kSampleTokens);
    add(size_ - kSampleTokens, kSampleTokens);
  }
  sum.add(std::as_bytes(std::span(prompts_)));
  checksum_ = sum.hex();
}

void Corpus::read(int64_t first, std::span<int32_t> out) const {
  WG_REQUIRE(first >= 0 && first <= size_ - std::ssize(out),
             "{} tokens from number {} on are outside data of {}", out.size(), first, size_);
  auto part = std::ranges::partition_point(parts_, [&](const Part& p) { return p.first + p.count <= first; });
  for (; !out.empty(); ++part) {
    const int64_t count = std::min<int64_t>(std::ssize(out), part->first + part->count - first);
    read_part(*part, first - part->first, out.first(count));
    first += count;
    out = out.subspan(count);
  }
}

void Corpus::read_part(const Part& part, int64_t first, std::span<int32_t> out) const {
  const int64_t width = size_of(part.type);
  const auto bytes =
      (part.file ? part.ids : std::span(part.owned)).subspan(first * width, out.size() * width);
  int64_t done = 0, id = 0;
  const auto unpack = [&](auto stored) {
    for (; done < std::ssize(out); ++done) {
      std::memcpy(&stored, bytes.data() + done * sizeof stored, sizeof stored);
      id = stored;  // NOLINT(bugprone-signed-char-misuse): int8 ids are numbers
      if (id < 0 || id >= vocab_size_) return;
      out[done] = static_cast<int32_t>(id);
    }
  };
  std::visit(unpack, part.type);
  if (!part.file) return;
  part.file->require_unchanged();
  part.file->release(bytes);
  if (done < std::ssize(out)) {
    const int64_t offset = bytes.data() - part.file->bytes().data() + done * width;
    refuse_token_id(part.file->path(), first + done, fmt::format(" (byte {})", offset), id, vocab_size_);
  }
}

std::span<const TokenRange> Corpus::prompts_in(TokenRange range) const {
  return {
      std::ranges::partition_point(prompts_, [&](TokenRange prompt) { return prompt.end <= range.begin; }),
      std::ranges::partition_point(prompts_, [&](TokenRange prompt) { return prompt.begin < range.end; })};
}

}  // namespace wg::data
