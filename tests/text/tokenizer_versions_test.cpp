// tokenizer.json in version 2.0.
#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/apps/text/word_patterns.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

/// The vocabulary serves both kinds, since Ġ spells a space in bytes and ▁ in characters.
std::string version_2(bool byte_level, const std::string& fields) {
  return R"({"version":"2.0",)" + fields +
         R"(,"added_tokens":[{"id":0,"content":"<s>","special":true,"control":true},
      {"id":1,"content":"<end>","special":true,"control":false}],
    "model":{"type":"BPE","byte_level":)" +
         (byte_level ? "true" : "false") + R"(,"merges":[["a","Ġ"],["a","▁"]],
      "vocab":{"<s>":0,"<end>":1,"a":2,"Ġ":3,"aĠ":4,"▁":5,"a▁":6}}})";
}

std::string split_by_regex(std::string_view pattern) {
  return R"("pre_tokenizer":{"type":"Split","pattern":{"Regex":{"syntax":"fancy_regex","pattern":)" +
         Json(pattern).dump() + "}}}";
}

std::string with_template(const std::string& items) {
  return R"("post_processor":{"type":"TemplateProcessing","pair":[{"seq":"A"},{"seq":"B"}],"single":[)" +
         items + "]}";
}

const std::string kPrefixSpace = R"("piece_normalizer":{"type":"PrefixSpace"})";
const std::string kMarkFirst =
    R"("piece_normalizer":{"type":"Metaspace","replacement":"▁","prepend":"first","whitespace_match":"only_space"})";
const std::string kSplitAtMarks =
    R"("pre_tokenizer":{"type":"Split","pattern":{"String":"▁"},"behavior":"MergedWithNext"})";

data::Tokenizer parsed(const std::string& json, const std::string& config = "{}") {
  return data::Tokenizer::parse({{"tokenizer.json", json}, {"tokenizer_config.json", config}}, "model");
}

TEST(TokenizerVersions, ReadsEachPipelineOfVersion2AndWritesVersion1) {
  const std::pair<std::string, std::vector<int32_t>> cases[] = {
      {version_2(true, R"("pre_tokenizer":null)"), {4, 2, 0, 2}},
      {version_2(true, split_by_regex(data::kTekkenWords)), {2, 3, 2, 0, 2}},
      {version_2(true, kPrefixSpace + "," + split_by_regex(data::kGpt2Words)), {3, 2, 3, 2, 0, 3, 2}},
      {version_2(false, kMarkFirst), {5, 6, 2, 0, 2}},
      {version_2(false, data::replaced(kMarkFirst, "first", "always") + "," + kSplitAtMarks),
       {5, 2, 5, 2, 0, 5, 2}},
      {version_2(false, R"("normalizer":{"type":"Replace","pattern":{"String":" "},"content":"▁"})"),
       {6, 2, 0, 2}}};
  for (const auto& [json, ids] : cases) {
    const data::Tokenizer tokenizer = parsed(json);
    EXPECT_EQ(tokenizer.encode("a a<s>a"), ids) << json;
    const data::TokenizerFiles files = tokenizer.files();
    EXPECT_EQ(Json::parse(files.at("tokenizer.json"), "").get<std::string>("version"), "1.0");
    EXPECT_EQ(data::Tokenizer::parse(files, "").encode("a a<s>a"), ids) << json;
  }
}

TEST(TokenizerVersions, KeepsTheBeginningAndEndTokens) {
  const std::string roles = R"("role_to_token":{"eos_token":"<end>","pad_token":"a"})";
  const data::Tokenizer tokenizer =
      parsed(version_2(true, roles + "," + with_template(R"({"ids":[0]},{"seq":"A"},{"ids":[1]})")));
  for (const data::Tokenizer& copy : {tokenizer, data::Tokenizer::parse(tokenizer.files(), "")}) {
    EXPECT_EQ(copy.begin_of_text(), 0);
    EXPECT_EQ(copy.end_of_text(), 1);
    EXPECT_EQ(copy.encode("a "), std::vector{4});
  }
  EXPECT_EQ(parsed(version_2(true, roles), R"({"eos_token":"<s>"})").end_of_text(), 0);
}

TEST(TokenizerVersions, RefusesWhatItDoesNotKnowByName) {
  const std::string good = version_2(true, split_by_regex(data::kGpt2Words));
  const std::pair<std::string, std::string> cases[] = {
      {data::replaced(good, "2.0", "3.0"), R"(version is "3.0")"},
      {data::replaced(version_2(false, data::replaced(kMarkFirst, "only_space", "any_unicode")), "BPE",
                      "Unigram"),
       "Unigram"},
      {data::replaced(good, "fancy_regex", "posix"), "syntax"},
      {version_2(true, R"("word_normalizer":{})"), "word_normalizer is not a known part"},
      {version_2(true, R"("pre_tokenizer":{"type":"ByteLevel"})"), "only version 1.0"},
      {version_2(true, split_by_regex("a+")), "known patterns"},
      {version_2(true, kMarkFirst), R"(piece_normalizer is "Metaspace")"},
      {version_2(true, kPrefixSpace + "," + split_by_regex(data::kQwen2Words)), "after PrefixSpace"},
      {version_2(false, data::replaced(kMarkFirst, "only_space", "any_unicode")), "whitespace_match"},
      {version_2(false, kMarkFirst + "," + data::replaced(kSplitAtMarks, "Next", "Previous")),
       "after Metaspace"},
      {version_2(true, with_template(R"({"role":"bos"},{"seq":"A"})")),
       "single[0] must have either seq or ids"},
      {version_2(true, with_template(R"({"ids":[7]},{"seq":"A"})")), "no token's id"},
      {version_2(true, with_template(R"({"ids":[0,2]},{"seq":"A"})")), "several tokens"},
      {version_2(true, with_template(R"({"seq":"B"})")), "the sequence A"}};
  for (const auto& bad : cases)
    EXPECT_TRUE(refuses([&] { parsed(bad.first); }, {"tokenizer.json", bad.second})) << bad.second;
}

}  // namespace
}  // namespace wg::testing
