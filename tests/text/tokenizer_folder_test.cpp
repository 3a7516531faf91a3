// SentencePiece-style BPE, and the settings beside a tokenizer.json.
#include <random>

#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/text/unicode.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

data::Tokenizer with_settings(const std::string& json, const std::string& config = "{}",
                              const std::string& model = "{}") {
  return data::Tokenizer::parse(
      {{"tokenizer.json", json}, {"tokenizer_config.json", config}, {"config.json", model}}, "model");
}

std::string spelled_tokens(const data::Tokenizer& tokenizer, std::string_view text) {
  std::vector<std::string> tokens;
  for (const int32_t id : tokenizer.encode(text)) tokens.push_back(tokenizer.spelling(id));
  return fmt::to_string(fmt::join(tokens, " "));
}

TEST(SentencePiece, MarksSpacesInEachStyle) {
  const auto spelled = [](const std::string& style) {
    const data::Tokenizer tokenizer = with_settings(sentencepiece_json(style));
    return spelled_tokens(tokenizer, "a<s>a") + " | " + spelled_tokens(tokenizer, " ab b");
  };
  EXPECT_EQ(spelled(kLegacySpaces), "▁a <s> ▁a | ▁ ▁a b▁b");
  EXPECT_EQ(spelled(kMetaspace), "▁a <s> a | ▁a b▁b");
  EXPECT_EQ(spelled(kReplacedSpaces), "a <s> a | ▁a b▁b");
}

TEST(SentencePiece, FallsBackToBytesAndThenToOneUnknown) {
  const data::Tokenizer tokenizer = with_settings(sentencepiece_json(kMetaspace));
  EXPECT_EQ(spelled_tokens(tokenizer, "é中中a"), "▁ <0xC3> <0xA9> <unk> a");
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("aé b")), "aé b");
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("a"), data::Place::inside), " a");
  EXPECT_EQ(tokenizer.end_of_text(), 2);
}

TEST(SentencePiece, DecodesTheMarksOfAnAddedTokenAsSpaces) {
  const data::Tokenizer tokenizer = with_settings(
      sentencepiece_json(kReplacedSpaces),
      R"({"added_tokens_decoder": {"9": {"content": "b▁", "normalized": false}, "11": {"content": "▁▁", "normalized": false}}})");
  EXPECT_EQ(tokenizer.encode("b ▁▁"), (std::vector{9, 11}));
  EXPECT_EQ(tokenizer.decode(std::vector{9, 11, 1}), "b   <s>");
  EXPECT_EQ(tokenizer.spelling(11), "▁▁");
}

TEST(SentencePiece, ALongFileHasTheIdsOfOneText) {
  std::mt19937 random(1);
  const char* const parts[] = {"a", "b", " ", "  ", "<s>", "é", "中"};
  std::string unit = "a";
  while (unit.size() < 1000) unit += parts[random() % std::size(parts)];
  unit += "éa";
  for (const std::string& style : {kLegacySpaces, kMetaspace, kReplacedSpaces}) {
    const data::Tokenizer tokenizer = with_settings(sentencepiece_json(style));
    // No merge joins two of these units.
    std::vector<int32_t> expected = tokenizer.encode(unit), ids;
    const std::vector<int32_t> twice = tokenizer.encode(unit + unit);
    const std::vector<int32_t> later(twice.begin() + std::ssize(expected), twice.end());
    std::string text = unit;
    for (; text.size() < 600'000; text += unit) expected.insert(expected.end(), later.begin(), later.end());
    const ScratchDir dir;
    data::TextEncoder(tokenizer, {}, false)
        .encode(data::find_data_files({dir.write("long.txt", text)}, {}, {}),
                [&](const data::DataFile&, data::TextChunk& chunk) {
                  ids.insert(ids.end(), chunk.ids.begin(), chunk.ids.end());
                });
    EXPECT_TRUE(ids == expected) << style;
    EXPECT_TRUE(tokenizer.encode(text) == expected) << style;
  }
}

TEST(TokenizerFolder, ItsSettingsChangeTheIdsAndSurviveItsOwnFiles) {
  const std::string bytes = tokenizer_json(), legacy = sentencepiece_json(kLegacySpaces);
  const std::array<std::string, 4> cases[] = {
      {bytes, R"({"split_special_tokens": true})", "<|endoftext|>", "< | e n d o f t e x t | >"},
      {bytes, R"({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true})", "a", "Ġ a"},
      {bytes, R"({"additional_special_tokens": ["<x>"]})", "<x>", "<x>"},
      {legacy, R"({"tokenizer_class": "LlamaTokenizer", "legacy": false})", "a<s>a", "▁a <s> a"},
      {legacy, R"({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": false})", "a", "a"},
      {sentencepiece_json(kReplacedSpaces), R"({"tokenizer_class": "GemmaTokenizer"})", "<unk><unk>",
       "<unk> <unk>"}};
  for (const auto& [json, config, text, expected] : cases) {
    const data::Tokenizer tokenizer = with_settings(json, config);
    EXPECT_EQ(spelled_tokens(tokenizer, text), expected);
    EXPECT_EQ(spelled_tokens(data::Tokenizer::parse(tokenizer.files(), ""), text), expected);
    EXPECT_NE(tokenizer.checksum(), with_settings(json).checksum());
  }
  EXPECT_TRUE(
      refuses([&] { with_settings(bytes, R"({"added_tokens_decoder": {"300": {"content": "<x>"}}})"); },
              {"tokenizer_config.json", "300", "258"}));
}

