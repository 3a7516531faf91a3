// Models' own templates: what is scored, what is refused, and what a hostile one can do. tests/peers compares
// their text with transformers'.
#include <thread>

#include "tests/data/chats.h"

namespace wg::testing {
namespace {

const std::string kTwoRounds = chat_line({"q", "<think>x</think>a", "r", "<think>y</think>b"});

/// Each message as its text between ChatML's marks, by this Jinja.
std::string turns_by(const std::string& content) {
  return "{% for m in messages %}<|im_start|>" + content +
         "<|im_end|>.{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}";
}

TEST(ChatTemplate, ScoresWhatEachAnswerAddsThroughItsEnd) {
  const ChatReader read(turns_by("{{ m.content }}"));
  EXPECT_EQ(
      read(chat_line({"é", "à", "r", "b", "s"})),
      "[|im_start|]é[|im_end|].[|im_start|]«à[|im_end|]».[|im_start|]r[|im_end|].[|im_start|]«b[|im_end|]»."
      "[|im_start|]s[|im_end|].");
  EXPECT_EQ(read.format->end_of_turn(), "<|im_end|>");
  EXPECT_EQ(read.format->prompt({{{data::Role::user, "{{ 1 + 1 }}"}}}),
            "<|im_start|>{{ 1 + 1 }}<|im_end|>.<|im_start|>");
}

TEST(ChatTemplate, ScoresWhatItsGenerationTagsEnclose) {
  const ChatReader read(
      "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
      "A{% generation %}:{{ m.content }};{% endgeneration %}.{% endif %}{% endfor %}");
  EXPECT_EQ(read(chat_line({"q", "a", "r", "b"})), "qA«:a;».rA«:b;».");
  EXPECT_EQ(
      read(
          R"({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "loss": 0},
                                  {"role": "user", "content": "r"}, {"role": "assistant", "content": "b"}]})"),
      "qA:a;.rA«:b;».");
}

TEST(ChatTemplate, AnAnswerThatIsLaterRewrittenGetsATextOfItsOwn) {
  const ChatReader read(turns_by("{{ m.content if loop.last else m.content.split('</think>')[-1] }}"));
  EXPECT_EQ(read(kTwoRounds),
            "[|im_start|]q[|im_end|].[|im_start|]«[think]x[/think]a[|im_end|]».|"
            "[|im_start|]q[|im_end|].[|im_start|]a[|im_end|].[|im_start|]r[|im_end|].[|im_start|]«[think]y[/"
            "think]b[|im_end|]».");
  EXPECT_EQ(read(chat_line({"q", "a", "r", "b"})).find(".|"), std::string::npos);
}

TEST(ChatTemplate, TakesToolsAndCallsInBothLayoutsWithTheirKeysInOrder) {
  const std::string openai =
      R"({"tools": [{"type": "function", "function": {"name": "f", "description": "é"}}], "messages": [
      {"role": "user", "content": "q"},
      {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": "{\"z\":1.0,\"a\":null}"}}]},
      {"role": "tool", "content": "7"}, {"role": "assistant", "content": "a"}], "chat_template_kwargs": {"enable_thinking": false}})";
  const std::string sharegpt =
      R"({"tools": "[{\"name\": \"f\", \"description\": \"é\"}]", "enable_thinking": false, "conversations": [
      {"from": "human", "value": "q"}, {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"z\": 1.0, \"a\": null}}"},
      {"from": "observation", "value": "7"}, {"from": "gpt", "value": "a"}]})";
  // A built-in format hands such a chat to the template that the model came with.
  for (const ChatReader& read : {ChatReader(kToolTemplate), ChatReader(kToolTemplate, "qwen2")}) {
    for (const std::string& record : {openai, sharegpt}) {
      EXPECT_EQ(
          read(record),
          R"([|im_start|]tools [{"type": "function", "function": {"name": "f", "description": "é"}}][|im_end|]
[|im_start|]user
q[|im_end|]
![|im_start|]assistant
«{"name": "f", "arguments": {"z": 1.0, "a": null}}[|im_end|]»
[|im_start|]tool
7[|im_end|]
![|im_start|]assistant
«a[|im_end|]»
)");
    }
  }
}

