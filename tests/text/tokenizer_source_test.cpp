// The files that a tokenizer gives to a run and its exports.
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/core/json.h>
#include <widegrad/nn/hugging_face.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using train::TokenizerSource;
using StopIds = std::vector<int32_t>;

const train::ChatSetup kTurnMarks = {{"<start>", "<|endoftext|>", "<end>"}, "<end>", "{{ new }}"};

/// What a run that saved `source` finds later.
TokenizerSource saved_and_opened(const TokenizerSource& source, const ScratchDir& run) {
  source.save_in_run(run.path());
  return TokenizerSource::open(run / "tokenizer");
}

TEST(TokenizerSource, FindsTheTemplateWhereTransformersDoes) {
  const ScratchDir dir;
  dir.write("tokenizer.json", tokenizer_json());
  const auto found = [&] { return TokenizerSource::open(dir.path()).tokenizer.chat_template(); };
  EXPECT_EQ(found(), std::nullopt);
  dir.write("tokenizer_config.json", R"({"chat_template": "plain"})");
  EXPECT_EQ(found(), "plain");
  dir.write("tokenizer_config.json", R"({"chat_template": [{"name": "tool_use", "template": "tools"},
                                                           {"name": "default", "template": "usual"}]})");
  EXPECT_EQ(found(), "usual");
  dir.write("chat_template.jinja", "own file");
  EXPECT_EQ(found(), "own file");
  EXPECT_EQ(TokenizerSource().tokenizer.chat_template(), std::nullopt);
}

TEST(TokenizerSource, TakesAChatsTokensAndKeepsThemInTheRun) {
  const ScratchDir dir, run;
  dir.write("tokenizer.json", tokenizer_json());
  dir.write("tokenizer_config.json", R"({"chat_template": "old"})");
  const TokenizerSource plain = TokenizerSource::open(dir.path()), chat = plain.with_chat(kTurnMarks);
  EXPECT_EQ(plain.tokenizer.special_token("<end>"), std::nullopt);
  EXPECT_NE(plain.tokenizer.checksum(), chat.tokenizer.checksum());
  for (const TokenizerSource& source : {chat, chat.with_chat(kTurnMarks), saved_and_opened(chat, run)}) {
    EXPECT_EQ(source.tokenizer.encode("<start>a<end>"), (StopIds{258, 'a', 259}));
    EXPECT_EQ(source.tokenizer.spelling(259), "<end>");
    EXPECT_EQ(source.tokenizer.vocab_size(), 260);
    EXPECT_EQ(source.tokenizer.end_of_text(), 256);
    EXPECT_EQ(source.stop_ids(), (StopIds{256, 259}));
    EXPECT_EQ(source.tokenizer.chat_template(), "{{ new }}");
    EXPECT_EQ(source.files(), chat.files());
    EXPECT_EQ(source.tokenizer.checksum(), chat.tokenizer.checksum());
  }
  EXPECT_EQ(nn::read_hf_stop_ids(run / "tokenizer"), (StopIds{256, 259}));
  EXPECT_FALSE(Json::read(run / "tokenizer/tokenizer_config.json").has("chat_template"));
}

TEST(TokenizerSource, GivesBytesAChatsTokensAndNoEndOfText) {
  const ScratchDir run;
  const TokenizerSource chat = TokenizerSource().with_chat({{"<start>"}, "<end>"});
  for (const TokenizerSource& source : {chat, saved_and_opened(chat, run)}) {
    EXPECT_EQ(source.tokenizer.encode("<start>é <end>"), (StopIds{256, 0xC3, 0xA9, ' ', 257}));
    EXPECT_EQ(source.tokenizer.end_of_text(), std::nullopt);
    EXPECT_EQ(source.stop_ids(), StopIds{257});
  }
}

}  // namespace
}  // namespace wg::testing
