// From records to their tokens, and from those to packed rows.
#include <algorithm>
#include <numeric>
#include <random>

#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/data/text_files.h>
#include <widegrad/core/json.h>
#include <widegrad/kernels/softmax.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using Texts = std::vector<std::string>;

/// It merges " R", " Ro" and "ab". If it `begins`, <mask> is its beginning token.
data::Tokenizer record_tokenizer(bool begins, const std::string& splitter = kGpt2Splitter,
                                 const std::string& normalizer = "null") {
  std::string json = tokenizer_json({{"Ġ", "R"}, {"ĠR", "o"}, {"a", "b"}, {"b", "c"}}, splitter, normalizer);
  if (begins) {
    json.insert(1,
                R"("post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"<mask>"}},)"
                R"({"Sequence":{"id":"A"}}],"special_tokens":{"<mask>":{"ids":[261]}}},)");
  }
  return data::Tokenizer::load(ScratchDir().write("tokenizer.json", json));
}

/// The tokens' text, with each run of those that are not scored in [].
std::string spell_scored(const data::Tokenizer& tokenizer, const std::vector<int32_t>& ids,
                         const std::vector<data::TokenRange>& prompts) {
  Texts tokens;
  for (const int32_t id : ids) tokens.emplace_back(tokenizer.token_bytes(id));
  for (const data::TokenRange prompt : prompts) {
    tokens.at(prompt.begin).insert(0, "[");
    tokens.at(prompt.end - 1) += "]";
  }
  return fmt::to_string(fmt::join(tokens, ""));
}

std::string spell_record(const data::Tokenizer& tokenizer, const data::Document& record) {
  const auto [ids, prompts] = data::tokenize_record(record, tokenizer, true);
  return spell_scored(tokenizer, ids, prompts);
}

TEST(RecordTokens, HaveOneBeginningAndOneEnd) {
  const data::Tokenizer plain = record_tokenizer(false), begins = record_tokenizer(true);
  EXPECT_EQ(spell_record(plain, {"A", "B"}), "[A]B<|endoftext|>");
  EXPECT_EQ(spell_record(plain, {"A", "B<|endoftext|>"}), "[A]B<|endoftext|>");
  EXPECT_EQ(spell_record(plain, {"A", ""}), "[A]<|endoftext|>");
  EXPECT_EQ(spell_record(begins, {"A", "B"}), "[<mask>A]B<|endoftext|>");
  EXPECT_EQ(spell_record(begins, {"<mask>A", "B"}), "[<mask>A]B<|endoftext|>");
  EXPECT_EQ(spell_record(begins, {"", "B"}), "<mask>B<|endoftext|>");
  EXPECT_EQ(spell_record(begins, {" ", "Ro"}), "[<mask>] Ro<|endoftext|>");
  EXPECT_EQ(spell_record(begins, {"", "u:1 a:2 u:3", {{6, 7}}}), "[u:1 a:]2[ u:3]");
  EXPECT_EQ(spell_record({}, {"A", "B"}), "[A]B");
}

TEST(RecordTokens, ATokenIsScoredIfAnyOfItLiesInTheCompletion) {
  const data::Tokenizer tokenizer = record_tokenizer(false);
  EXPECT_EQ(data::tokenize_record({"is ", "Ro"}, tokenizer, true).ids, (std::vector{105, 115, 257, 260}));
  EXPECT_EQ(spell_record(tokenizer, {"is ", "Ro"}), "[is] Ro<|endoftext|>");
  EXPECT_EQ(spell_record(tokenizer, {"", "xabab", {{2, 4}}}), "[x]abab");
  // Alone, the prompt would end in other bytes.
  const data::Tokenizer nfc = record_tokenizer(false, kGpt2Splitter, R"({"type":"NFC"})");
  EXPECT_EQ(spell_record(nfc, {"e\u0301e\u0301e", "\u0301!"}), "[\u00e9\u00e9]\u00e9!<|endoftext|>");
  EXPECT_EQ(spell_record(nfc, {"a         ", "<mask>b"}), "[a]<mask>b<|endoftext|>");
}

