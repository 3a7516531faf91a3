#include <random>

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/apps/text/word_splitter.h>
#include <widegrad/core/text.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using data::Tokenizer;
using TokenIds = std::vector<int32_t>;

Tokenizer load_tokenizer(const std::string& json) {
  return Tokenizer::load(ScratchDir().write("tokenizer.json", json));
}

std::string abc_tokenizer(const std::string& fields) {
  return R"({"pre_tokenizer":)" + kGpt2Splitter +
         R"(,"model":{"vocab":{"a":0,"b":1,"c":2,"ab":3,"bc":4,"abc":5},)" + fields + "}}";
}

std::string with_replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

std::string split_on(std::string_view pattern) {
  return R"({"type":"Sequence","pretokenizers":[{"type":"Split","behavior":"Removed","invert":true,)"
         R"("pattern":{"Regex":)" +
         Json(pattern).dump() + R"(}},{"type":"ByteLevel","add_prefix_space":false,"use_regex":false}]})";
}

/// As in Phi-4-mini: Tekken's, with contractions in their words and digits in threes.
std::string o200k_words() {
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  return with_replaced(with_replaced(std::string(data::kTekkenWords), "]+|", "]+" + contraction + "|"),
                       R"(]*|\p{N})", "]*" + contraction + R"(|\p{N}{1,3})");
}

std::string words_of(const std::string& splitter, std::string_view text) {
  std::string words;
  data::WordSplitter(Json::parse(splitter, "splitter")).split(text, [&](std::string_view word) {
    words.append(word).append("|");
  });
  return words;
}

TEST(Tokenizer, BytesAreTheirOwnIds) {
  const Tokenizer bytes;
  EXPECT_EQ(bytes.encode("aé\xFF"), (TokenIds{97, 0xC3, 0xA9, 0xFF}));
  EXPECT_EQ(bytes.decode(TokenIds{97, 0xC3, 0xA9, 0xFF, 256, -1}), "aé\uFFFD");
  EXPECT_EQ(bytes.end_of_text(), std::nullopt);
}

TEST(Tokenizer, MergesByRankNotByLength) {
  for (const std::string merges :
       {R"("merges":["#version: 0.2","b c","a b"])", R"("merges":[["b","c"],["a","b"]])"}) {
    EXPECT_EQ(load_tokenizer(abc_tokenizer(merges)).encode("abc"), (TokenIds{0, 4}));
    const Tokenizer whole = load_tokenizer(abc_tokenizer(merges + R"(,"ignore_merges":true)"));
    EXPECT_EQ(whole.encode("abc"), TokenIds{5});
    EXPECT_EQ(whole.encode("abcab"), (TokenIds{0, 4, 3}));
  }
}

TEST(Tokenizer, TreatsBytesWithoutATokenAsHuggingFaceDoes) {
  const std::string merges = R"("merges":["a b"])";
  EXPECT_EQ(load_tokenizer(abc_tokenizer(merges)).encode("axxb"), TokenIds{3});
  EXPECT_EQ(load_tokenizer(abc_tokenizer(merges + R"(,"unk_token":"c")")).encode("axxb"),
            (TokenIds{0, 2, 2, 1}));
  EXPECT_EQ(load_tokenizer(abc_tokenizer(merges + R"(,"unk_token":"c","fuse_unk":true)")).encode("axxb"),
            (TokenIds{0, 2, 1}));
}

TEST(Tokenizer, SplitsWordsAsEachFamilyDoes) {
  const std::string splitters[] = {kGpt2Splitter, kSmolLmSplitter, llama_splitter(), llama_splitter(true)};
  const std::vector<std::string> table[] = {
      {"x 12345", "x| 12345|", "x| |1|2|3|4|5|", "x| |123|45|", "x| |1|2|3|4|5|"},
      {"I'M", "I|'|M|", "I|'|M|", "I|'M|", "I|'M|"},
      {"a  1", "a| | 1|", "a|  |1|", "a| | |1|", "a| | |1|"},
      {"a.\n\nb", "a|.|\n|\n|b|", "a|.|\n|\n|b|", "a|.\n\n|b|", "a|.\n\n|b|"},
      {"(foo", "(|foo|", "(|foo|", "(foo|", "(foo|"}};
  for (int family = 0; family < 4; ++family) {
    for (const auto& row : table) EXPECT_EQ(words_of(splitters[family], row[0]), row[family + 1]) << family;
  }
}

TEST(Tokenizer, SplitsByCaseAndKeepsMarksWithTheirLetters) {
  const std::string splitters[] = {llama_splitter(true), split_on(data::kQwen35Words),
                                   split_on(data::kTekkenWords), split_on(o200k_words())};
  // U+A7CB is a capital and U+0897 a mark, both of Unicode 16.
  const std::vector<std::string> table[] = {
      {"getHTTPCode", "getHTTPCode|", "getHTTPCode|", "get|HTTPCode|", "get|HTTPCode|"},
      {"it's 1234", "it|'s| |1|2|3|4|", "it|'s| |1|2|3|4|", "it|'s| |1|2|3|4|", "it's| |123|4|"},
      {"a\u0897b", "a|\u0897b|", "a\u0897b|", "a\u0897b|", "a\u0897b|"},
      {"a\uA7CBb", "a\uA7CBb|", "a\uA7CBb|", "a|\uA7CBb|", "a|\uA7CBb|"},
      {"..\u0301", "..\u0301|", "..|\u0301|", "..\u0301|", "..\u0301|"},
      {";\n//", ";\n|//|", ";\n|//|", ";\n//|", ";\n//|"}};
  for (int family = 0; family < 4; ++family) {
    for (const auto& row : table) EXPECT_EQ(words_of(splitters[family], row[0]), row[family + 1]) << family;
  }
}

TEST(Tokenizer, TakesAddedTokensOutFirst) {
  const Tokenizer tokenizer = load_tokenizer(tokenizer_json());
  EXPECT_EQ(tokenizer.vocab_size(), 258);
  EXPECT_EQ(tokenizer.encode("a <|endoftext|><|"), (TokenIds{'a', ' ', 256, '<', '|'}));
  EXPECT_EQ(tokenizer.encode("a \u3000<mask>\n b"), (TokenIds{'a', 257, 'b'}));
  EXPECT_EQ(tokenizer.decode(TokenIds{' ', 256, 258, INT32_MAX, -100, '\n'}), " <|endoftext|>\n");
}

TEST(Tokenizer, NormalizesToNfc) {
  const Tokenizer tokenizer = load_tokenizer(tokenizer_json({}, llama_splitter(true), R"({"type":"NFC"})"));
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("Vie\u0302\u0323t \u212B \u1112\u1161\u11AB \uAC00\u11A7")),
            "Vi\u1EC7t \u00C5 \uD55C \uAC00\u11A7");
  // Hugging Face does not know the mark U+1DF6, which came after Unicode 9, so nothing moves past it.
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("a\u1DF6\u0323 a\u0344\u0323")),
            "a\u1DF6\u0323 \u1EA1\u0308\u0301");
}

