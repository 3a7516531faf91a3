// What is held out, and what a folder or a shard may not bring into training.
#include <numeric>
#include <set>

#include <widegrad/apps/data/shard_writer.h>
#include <widegrad/apps/data/sources.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using Names = std::multiset<int>;

/// A record of 8 tokens for each number, which it holds as <NNN>.
std::string numbered(const std::vector<int>& numbers, bool with_prompts) {
  std::string lines;
  for (const int number : numbers) {
    lines += with_prompts ? fmt::format(R"({{"prompt": "<{:03}>", "completion": "yes"}})", number)
                          : fmt::format(R"({{"text": "<{:03}>yes"}})", number);
    lines += "\n";
  }
  return lines;
}

std::vector<int> up_to(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Names numbers_in(const data::Dataset& set) {
  std::vector<int64_t> rows(set.size());
  std::iota(rows.begin(), rows.end(), 0);
  const std::vector<int32_t> ids = read_batch(set, rows).inputs.to_vector<int32_t>();
  const std::string text(ids.begin(), ids.end());
  Names found;
  for (size_t at = text.find('<'); at < text.size() - 4; at = text.find('<', at + 1))
    found.insert(std::stoi(text.substr(at + 1, 3)));
  return found;
}

TEST(HeldOut, RecordsAreChosenByContentWhateverTheirOrder) {
  const ScratchDir dir;
  std::vector<int> numbers = up_to(200);
  const data::Sources sorted({dir.write("a.jsonl", numbered(numbers, true))}, {}, {.seq_len = 16});
  std::ranges::reverse(numbers);
  const data::Sources reversed({dir.write("b.jsonl", numbered(numbers, true))}, {}, {.seq_len = 16});
  const Names held = numbers_in(*sorted.validation());
  EXPECT_EQ(held.size(), 20);
  EXPECT_EQ(held, numbers_in(*reversed.validation()));
  EXPECT_EQ(numbers_in(sorted.train()).size(), 180);
  // The last twentieth of the file is not held out whole.
  EXPECT_LT(std::distance(held.lower_bound(190), held.end()), 5);

  const data::Sources stream({dir.write("c.jsonl", numbered(numbers, false))}, {}, {.seq_len = 159});
  EXPECT_EQ(numbers_in(*stream.validation()), held);
}

TEST(HeldOut, CopiesStayOnOneSideInAnySource) {
  const ScratchDir dir;
  const std::string fifty = numbered(up_to(50), true);
  const data::Sources sources(
      {dir.write("a.jsonl", fifty + fifty), dir.write("b.jsonl", numbered(up_to(200), true))}, {},
      {.seq_len = 16});
  const Names trained = numbers_in(sources.train()), held = numbers_in(*sources.validation());
  EXPECT_EQ(trained.size() + held.size(), 300);
  EXPECT_GE(held.size(), 30);
  for (const int number : held) EXPECT_EQ(trained.count(number), 0) << number;
}

TEST(HeldOut, EverySourceKeepsSomethingToTrainOn) {
  const ScratchDir dir;
  const auto all = dir.write("all.jsonl", numbered(up_to(100), true));
  const int held = *numbers_in(*data::Sources({all}, {}, {.seq_len = 16}).validation()).begin();
  const auto copies = dir.write("copies.jsonl", numbered(std::vector(30, held), true));
  const data::Sources mixed({all, copies}, {}, {.seq_len = 16}, {.mix = {1, 1}});
  EXPECT_EQ(numbers_in(mixed.train()).count(held), 31);
  const data::Sources alone({copies}, {}, {.seq_len = 16}, {.held_out = {.most_tokens = 16}});
  EXPECT_EQ(numbers_in(alone.train()).size(), 30);
  EXPECT_EQ(alone.validation(), nullptr);
}

TEST(HeldOut, NoMoreThanValidationReads) {
  const ScratchDir dir;
  const data::SourceOptions limited = {.held_out = {.most_tokens = 64}};
  const data::Sources text({dir.write("a.txt", std::string(10'000, 'a'))}, {}, {.seq_len = 16}, limited);
  EXPECT_EQ(text.validation()->size(), 4);
  EXPECT_EQ(text.summaries()[0].train_tokens, 10'000 - 65);
  const data::Sources records({dir.write("a.jsonl", numbered(up_to(900), true))}, {}, {.seq_len = 16},
                              limited);
  EXPECT_EQ(numbers_in(*records.validation()).size(), 8);
  EXPECT_EQ(numbers_in(records.train()).size(), 892);
}

TEST(HeldOut, ASmallSetsRowsShrinkAndCutNoRecord) {
  const ScratchDir dir;
  const std::string longer =
      fmt::format(R"({{"prompt": "<999>", "completion": "{}"}})", std::string(30, 'y'));
  const auto file = dir.write("a.jsonl", numbered(up_to(100), true) + longer);
  const data::Sources records({file}, {}, {.seq_len = 512}, {.least_rows = 50});
  EXPECT_EQ(records.train().layout().input_shape[0], 48);
  EXPECT_EQ(records.records().value().cut, 0);
  EXPECT_GE(records.train().size(), 50);
  EXPECT_EQ(records.seq_len(), 512);
  const data::Sources text({dir.write("a.txt", std::string(4000, 'a'))}, {}, {.seq_len = 512},
                           {.least_rows = 50});
  EXPECT_EQ(text.seq_len(), 64);
  EXPECT_GE(text.train().size(), 50);
}

TEST(HeldOut, AFolderGivesOneSplitOfTokensTooAndWhateverItsTrainingFilesAreCalled) {
  const ScratchDir dir;
  dir.write("set/web_train_000001.bin", llmc_shard<uint16_t>(std::vector<int64_t>(300, 1)));
  dir.write("set/web_val_000000.bin", llmc_shard<uint16_t>(std::vector<int64_t>(40, 2)));
  dir.write("set/test.bin", llmc_shard<uint16_t>(std::vector<int64_t>(50, 3)));
  const data::Sources sources({dir / "set"}, {dir / "set"}, {.seq_len = 8});
  EXPECT_EQ(sources.summaries()[0].train_tokens, 300);
  EXPECT_EQ(sources.validation_tokens(), 40);

  dir.write("wiki/wiki.bin", llmc_shard<uint16_t>(std::vector<int64_t>(300, 1)));
  dir.write("wiki/wiki_test.bin", llmc_shard<uint16_t>(std::vector<int64_t>(50, 3)));
  EXPECT_EQ(data::TokenDataset({dir / "wiki"}, {.seq_len = 8}).tokens(), 300);
  dir.write("texts/book.txt", std::string(100, 'a'));
  dir.write("texts/test.txt", std::string(50, 'b'));
  EXPECT_EQ(data::TokenDataset({dir / "texts"}, {.seq_len = 8}).tokens(), 100);
}

TEST(Shards, GoOnlyWithTheTokenizerThatMadeThem) {
  const ScratchDir dir;
  const auto bpe = [&](const char* first, const char* second) {
    return data::Tokenizer::load(dir.write("tokenizer.json", tokenizer_json({{first, second}})));
  };
  const auto shard = [&](const char* name, const data::Tokenizer& tokenizer) {
    data::ShardWriter writer(dir / name, data::vocabulary_of(tokenizer, tokenizer.vocab_size()));
    writer.write(std::vector<int32_t>(100, 5));
    return writer.finish()[0];
  };
  const data::Tokenizer one = bpe("a", "b"), other = bpe("c", "d");
  const auto a = shard("a.bin", one), b = shard("b.bin", other),
             text = dir.write("a.txt", std::string(100, 'a'));
  const auto opening = [](const data::Sources::Paths& train, const data::Sources::Paths& val,
                          const data::Tokenizer& tokenizer) {
    return [=] { data::Sources(train, val, {.seq_len = 8, .vocab_size = 300, .tokenizer = tokenizer}); };
  };
  EXPECT_NO_THROW(opening({a, text}, {}, one)());
  EXPECT_NO_THROW(opening({a}, {}, {})());  // as a preset does that is told of no tokenizer
  EXPECT_TRUE(refuses(opening({a}, {}, other), {"a.bin", "another tokenizer"}));
  EXPECT_TRUE(refuses(opening({a, text}, {}, {}), {"a.bin", "the bytes"}));
  EXPECT_TRUE(refuses(opening({a}, {b}, {}), {"a.bin", "b.bin", "different tokenizers"}));
}

}  // namespace
}  // namespace wg::testing