TEST(RecordTokens, FindTheAnswersOfALongChatWhateverTheTokenizerAddsOrDrops) {
  const data::Tokenizer tokenizer =
      record_tokenizer(false, R"({"type":"ByteLevel","add_prefix_space":true})", R"({"type":"NFC"})");
  data::Document chat;
  std::string expected = "[ ";
  for (int turn = 0; turn < 60; ++turn) {
    chat.text += fmt::format("e\u0301{}?  <mask>  ", turn);
    const size_t begin = chat.text.size();
    chat.text += "o\u0308k<|endoftext|>";
    chat.answers.push_back({begin, chat.text.size()});
    expected += fmt::format("\u00e9{}?<mask>] \u00f6k<|endoftext|>[ ", turn);
  }
  chat.text += "x";
  EXPECT_EQ(spell_record(tokenizer, chat), expected + "x]");
}

TEST(RecordTokens, ATextFileEndsOnlyWhereAnotherFileFollows) {
  const ScratchDir dir;
  const data::Tokenizer tokenizer = record_tokenizer(true);
  const auto spell_files = [&](const data::Sources::Paths& paths) {
    std::string all;
    data::TextEncoder(tokenizer).encode(data::find_data_files(paths),
                                        [&](const data::DataFile&, const data::TextChunk& chunk) {
                                          all += spell_scored(tokenizer, chunk.ids, chunk.prompts);
                                        });
    return all;
  };
  const auto text = dir.write("a.txt", "T"), ended = dir.write("b.txt", "<mask>U<|endoftext|>"),
             records = dir.write("c.jsonl", "{\"text\": \"V\"}\n{\"prompt\": \"P\", \"completion\": \"C\"}");
  EXPECT_EQ(spell_files({text}), "<mask>T");
  EXPECT_EQ(spell_files({ended, text, records}),
            "<mask>U<|endoftext|><mask>T<|endoftext|><mask>V<|endoftext|>[<mask>P]C<|endoftext|>");
}

/// Each word is a record, whose prompt ends with its first ":".
std::string records_file(const Texts& words) {
  std::string lines;
  for (const std::string& word : words) {
    const size_t prompt = word.find(':') + 1;
    lines +=
        Json::object({{"prompt", word.substr(0, prompt)}, {"completion", word.substr(prompt)}}).line() + "\n";
  }
  return lines;
}

/// For bytes: each document's first input and then its targets, with _ for one that is not scored. Sorted.
Texts documents_of_rows(const data::Dataset& set) {
  Texts documents;
  for (int64_t row = 0; row < set.size(); ++row) {
    const data::Batch batch = read_batch(set, {&row, 1});
    const auto inputs = batch.inputs.to_vector<int32_t>(), targets = batch.targets.to_vector<int32_t>(),
               ids = batch.field(data::kDocumentsField).to_vector<int32_t>();
    EXPECT_EQ(set.target_count(row),
              std::ssize(targets) - std::ranges::count(targets, kernels::kIgnoreTarget));
    for (size_t i = 0; i < ids.size() && ids[i] != 0; ++i) {
      if (i == 0 || ids[i] != ids[i - 1]) documents.emplace_back(1, char(inputs[i]));
      documents.back() += targets[i] == kernels::kIgnoreTarget ? '_' : char(targets[i]);
    }
  }
  std::ranges::sort(documents);
  return documents;
}

TEST(Packing, CutsLongRecordsAndDropsThoseWithNothingToScore) {
  const ScratchDir dir;
  const auto path =
      dir.write("a.jsonl", records_file({"a:1", "bb:2345", "cc:234567", "dddddd:89", "e:", "f:12"}));
  const data::EvaluationSet set = data::Sources::for_evaluation({path}, {.seq_len = 6});
  EXPECT_EQ(documents_of_rows(*set.data), (Texts{"a_1", "b__2345", "c__2345", "f_12"}));
  EXPECT_EQ(set.data->size(), 3);
  EXPECT_EQ(set.tokens_left_out, 4);
  ASSERT_EQ(set.warnings.size(), 2);
  EXPECT_TRUE(
      set.warnings[0].ends_with("cut 2 of 6 records at the end, to fit --seq-len 6, which loses 4 targets"));
  EXPECT_TRUE(set.warnings[1].ends_with("dropped 2 of 6 records, with nothing to score within --seq-len 6"));
  EXPECT_TRUE(refuses([&] { data::Sources({path}, {}, {.seq_len = 1}); }, {"raise --seq-len"}));

  const auto alone = data::Sources::for_evaluation({path}, {.seq_len = 99},
                                                   {.packing = data::Packing::records, .shares_rows = false})
                         .data;
  EXPECT_EQ(alone->size(), 5);
  EXPECT_EQ(alone->layout().input_shape[0], 8);
  EXPECT_TRUE(alone->layout().fields.empty());
}