TEST(Tokenizer, EveryCutGivesTheIdsOfTheWhole) {
  std::vector<std::pair<std::string, std::string>> merges;
  for (const char* left : {"Ġ", "Ċ", "č", "a", ".", "1", "'"}) {
    for (const char* right : {"Ġ", "Ċ", "č", "a", ".", "1", "s", "/"}) merges.emplace_back(left, right);
  }
  const char* fragments[] = {" ", " ", "\n",     "\r\n",   "\u3000",        "a", "s", ".",
                             "1", "'", "\u0301", "<mask>", "<|endoftext|>", "/", "S"};
  std::mt19937 random(1);
  for (const std::string& json :
       {tokenizer_json(merges), tokenizer_json(merges, kSmolLmSplitter),
        tokenizer_json(merges, llama_splitter()), tokenizer_json(merges, split_on(data::kQwen35Words)),
        tokenizer_json(merges, split_on(o200k_words())),
        with_replaced(tokenizer_json(merges, llama_splitter(true), R"({"type":"NFC"})"), "zed\":true",
                      "zed\":false"),
        tokenizer_json(merges, with_replaced(kGpt2Splitter, "false", "true"))}) {
    const Tokenizer tokenizer = load_tokenizer(json);
    std::string text;
    while (text.size() < 30000) text += fragments[random() % std::size(fragments)];
    TokenIds pieces;
    int cuts = 0;
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end, ++cuts) {
      end = tokenizer.next_cut(text, begin + 1);
      for (const int32_t id : tokenizer.encode(text.substr(begin, end - begin))) pieces.push_back(id);
    }
    EXPECT_GT(cuts, 300);
    EXPECT_TRUE(pieces == tokenizer.encode(text));
  }
}

// Were any stage quadratic, these would take hours.
TEST(Tokenizer, HandlesMegabytesOfOneCharacter) {
  constexpr int kCount = 1 << 20;
  const Tokenizer tokenizer = load_tokenizer(
      tokenizer_json({{"a", "a"}, {"aa", "aa"}, {"Ġ", "Ġ"}}, llama_splitter(true), R"({"type":"NFC"})"));
  EXPECT_TRUE(tokenizer.encode(std::string(kCount, 'a')) == TokenIds(kCount / 4, 257));
  EXPECT_TRUE(tokenizer.encode(std::string(kCount, ' ')) == TokenIds(kCount / 2, 258));
  EXPECT_TRUE(tokenizer.encode(std::string(kCount, '\n')) == TokenIds(kCount, '\n'));
  std::string marks;
  while (marks.size() < kCount) marks += "\u0301\u0323";
  EXPECT_EQ(tokenizer.encode(marks).size(), kCount);
  const Tokenizer by_case = load_tokenizer(tokenizer_json({}, split_on(o200k_words())));
  for (const std::string& text : {"中" + std::string(kCount, 'A'), marks + std::string(kCount, 'A')})
    EXPECT_EQ(by_case.encode(text).size(), text.size());
}

