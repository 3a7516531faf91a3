// A program that gives no options gets the data that the command gets.
#include <numeric>

#include <widegrad/widegrad.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

/// Its one merge is " R", and <mask> is its beginning token.
data::Tokenizer tokenizer_that_begins() {
  const std::string json =
      tokenizer_json({{"Ġ", "R"}})
          .insert(
              1,
              R"("post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"<mask>"}},)"
              R"({"Sequence":{"id":"A"}}],"special_tokens":{"<mask>":{"ids":[258]}}},)");
  return data::Tokenizer::load(ScratchDir().write("tokenizer.json", json));
}

data::Batch every_row(const data::Dataset& set) {
  std::vector<int64_t> rows(set.size());
  std::iota(rows.begin(), rows.end(), 0);
  return read_batch(set, rows);
}

std::vector<int32_t> every_input(const data::Dataset& set) {
  return every_row(set).inputs.to_vector<int32_t>();
}

std::string twenty_lines_of(const std::string& line) {
  std::string lines;
  for (int i = 0; i < 20; ++i) lines += line + "\n";
  return lines;
}

const std::string kTwentyPairs = twenty_lines_of(R"({"prompt": "a ", "completion": "R"})");

TEST(Defaults, ATokenizerHasTheTokensThatItsFolderAdds) {
  const ScratchDir dir;
  dir.write("tokenizer.json", tokenizer_json());
  dir.write("tokenizer_config.json", R"({"additional_special_tokens": ["<tool>"]})");
  EXPECT_EQ(data::Tokenizer::load(dir.path()).encode("<tool>"), std::vector{258});
  EXPECT_EQ(train::TokenizerSource::open(dir.path()).tokenizer.encode("<tool>"), std::vector{258});
}

TEST(Defaults, ATokenizerMayBeInTheCacheOfTheHub) {
  const ScratchDir dir;
  dir.write("models--a--b/refs/main", "abc123");
  dir.write("models--a--b/snapshots/abc123/tokenizer.json", tokenizer_json());
  EXPECT_EQ(data::Tokenizer::load(dir / "models--a--b").end_of_text(), 256);
}

TEST(Defaults, DocumentsHaveTheirBeginningAndEndTokens) {
  const ScratchDir dir;
  const data::TokenOptions options = {.seq_len = 1, .tokenizer = tokenizer_that_begins()};
  const auto records = dir.write("a.jsonl", "{\"text\": \"ab\"}\n{\"text\": \"c\"}\n");
  EXPECT_EQ(every_input(data::TokenDataset({records}, options)),
            (std::vector<int32_t>{258, 'a', 'b', 257, 258, 'c'}));
  EXPECT_EQ(every_input(data::TokenDataset::from_text("abc", options)),
            (std::vector<int32_t>{258, 'a', 'b'}));
}

TEST(Defaults, APromptAndItsCompletionAreOneText) {
  const ScratchDir dir;
  const data::Batch rows = every_row(data::TokenDataset(
      {dir.write("a.jsonl", kTwentyPairs)}, {.seq_len = 3, .tokenizer = tokenizer_that_begins()}));
  EXPECT_EQ(rows.slice(0, 1).inputs.to_vector<int32_t>(), (std::vector<int32_t>{258, 'a', 256}));
  EXPECT_EQ(rows.slice(0, 1).targets.to_vector<int32_t>(), (std::vector{-100, 256, 257}));
}

TEST(Defaults, ATableIsReadAsRecords) {
  if (!WG_WITH_TABLES) GTEST_SKIP() << "built without Arrow";
  const ScratchDir dir;
  EXPECT_EQ(every_input(data::TokenDataset({dir.write("a.csv", "id,text\n1,ab\n2,cd\n")}, {.seq_len = 1})),
            (std::vector<int32_t>{'a', 'b', 'c'}));
}

TEST(Defaults, ASplitHoldsOutATenthOfEachPath) {
  const ScratchDir dir;
  const data::TokenSplit split = data::TokenDataset::split(
      {dir.write("a.txt", std::string(20, 'a')), dir.write("b.txt", std::string(20, 'b'))}, {},
      {.seq_len = 1});
  EXPECT_EQ(every_input(split.validation), (std::vector<int32_t>{'a', 'a', 'b'}));
}

TEST(Defaults, RecordsWithPromptsAreKeptApart) {
  const ScratchDir dir;
  const auto path = dir.write("a.jsonl", kTwentyPairs);
  const auto first_documents = [](const data::Dataset& set) {
    return every_row(set).slice(0, 1).field(data::kDocumentsField).to_vector<int32_t>();
  };
  const std::vector two_records = {1, 1, 2, 2};
  EXPECT_EQ(first_documents(data::Sources({path}, {}, {.seq_len = 4}).train()), two_records);
  EXPECT_EQ(first_documents(*data::Sources::for_evaluation({path}, {.seq_len = 4}).data), two_records);
  EXPECT_EQ(first_documents(data::TokenDataset({path}, {.seq_len = 4})), two_records);
  EXPECT_EQ(first_documents(data::TokenDataset::split({path}, {path}, {.seq_len = 4}).validation),
            two_records);
}

TEST(Defaults, ChatsTakeTheFormatOfTheTokenizersTemplate) {
  const ScratchDir dir;
  train::TokenizerSource bytes;
  train::set_up_chat(bytes, "chatml");
  bytes.save_in_run(dir.path());
  const data::TokenOptions options = {.seq_len = 30, .tokenizer = data::Tokenizer::load(dir / "tokenizer")};
  const auto path = dir.write(
      "a.jsonl",
      twenty_lines_of(
          R"({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]})"));
  const data::Sources sources({path}, {}, options);
  EXPECT_TRUE(options.tokenizer.decode(every_input(sources.train()))
                  .starts_with("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>"));
  EXPECT_EQ(sources.train().target_count(0), 2);
  EXPECT_EQ(data::TokenDataset({path}, options).size(), 20);
}

TEST(Defaults, FieldsThatContradictEachOtherAreRefused) {
  const ScratchDir dir;
  const auto path = dir.write("a.jsonl", kTwentyPairs);
  const data::ReadOptions both = {.text_field = "prompt", .completion_field = "completion"};
  EXPECT_TRUE(
      refuses([&] { data::Sources({path}, {}, {.seq_len = 4}, {.reading = both}); }, {"give either"}));
}

TEST(Defaults, RecordsAreNotCutInSilence) {
  const ScratchDir dir;
  const auto path = dir.write("a.jsonl", twenty_lines_of(R"({"prompt": "a", "completion": "bcdef"})"));
  const CapturedLog log;
  const data::Sources sources({path}, {}, {.seq_len = 4}, {.packing = data::Packing::records});
  EXPECT_EQ(log.count("cut 20 of 20 records"), 1);
}

TEST(Defaults, AnyEditOfALargeTextChangesItsFingerprint) {
  const ScratchDir dir;
  // A shard makes the data too large to be checked whole.
  const auto shard = dir.write("a.bin", "");
  std::filesystem::resize_file(shard, int64_t{1} << 26);
  const auto fingerprint = [&](char last) {
    const auto text = dir.write("a.txt", std::string(10'000, 'a') + last);
    return data::Sources({text, shard}, {}, {.seq_len = 8}).train().fingerprint();
  };
  EXPECT_NE(fingerprint('b'), fingerprint('c'));
}

}  // namespace
}  // namespace wg::testing