TEST(ChatTemplate, RefusesWhatItWouldLeaveOut) {
  const std::string asks = R"({"role": "user", "content": "q"})",
                    answers = R"({"role": "assistant", "content": "a"})";
  const ChatReader read("{# tool_calls #}" +
                        turns_by("{{ m.content.split('</think>')[-1] if m.role in ('user', 'assistant') }}"));
  const std::pair<std::string, std::string> cases[] = {
      {R"({"role": "system", "content": "zzz"}, )" + asks + "," + answers + "]",
       "system's text in message 1"},
      {asks + R"(, {"role": "assistant", "content": "a", "reasoning_content": "zzz"}])", "reasoning_content"},
      {asks + R"(, {"role": "assistant", "content": "a", "thinking": "zzz"}])", "does not read"},
      {asks + R"(, {"role": "assistant", "content": "<think>zzz</think>a"}])", "has reasoning in message 2"},
      {asks + R"(, {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}])", "a tool call"},
      {asks + R"(, {"role": "tool", "content": "zzz"}, )" + answers + "]", "tool's text"},
      {asks + "," + answers + R"(], "documents": [{"text": "zzz"}])", "documents"}};
  for (const auto& [inside, cause] : cases) {
    const std::string file =
        chat_line({"q", "a"}) + R"({"messages": [)" + inside + "}\n" + chat_line({"q", "a"});
    EXPECT_TRUE(refuses([&] { read(file); }, {"line 2", cause, "--skip-bad-records"}));
    const CapturedLog log;
    EXPECT_EQ(read(file, {.skip_bad_records = true}), read(chat_line({"q", "a"}) + chat_line({"q", "a"})));
  }
  EXPECT_TRUE(refuses(
      [&] {
        ChatReader(turns_by("{{ m.content }}"))(R"({"tools": [{"name": "f"}], "messages": [)" + asks + "," +
                                                answers + "]}");
      },
      {R"("tools", which the chat template leaves out)"}));
}

TEST(ChatTemplate, AHostileOneIsRefusedAndSkippingDoesNotGetPastALimit) {
  const std::pair<const char*, const char*> cases[] = {
      {"{{ raise_exception('no \x1b[2J') }}", "no \\"},
      {"{{ messages.__class__.__mro__ }}", "unsafe"},
      {"{{ '{0.__class__.__mro__}'.format(messages) }}", "unsafe"},
      {"{{ messages.append(1) }}", "unsafe"},
      {"{% include 'tokenizer.json' %}", "no loader"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"},
      {"\n{% for %}", "cannot be compiled at line 2"},
      {"{{ messages[0].content * 4000000000 }}", "1.00 GiB"},
      {"{{ messages[0].content * 20000000 }}", "16,000,000 characters"},
      {"{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "5 seconds"}};
  for (const auto& [jinja, cause] : cases) {
    const ChatReader read(jinja + turns_by("{{ m.content }}"));
    EXPECT_TRUE(
        refuses([&] { read(kTwoRounds + kTwoRounds, {.skip_bad_records = true}); }, {"line 1", cause}))
        << jinja;
  }
}

TEST(ChatTemplate, ServesManyRecordsAndSeveralThreads) {
  const ChatReader read(turns_by("{{ m.content }}"));
  std::string file, expected;
  for (int i = 0; i < 600; ++i) {
    const std::string answer = std::to_string(i) + std::string(i % 200 == 0 ? 100'000 : 1, 'x');
    file += chat_line({"q", answer});
    expected += "[|im_start|]q[|im_end|].[|im_start|]«" + answer + "[|im_end|]».";
  }
  const std::jthread other([&] {
    for (int i = 0; i < 50; ++i)
      EXPECT_EQ(read.format->prompt({{{data::Role::user, std::to_string(i)}}}),
                fmt::format("<|im_start|>{}<|im_end|>.<|im_start|>", i));
  });
  EXPECT_TRUE(read(file) == expected);
}

TEST(ChatTemplate, InAFileBringsItsMarksToATokenizerThatHasNone) {
  const ScratchDir dir;
  train::TokenizerSource bytes;
  const auto format = train::set_up_chat(bytes, dir.write("own.JINJA", turns_by("{{ m.content }}")));
  EXPECT_EQ(format->end_of_turn(), "<|im_end|>");
  EXPECT_EQ(format->prompt_ids({{{data::Role::user, "q"}}}),
            (std::vector{256, int{'q'}, 257, int{'.'}, 256}));
}

TEST(ChatTemplate, KeepsTheDayOfItsRun) {
  const ChatReader read("{{ strftime_now('%Y-%m-%d') }}" + turns_by("{{ m.content }}"));
  const data::ReadOptions resumed = data::resumed_with({.chat = read.format}, {{"chat-date", "03 Feb 2001"}});
  EXPECT_TRUE(resumed.chat->prompt({{{data::Role::user, "q"}}}).starts_with("2001-02-03<"));
  EXPECT_EQ(data::settings_of(resumed).at("chat-date"), "03 Feb 2001");
}

}  // namespace
}  // namespace wg::testing