TEST(Tokenizer, StreamsWholeCharacters) {
  data::StreamDecoder decoder((Tokenizer()));
  std::string pushed;
  for (const char byte : std::string("a😀\xE4!\xFF\xE4\xB8"))
    pushed += decoder.push(static_cast<uint8_t>(byte)) + '|';
  EXPECT_EQ(pushed, "a||||😀||\uFFFD!|\uFFFD|||");
  EXPECT_EQ(decoder.finish(), "\uFFFD");
  EXPECT_EQ(decoder.finish(), "");
}

TEST(Tokenizer, FindsTheSpecialIdsInItsFolder) {
  const ScratchDir dir;
  dir.write("tokenizer.json", "\xEF\xBB\xBF" + tokenizer_json());
  const auto end_of_text = [&] { return Tokenizer::load(dir.path()).end_of_text(); };
  EXPECT_EQ(end_of_text(), 256);
  dir.write("config.json", R"({"eos_token_id": [50256, 10]})");
  EXPECT_EQ(end_of_text(), 10);
  dir.write("tokenizer_config.json", R"({"eos_token": {"content": "<mask>"}})");
  EXPECT_EQ(end_of_text(), 257);

  EXPECT_EQ(Tokenizer::load(dir.path()).begin_of_text(), std::nullopt);
  const Tokenizer llama = load_tokenizer(
      with_replaced(tokenizer_json(), "{", R"({"post_processor":{"type":"Sequence","processors":[
      {"type":"ByteLevel"}, {"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},{"Sequence":{}}],
      "special_tokens":{"s":{"ids":[257]}}}]},)"));
  EXPECT_EQ(llama.begin_of_text(), 257);
  EXPECT_EQ(llama.encode("a"), TokenIds{'a'});
}

TEST(Tokenizer, RefusesOtherKindsByName) {
  const std::string good = tokenizer_json({{"a", "b"}});
  const std::pair<std::string, std::string> cases[] = {
      {with_replaced(good, "BPE", "Unigram"), "Unigram"},
      {R"({"model":{"vocab":{"a":0}}})", "WordPiece"},
      {with_replaced(good, R"("merges")", R"("byte_fallback":true,"merges")"), "byte_fallback"},
      {with_replaced(good, R"("merges")", R"("dropout":0.1,"merges")"), "dropout"},
      {with_replaced(good, R"("merges")", R"("end_of_word_suffix":"</w>","merges")"), "end_of_word_suffix"},
      {tokenizer_json({}, R"({"type":"Metaspace","replacement":"_"})"), "replacement"},
      {tokenizer_json({}, R"({"type":"Digits"})"), "no ByteLevel"},
      {tokenizer_json({}, with_replaced(llama_splitter(), "{1,3}", "{1,4}")),
       R"(known patterns at "\\p{N}{1,4}|)"},
      // Nothing would match a combining mark.
      {tokenizer_json({}, split_on(data::replaced(data::kQwen35Words, R"([\p{L}\p{M}]+)", R"(\p{L}+)"))),
       R"(at " ?[^)"},
      {tokenizer_json({}, split_on(std::string(data::kQwen2Words) + "|x")), R"(at "|x")"},
      {tokenizer_json({}, kGpt2Splitter, R"({"type":"NFKC"})"), "NFKC"},
      {with_replaced(good, "lstrip", "single_word"), "single_word"},
      {with_replaced(good, R"(["a","b"])", R"(["a","c"])"), R"(merges[0] needs the token "ac")"},
      {with_replaced(good, R"("ab":256)", R"("ab":5)"), "as another token does"},
      {with_replaced(good, R"("ab":256)", R"("ab":2000000000)"), "vocab.ab must be an integer from 0"},
      {with_replaced(good, R"("id":257)", R"("id":300)"), "would make it 257"},
      {with_replaced(good, "{", R"({"post_processor":{"type":"Other"},)"), R"(post_processor is "Other")"},
      {with_replaced(good, "{", R"({"post_processor":{"type":"TemplateProcessing","single":[{"ids":[1]}]},)"),
       "single[0] must be a Sequence or a SpecialToken"},
      {with_replaced(good, "{", R"({"post_processor":{"type":"TemplateProcessing","single":[]},)"),
       "exactly once"},
      {good.substr(0, 100), "not valid JSON"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(refuses([&] { load_tokenizer(bad.first); }, {"tokenizer.json", bad.second})) << bad.second;
  }
  EXPECT_TRUE(refuses([] { Tokenizer::load(ScratchDir().path()); }, {"has no tokenizer.json"}));
  EXPECT_TRUE(refuses([&] { load_tokenizer(good).encode("caf\xE9"); }, {"not valid UTF-8"}));
}

}  // namespace
}  // namespace wg::testing