TEST(Packing, FillsItsRowsAndHoldsOutWholeRecords) {
  const ScratchDir dir;
  std::mt19937 random(1);
  Texts words(500), expected;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string answer = fmt::to_string(i) + std::string(random() % 60, 'x');
    words[i] = "q:" + answer;
    expected.push_back("q_" + answer);
  }
  const data::Sources sources({dir.write("a.jsonl", records_file(words))}, {}, {.seq_len = 128});
  const data::RecordCounts counts = sources.records().value();
  EXPECT_GT(counts.filled, 0.98 * counts.places);
  EXPECT_NEAR(counts.records, 450, 10);
  Texts both = documents_of_rows(sources.train());
  EXPECT_EQ(std::ssize(both), counts.records);
  std::ranges::copy(documents_of_rows(*sources.validation()), std::back_inserter(both));
  std::ranges::sort(both);
  std::ranges::sort(expected);
  EXPECT_EQ(both, expected);
}

TEST(Packing, ItsRowsAreFixed) {
  const ScratchDir dir;
  const auto path = dir.write("a.jsonl", records_file({"a:1", "b:123", "c:2", "d:12", "e:1234", "f:3"}));
  const auto rows = data::Sources::for_evaluation({path}, {.seq_len = 7}).data;
  // Saved runs depend on them.
  const auto ids = read_batch(*rows, std::vector<int64_t>{0, 1, 2}).inputs.to_vector<int32_t>();
  EXPECT_EQ(std::string(ids.begin(), ids.end()), std::string("e:123a:b:12d:1c:f:\0\0\0", 21));
}

TEST(Packing, TextBesidePromptsLosesNothing) {
  const ScratchDir dir;
  const auto prompts = dir.write("a.jsonl", records_file({"a:1", "b:2"})),
             text = dir.write("b.txt", "0123456789"),
             texts = dir.write("c.jsonl", records_file({"uvw", "xyz"})),
             shard = dir.write("d.bin", llmc_shard<uint16_t>({'A', 'B', 'C'}));
  const auto documents = [](const data::Sources::Paths& paths, data::Packing packing) {
    return documents_of_rows(
        *data::Sources::for_evaluation(paths, {.seq_len = 4}, {.packing = packing}).data);
  };
  EXPECT_EQ(documents({text, prompts, shard, texts}, data::Packing::by_kind),
            (Texts{"01234", "45678", "89", "ABC", "a_1", "b_2", "uvwxy", "yz"}));
  EXPECT_EQ(documents({text, texts}, data::Packing::records), (Texts{"01234", "45678", "89", "uvw", "xyz"}));
  EXPECT_TRUE(refuses([&] { documents({texts, shard}, data::Packing::records); }, {"d.bin holds tokens"}));
  EXPECT_FALSE(data::Sources::for_evaluation({text, texts}, {.seq_len = 4}).records);
  EXPECT_FALSE(
      data::Sources::for_evaluation({prompts}, {.seq_len = 4}, {.packing = data::Packing::stream}).records);

  const data::Sources mixed({prompts, text}, {texts}, {.seq_len = 5}, {.mix = {1, 1}});
  EXPECT_EQ(documents_of_rows(mixed.train()), (Texts{"012345", "56789", "a_1", "b_2"}));
}

TEST(Packing, WarnsThatAnswersOnBytesNeverStop) {
  const ScratchDir dir;
  const auto path = dir.write("a.jsonl", records_file({"a:1", "b:2"}));
  const CapturedLog log;
  data::Sources({path}, {}, {.seq_len = 64, .tokenizer = record_tokenizer(false)}).log();
  EXPECT_EQ(log.count("never stop"), 0);
  EXPECT_EQ(log.count("packed 2 records in 1 row of 6 tokens, 100.0% full"), 1);
  data::Sources({path}, {}, {.seq_len = 64}).log();
  EXPECT_EQ(log.count("never stop"), 1);
}

}  // namespace
}  // namespace wg::testing
