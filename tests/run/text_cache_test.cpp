// Tokenized text on disk.
#include <numeric>

#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/run/text_cache.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

std::string prompt_records(int count) {
  std::string lines;
  for (int i = 0; i < count; ++i)
    lines += fmt::format("{{\"prompt\": \"{} is\", \"completion\": \" {}\"}}\n", i, i % 7);
  return lines;
}

TEST(TextCache, GivesTheWindowsAndPromptsThatMemoryDoes) {
  const ScratchDir dir;
  dir.write("tokenizer/tokenizer.json", tokenizer_json({{"i", "s"}}));
  const auto tokenizer = train::TokenizerSource::open(dir / "tokenizer");
  // More prompts than a block of the index holds, and a file of tokens between the texts.
  const data::Sources::Paths paths = {
      dir.write("a.jsonl", prompt_records(4200)), dir.write("b.bin", llmc_shard<uint16_t>({1, 2, 3, 4, 5})),
      dir.write("c.txt", "Some plain text."), dir.write("d.jsonl", prompt_records(50))};
  const data::TokenOptions options = {.seq_len = 37, .tokenizer = tokenizer.tokenizer};
  const data::Sources expected(paths, {}, options);

  const auto communicator = dist::Communicator::alone();
  train::TextCache cache(dir.path(), tokenizer, *communicator, num_threads());
  train::TemporaryText temporary(*communicator);
  for (data::TextStore* store : std::vector<data::TextStore*>{&cache, &cache, &temporary}) {
    const data::Sources got(paths, {}, options, {.store = store});
    for (const auto& [ours, theirs] :
         {std::pair{&got.train(), &expected.train()}, {got.validation(), expected.validation()}}) {
      ASSERT_EQ(ours->fingerprint(), theirs->fingerprint());
      std::vector<int64_t> all(ours->size());
      std::iota(all.begin(), all.end(), 0);
      const data::Batch a = read_batch(*ours, all), b = read_batch(*theirs, all);
      EXPECT_EQ(a.inputs.to_vector<int32_t>(), b.inputs.to_vector<int32_t>());
      EXPECT_EQ(a.targets.to_vector<int32_t>(), b.targets.to_vector<int32_t>());
      EXPECT_EQ(count_targets(*ours, all), count_targets(*theirs, all));
    }
  }
}

TEST(TextCache, IsNotUsedWithOtherMergesOrReadingOptions) {
  const ScratchDir dir;
  const data::Sources::Paths paths = {dir.write("a.jsonl", prompt_records(20))};
  const auto communicator = dist::Communicator::alone();
  const CapturedLog log;
  const auto times_tokenized = [&](const std::string& splitter, const data::ReadOptions& reading) {
    dir.write("tokenizer/tokenizer.json", tokenizer_json({{"1", "0"}}, splitter));
    const auto tokenizer = train::TokenizerSource::open(dir / "tokenizer");
    train::TextCache cache(dir.path(), tokenizer, *communicator, num_threads());
    const data::Sources sources(paths, {}, {.seq_len = 4, .tokenizer = tokenizer.tokenizer},
                                {.reading = reading, .store = &cache});
    cache.keep();
    return log.count("tokenizing");
  };
  EXPECT_EQ(times_tokenized(kGpt2Splitter, {}), 1);
  EXPECT_EQ(times_tokenized(kGpt2Splitter, {}), 1);
  EXPECT_EQ(times_tokenized(kSmolLmSplitter, {}), 2);
  EXPECT_EQ(times_tokenized(kSmolLmSplitter, {.text_field = "prompt"}), 3);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir / "tokenized"), {}), 2);
}

TEST(TextCache, AnEditThatASampleWouldMissChangesTheFingerprint) {
  const ScratchDir dir;
  const auto communicator = dist::Communicator::alone();
  train::TemporaryText store(*communicator);
  std::string text(17 << 20, 'a');
  const auto fingerprint = [&] {
    return data::Sources({dir.write("a.txt", text)}, {}, {.seq_len = 4}, {.store = &store})
        .train()
        .fingerprint();
  };
  data::Fingerprint before = fingerprint();
  text[5000] = 'b';
  data::Fingerprint after = fingerprint();
  EXPECT_EQ(after["checksum"], before["checksum"]);
  EXPECT_NE(after, before);
}

}  // namespace
}  // namespace wg::testing
