#include <algorithm>
#include <cstring>
#include <utility>

#include <widegrad/apps/data/corpus.h>
#include <widegrad/core/device.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/launch.h>

namespace wg::data {
namespace {

constexpr int64_t kChecksummedWhole = int64_t{1} << 24;

void require_text_fits(const TextJob& job) {
  const int64_t bytes = job.bytes();
  if (bytes < int64_t{256} << 20) return;
  WG_REQUIRE(
      bytes < usable_memory(Device::cpu(), dist::ranks_on_this_machine()),
      "{}: {} GB of text is too much to tokenize in memory; turn it into shards with `widegrad tokenize`",
      job.files[0].path.string(), bytes / 1'000'000'000);
  logging::info("tokenizing {} MB of text; shards from `widegrad tokenize` would open at once",
                bytes / 1'000'000);
}

}  // namespace

Corpus::Corpus(const std::vector<DataFile>& files, const Tokenizer& tokenizer, int64_t vocab_size,
               const ReadOptions& reading, TextStore* store)
    : vocab_size_(std::min<int64_t>(vocab_size, INT32_MAX)) {
  TextJob job = {{}, tokenizer, vocab_size_, reading};
  std::vector<size_t> places;  // of the job's files among all
  for (size_t i = 0; i < files.size(); ++i) {
    if (files[i].holds_tokens()) continue;
    job.files.push_back(files[i]);
    places.push_back(i);
    formats_.insert(format_name(files[i]));
  }
  // The text is tokenized in one go, and the files of tokens are fitted in between its files.
  const auto start_files_before = [&](size_t end) {
    while (file_starts_.size() < end) {
      const DataFile& file = files[file_starts_.size()];
      file_starts_.push_back(size_);
      if (file.holds_tokens()) add_tokens(file);
    }
  };
  const auto start_text_file = [&](size_t number) { start_files_before(places[number] + 1); };
  if (!job.files.empty()) {
    start_text_file(0);
    store != nullptr ? add_stored_text(job, *store, start_text_file) : add_text(job, start_text_file);
  }
  start_files_before(files.size());
  file_starts_.push_back(size_);
  compute_checksum();
  if (stored_ && size_ > kChecksummedWhole) text_checksum_ = stored_->checksum();
}

Corpus::Corpus(std::string_view text, const Tokenizer& tokenizer, int64_t vocab_size)
    : vocab_size_(vocab_size) {
  const TextChunk chunk = {.ids = tokenizer.encode(text), .documents = 1};
  const auto bad = std::ranges::find_if(chunk.ids, [&](int32_t id) { return id >= vocab_size_; });
  if (bad != chunk.ids.end()) refuse_token_id("the text", bad - chunk.ids.begin(), "", *bad, vocab_size_);
  add_chunk(chunk);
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

void Corpus::add_text(const TextJob& job, const std::function<void(size_t)>& start_file) {
  require_text_fits(job);
  job.run([&](size_t file, const TextChunk& chunk) {
    start_file(file);
    add_chunk(chunk);
  });
}

void Corpus::add_stored_text(const TextJob& job, TextStore& store,
                             const std::function<void(size_t)>& start_file) {
  const TokenizedText& text = stored_.emplace(store.tokens_of(job));
  int64_t first = 0;
  for (size_t file = 0; file < job.files.size(); ++file) {
    start_file(file);
    if (parts_.empty() || !parts_.back().first_in_store) {
      const auto ids = text.ids().bytes().subspan(first * size_of(text.type()));
      parts_.push_back({size_, 0, text.type(), ids, text.ids(), {}, first});
    }
    const int64_t count = text.counts()[file];
    parts_.back().count += count;
    size_ += count;
    first += count;
  }
  documents_.reset();
}

void Corpus::add_chunk(const TextChunk& chunk) {
  if (chunk.ids.empty()) return;
  const int32_t largest = std::ranges::max(chunk.ids);
  const IdType type = largest < 256 ? IdType(uint8_t{}) : largest < 65536 ? IdType(uint16_t{}) : int32_t{};
  parts_.push_back({size_, std::ssize(chunk.ids), type, {}, std::nullopt, pack_ids(chunk.ids, type)});
  for (const Mark mark : {Mark::prompt, Mark::record}) {
    for (const TokenRange range : chunk.ranges(mark))
      marked_[static_cast<size_t>(mark)].push_back({size_ + range.begin, size_ + range.end});
  }
  size_ += std::ssize(chunk.ids);
  if (documents_) *documents_ += chunk.documents;
}

// The sample is also a first check of the ids, before a run has made anything. Saved runs depend on the rule.
void Corpus::compute_checksum() {
  constexpr int64_t kSamples = 256, kSampleTokens = 4096;
  Checksum sum;
  std::vector<int32_t> ids;
  const auto add = [&](int64_t first, int64_t count) {
    ids.resize(count);
    read(first, ids);
    sum.add(std::as_bytes(std::span(ids)));
  };
  if (size_ <= kChecksummedWhole) {
    constexpr int64_t kBlock = int64_t{1} << 18;
    for (int64_t first = 0; first < size_; first += kBlock) add(first, std::min(kBlock, size_ - first));
  } else {
    for (int64_t i = 0; i < kSamples; ++i) add(size_ / kSamples * i, kSampleTokens);
    add(size_ - kSampleTokens, kSampleTokens);
  }
  visit(Mark::prompt, {0, size_}, [&](TokenRange prompt) { sum.add(std::as_bytes(std::span(&prompt, 1))); });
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

void Corpus::visit(Mark mark, TokenRange range, const std::function<void(TokenRange)>& visit) const {
  for (const TokenRange marked : overlapping(marked_[static_cast<size_t>(mark)], range)) visit(marked);
  if (!stored_) return;
  auto part =
      std::ranges::partition_point(parts_, [&](const Part& p) { return p.first + p.count <= range.begin; });
  for (; part != parts_.end() && part->first < range.end; ++part) {
    if (!part->first_in_store) continue;
    const int64_t shift = part->first - *part->first_in_store;
    const TokenRange own = {std::max(range.begin, part->first) - shift,
                            std::min(range.end, part->first + part->count) - shift};
    stored_->visit(mark, own, [&](TokenRange marked) { visit({marked.begin + shift, marked.end + shift}); });
  }
}

std::vector<TokenRange> Corpus::prompts_in(TokenRange range) const {
  std::vector<TokenRange> prompts;
  visit(Mark::prompt, range, [&](TokenRange prompt) { prompts.push_back(prompt); });
  return prompts;
}

}  // namespace wg::data
