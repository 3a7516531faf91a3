// --packing, and what `eval` scores.
#include <widegrad/core/file.h>

#include "tests/cli/program.h"
#include "tests/data/samples.h"

namespace wg::testing {
namespace {

/// Twenty records of 4 to 7 bytes, with 34 targets.
Words with_short_records(const Workshop& shop) {
  std::string lines;
  for (int i = 0; i < 20; ++i)
    lines += fmt::format("{{\"prompt\": \"{}^2\", \"completion\": \"{}\"}}\n", i, i * i % 97);
  shop.write("squares.jsonl", lines);
  return {"--data", "squares.jsonl", "--precision", "fp32"};
}

TEST(PackingFlag, ARunKeepsItsRowsAcrossRanksAndResumes) {
  const Workshop shop;
  const Words flags = with_short_records(shop);
  ASSERT_TRUE(exited(shop.train("whole", flags), 0, {"packed 18 records in", "% full", "never stop"}));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--ranks", "2", "--stop-after", "5"}), 0));
  EXPECT_TRUE(exited(shop.train("run", flags + Words{"--packing", "stream"}), 2,
                     {"packing was records and is now stream", "other data"}));
  ASSERT_TRUE(
      exited(shop.train("run", flags + Words{"--packing", "records", "--recompute"}), 0, {"at step 5"}));
  const auto whole = shop.metrics("whole"), run = shop.metrics("run");
  ASSERT_EQ(run.size(), whole.size());
  for (size_t i = 0; i < run.size(); ++i) EXPECT_NEAR(run[i].loss, whole[i].loss, 1e-4) << i + 1;
}

TEST(Eval, SaysWhatItScoresAndWhatItLeavesOut) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--steps", "1"}), 0));
  const Words eval = {"eval", "--model", "run", "--device", "cpu", "--threads", "1", "--json"};
  const auto counts = [&](const Words& flags) {
    const Json result = json_output(shop.run(eval + flags));
    return std::pair(result.get<int>("tokens"), result.get<int>("tokens_left_out"));
  };
  EXPECT_EQ(counts(with_short_records(shop)), std::pair(34, 0));
  shop.write("long.txt", std::string(20, 'x'));
  shop.write("short.txt", "xyz");
  EXPECT_EQ(counts({"--data", "long.txt"}), std::pair(16, 3));
  EXPECT_EQ(counts({"--data", "long.txt", "--packing", "records"}), std::pair(19, 0));
  EXPECT_EQ(counts({"--data", "short.txt"}), std::pair(2, 0));
  EXPECT_TRUE(exited(shop.run(eval + Words{"--data", "long.txt"}), 0, {"leaves out 3 tokens"}));

  // Whichever choice the model prefers, it is right once.
  const std::string question = R"({"prompt": "1", "choices": ["2", "3"], "answer": )";
  shop.write("quiz.jsonl", question + "0}\n" + question + "1}\n");
  const Json quiz = json_output(shop.run(eval + Words{"--data", "quiz.jsonl"}));
  EXPECT_EQ(quiz.get<double>("accuracy"), 0.5);
  EXPECT_EQ(quiz.get<double>("accuracy_norm"), 0.5);
  EXPECT_TRUE(
      exited(shop.run(eval + Words{"--data", "long.txt", "quiz.jsonl"}), 2, {"quiz.jsonl", "long.txt"}));
}

TEST(Shards, EndEveryRecordAndBeginItIfTheTokenizerDoes) {
  const Workshop shop;
  shop.write("tokenizer/tokenizer.json",
             tokenizer_json().insert(1, R"("post_processor":{"type":"TemplateProcessing","single":[)"
                                        R"({"SpecialToken":{"id":"<mask>"}},{"Sequence":{"id":"A"}}],)"
                                        R"("special_tokens":{"<mask>":{"ids":[257]}}},)"));
  shop.write("two.jsonl", "{\"text\": \"a<|endoftext|>\"}\n{\"text\": \"b\"}\n");
  ASSERT_TRUE(exited(shop.run({"tokenize", "two.jsonl", "--tokenizer", "tokenizer", "--out", "two.bin"}), 0));
  // All but the part of the header that names the tokenizer.
  EXPECT_EQ(read_file(shop / "two.bin").replace(512, 24, 24, '\0'),
            llmc_shard<uint16_t>({257, 'a', 256, 257, 'b', 256}));
}

}  // namespace
}  // namespace wg::testing