TEST(TokenizerFolder, TheModelsTypeMayOverruleTheClass) {
  const std::string legacy = sentencepiece_json(kLegacySpaces),
                    llama = R"({"tokenizer_class": "LlamaTokenizer"})";
  EXPECT_EQ(spelled_tokens(with_settings(legacy, llama, R"({"model_type": "llama"})"), "a<s>a"), "▁a <s> a");
  EXPECT_EQ(spelled_tokens(with_settings(legacy, llama, R"({"model_type": "phi3"})"), "a<s>a"), "▁a <s> ▁a");

  // Only Qwen3.5's pattern leaves an x in one word with the mark U+0301, whose first byte is spelled Ì.
  const std::string qwen2 = tokenizer_json({{"x", "Ì"}}, llama_splitter(true));
  const auto count = [&](const std::string& name, const std::string& type) {
    const data::Tokenizer tokenizer = with_settings(qwen2, Json::object({{"tokenizer_class", name}}).dump(),
                                                    Json::object({{"model_type", type}}).dump());
    return data::Tokenizer::parse(tokenizer.files(), "").encode("x\u0301").size();
  };
  EXPECT_EQ(count("Qwen2Tokenizer", "qwen3_moe"), 3);
  EXPECT_EQ(count("Qwen2Tokenizer", "qwen3_5"), 2);
  EXPECT_EQ(count("PreTrainedTokenizerFast", "qwen3_5"), 3);
}

TEST(TokenizerFolder, MendsMistralsPatternWhereTransformersDoes) {
  const auto enlarged = [](const std::string& json) {
    std::string more = R"("vocab":{)";
    for (int id = 259; id < 100'010; ++id) more += fmt::format(R"("t{0}":{0},)", id);
    return data::replaced(json, R"("vocab":{)", more + R"("<|endoftext|>":257,"<mask>":258,)");
  };
  const std::string small = tokenizer_json({{"a", "B"}}, llama_splitter()), large = enlarged(small),
                    fix = R"({"fix_mistral_regex": true})",
                    old = R"({"model_type": "mistral3", "transformers_version": "4.50.0"})";
  const data::Tokenizer mended = with_settings(large, fix, old);
  EXPECT_EQ(spelled_tokens(mended, "aB"), "a B");
  EXPECT_EQ(spelled_tokens(data::Tokenizer::parse(mended.files(), ""), "aB"), "a B");
  for (const data::Tokenizer& tokenizer :
       {with_settings(large, "{}", old), with_settings(small, fix, old),
        with_settings(large, fix, data::replaced(old, "4.50", "5.1")),
        with_settings(large, fix, data::replaced(old, "mistral3", "qwen3"))}) {
    EXPECT_EQ(spelled_tokens(tokenizer, "aB"), "aB");
  }
  EXPECT_TRUE(refuses(
      [&] {
        with_settings(enlarged(tokenizer_json({{"a", "B"}})), fix, old);
      },
      {"tokenizer_config.json", "fix_mistral_regex"}));
}

}  // namespace
}  // namespace wg::testing
