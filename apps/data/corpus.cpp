#include <algorithm>
#include <cstring>
#include <utility>

#include <widegrad/apps/data/corpus.h>
#include <widegrad/apps/data/unnamed_file.h>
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

TokenizedText tokenize_in_memory(const TextJob& job) {
  require_text_fits(job);
  UnnamedFile ids, index;
  write_tokenized_text(
      job, [&](auto bytes) { ids.append(bytes); }, [&](auto bytes) { index.append(bytes); },
      [](int64_t /*bytes*/) {});
  return {job, ids.path(), index.path()};
}

}  // namespace

Corpus::Corpus(const std::vector<DataFile>& files, const Tokenizer& tokenizer, int64_t vocab_size,
               const ReadOptions& reading, TextStore* store)
    : vocab_size_(std::min<int64_t>(vocab_size, INT32_MAX)) {
  TextJob job = {{}, tokenizer, vocab_size_, reading};
  std::ranges::remove_copy_if(files, std::back_inserter(job.files), &DataFile::holds_tokens);
  if (!job.files.empty()) {
    if (!reading.chat) job.reading.chat = own_chat_format(tokenizer);
    text_ =
        std::make_shared<TokenizedText>(store != nullptr ? store->tokens_of(job) : tokenize_in_memory(job));
  }
  int64_t text_files = 0, text_tokens = 0;
  std::vector<TokenFile> token_files;
  for (const DataFile& file : files) {
    const int64_t first = size();
    if (file.holds_tokens()) {
      const TokenFile& tokens = token_files.emplace_back(open_token_file(file));
      const int64_t count = std::ssize(tokens.ids) / size_of(tokens.type);
      parts_.push_back({{first, first + count}, first, tokens.ids, tokens.type, tokens.file, false});
      tokens.file.release(tokens.file.bytes());
    } else {
      const int64_t count = text_->counts()[text_files++];
      parts_.push_back({{first, first + count},
                        first - text_tokens,
                        text_->ids().bytes(),
                        text_->type(),
                        text_->ids(),
                        true});
      text_tokens += count;
    }
  }
  compute_checksums(token_files, store);
}

Corpus::Corpus(const Corpus& whole, std::span<const TokenRange> ranges)
    : vocab_size_(whole.vocab_size_),
      text_(whole.text_),
      checksum_(whole.checksum_),
      text_checksum_(whole.text_checksum_),
      tokens_checksum_(whole.tokens_checksum_) {
  for (const TokenRange range : ranges) {
    for (Part part : whole.parts_in(range)) {
      const TokenRange kept = part.range.within(range);
      part.range = {size(), size() + kept.size()};
      part.shift += size() - kept.begin;
      parts_.push_back(std::move(part));
    }
  }
}

// The sample is also a first check of the ids, before a run has made anything. Saved runs depend on the rule.
void Corpus::compute_checksums(const std::vector<TokenFile>& token_files, TextStore* store) {
  constexpr int64_t kSamples = 256, kSampleTokens = 4096;
  Checksum sum;
  std::vector<int32_t> ids;
  const auto add = [&](int64_t first, int64_t count) {
    ids.resize(count);
    read(first, ids);
    sum.add(std::as_bytes(std::span(ids)));
  };
  if (size() <= kChecksummedWhole) {
    constexpr int64_t kBlock = int64_t{1} << 18;
    for (int64_t first = 0; first < size(); first += kBlock) add(first, std::min(kBlock, size() - first));
  } else {
    for (int64_t i = 0; i < kSamples; ++i) add(size() / kSamples * i, kSampleTokens);
    add(size() - kSampleTokens, kSampleTokens);
    if (text_) text_checksum_ = text_->checksum();
    if (!token_files.empty()) {
      tokens_checksum_ = std::async(std::launch::deferred, [token_files, store] {
        return store != nullptr ? store->checksum_of(token_files)
                                : checksum_of_ids(token_files, [](int64_t /*bytes*/) {});
      });
      if (store != nullptr) tokens_checksum_.get();
    }
  }
  visit(Mark::prompt, {0, size()}, [&](TokenRange prompt) { sum.add(std::as_bytes(std::span(&prompt, 1))); });
  checksum_ = sum.hex();
}

std::map<std::string, std::string> Corpus::checksums() const {
  std::map<std::string, std::string> sums = {{"checksum", checksum_}};
  if (!text_checksum_.empty()) sums["text_checksum"] = text_checksum_;
  if (tokens_checksum_.valid()) sums["tokens_checksum"] = tokens_checksum_.get();
  return sums;
}

std::span<const Corpus::Part> Corpus::parts_in(TokenRange range) const {
  const auto first =
      std::ranges::partition_point(parts_, [&](const Part& p) { return p.range.end <= range.begin; });
  return {first, std::partition_point(first, parts_.end(),
                                      [&](const Part& p) { return p.range.begin < range.end; })};
}

void Corpus::read(int64_t first, std::span<int32_t> out) const {
  WG_REQUIRE(first >= 0 && first <= size() - std::ssize(out),
             "{} tokens from number {} on are outside data of {}", out.size(), first, size());
  const TokenRange range = {first, first + std::ssize(out)};
  for (const Part& part : parts_in(range)) {
    const TokenRange own = part.range.within(range);
    read_part(part, own.begin - part.shift, out.subspan(own.begin - first, own.size()));
  }
}

void Corpus::read_part(const Part& part, int64_t first, std::span<int32_t> out) const {
  const int64_t width = size_of(part.type);
  const auto bytes = part.ids.subspan(first * width, out.size() * width);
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
  part.file.require_unchanged();
  part.file.release(bytes);
  if (done < std::ssize(out)) {
    const int64_t offset = bytes.data() - part.file.bytes().data() + done * width;
    refuse_token_id(part.file.path().string(), first + done, fmt::format(" (byte {})", offset), id,
                    vocab_size_);
  }
}

void Corpus::visit(Mark mark, TokenRange range, const std::function<void(TokenRange)>& visit) const {
  for (const Part& part : parts_in(range)) {
    if (!part.is_text) continue;
    const TokenRange own = part.range.within(range);
    text_->visit(mark, {own.begin - part.shift, own.end - part.shift}, [&](TokenRange marked) {
      visit(TokenRange{marked.begin + part.shift, marked.end + part.shift}.within(part.range));
    });
  }
}

void Corpus::visit_sequences(TokenRange range, const std::function<void(TokenRange)>& visit) const {
  std::vector<int64_t> starts;
  this->visit(Mark::sequel, range, [&](TokenRange sequel) { starts.push_back(sequel.begin); });
  auto next = starts.begin();
  this->visit(Mark::record, range, [&](TokenRange record) {
    for (; next != starts.end() && *next < record.end; ++next)
      visit({std::exchange(record.begin, *next), *next});
    visit(record);
  });
}

int64_t Corpus::prompt_tokens(TokenRange range) const {
  int64_t count = 0;
  visit(Mark::prompt, range, [&](TokenRange prompt) { count += prompt.within(range).size(); });
  return count;
}

}  // namespace wg::data
