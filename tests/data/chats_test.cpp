// Conversations in each layout, and their text in each format.
#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/text/chat_templates.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using data::ChatFormat, data::Role;

ChatFormat chat_format(std::string_view name) {
  return ChatFormat::from_json(data::built_in_chat_format(name).value(), "<s>", "</s>");
}

/// With what is scored between « and ».
std::string rendered(std::string_view format, const std::vector<data::Message>& messages) {
  data::Document document = chat_format(format).render(messages);
  for (auto answer = document.answers.rbegin(); answer != document.answers.rend(); ++answer)
    document.text.insert(answer->end, "»").insert(answer->begin, "«");
  return document.text;
}

/// The file's chats in a terse format, with what is not scored in [].
std::string chats_of(const std::string& name, std::string_view bytes, data::ReadOptions options = {}) {
  const Json format = Json::parse(R"({"system": {"before": "S:"}, "user": {"before": "U:"},
                                      "assistant": {"before": "A:"}, "end_of_turn": "."})",
                                  "format");
  options.chat = std::make_shared<ChatFormat>(ChatFormat::from_json(format, "", ""));
  const ScratchDir dir;
  std::string all;
  data::TextEncoder({}, options)
      .encode(data::find_data_files({dir.write(name, bytes)}, {}, options),
              [&](const data::DataFile&, data::TextChunk& chunk) {
                std::string text(chunk.ids.begin(), chunk.ids.end());
                for (auto prompt = chunk.prompts.rbegin(); prompt != chunk.prompts.rend(); ++prompt)
                  text.insert(prompt->end, "]").insert(prompt->begin, "[");
                all += text;
              });
  return all;
}

const std::string kAsks = R"({"role": "user", "content": "q"})",
                  kAnswers = R"({"role": "assistant", "content": "a"})";
const std::string kRound = kAsks + "," + kAnswers;

TEST(ChatFormats, GiveTheirModelsText) {
  const std::vector<data::Message> two = {
      {Role::user, "q "}, {Role::assistant, "<think>x</think>a "}, {Role::user, "r"}, {Role::assistant, "b"}};
  const std::vector<data::Message> one = {{Role::system, "s"}, {Role::user, "q "}, {Role::assistant, "a "}};
  EXPECT_EQ(rendered("qwen2", {one[1], one[2]}),
            "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nq <|im_end|>\n"
            "<|im_start|>assistant\n«a <|im_end|>»\n");
  EXPECT_EQ(rendered("qwen3", two),
            "<|im_start|>user\nq <|im_end|>\n<|im_start|>assistant\n«a <|im_end|>»\n<|im_start|>user\nr"
            "<|im_end|>\n<|im_start|>assistant\n«<think>\n\n</think>\n\nb<|im_end|>»\n");
  EXPECT_EQ(
      rendered("llama3", one),
      "<s><|start_header_id|>system<|end_header_id|>\n\ns<|eot_id|><|start_header_id|>user<|end_header_id|>"
      "\n\nq<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n«a<|eot_id|>»");
  EXPECT_EQ(rendered("tinyllama", one), "<|system|>\ns</s>\n<|user|>\nq </s>\n<|assistant|>\n«a </s>»\n");
  EXPECT_EQ(rendered("mistral", one), "<s> [INST] s\n\nq  [/INST]« a </s>»");
  EXPECT_EQ(rendered("mistral-v0.3", {one[1], one[2]}), "<s>[INST] q [/INST]« a</s>»");
  EXPECT_TRUE(refuses([&] { rendered("mistral-v0.3", one); }, {"system message", "mistral-v0.3"}));
  EXPECT_TRUE(refuses([&] { rendered("mistral", {one[1], one[1]}); }, {"out of turn"}));
}

TEST(ChatFormats, AreKnownAgainByTheirTemplatesAndByNoOther) {
  for (const std::string& name : data::chat_format_names()) {
    std::string jinja = data::chat_template_of(chat_format(name));
    const ChatFormat known = ChatFormat::from_json(data::chat_format_of(jinja).value_or(Json()), "", "");
    EXPECT_EQ(known.to_json().dump(), chat_format(name).to_json().dump());
    EXPECT_FALSE(data::chat_format_of(jinja.insert(jinja.size() - 1, "!")));
  }
  const auto parse = [](std::string_view text) {
    ChatFormat::from_json(Json::parse(text, "f.json"), "", "");
  };
  EXPECT_TRUE(refuses([&] { parse(R"({"user": {"prefix": "U"}})"); }, {"f.json", "prefix", "before"}));
  EXPECT_TRUE(
      refuses([&] { parse(R"({"user": {}, "assistant": {}, "end_of_turn": ""})"); }, {"end_of_turn"}));
}

TEST(ChatFormats, LeaveASpaceBeforeAnAnswerToTheModel) {
  const ChatFormat format = ChatFormat::from_json(
      Json::parse(R"({"user": {}, "assistant": {"before": "A: "}, "end_of_turn": "<e>"})", "format"), "", "");
  EXPECT_EQ(format.prompt({{{Role::user, "q"}}}), "qA:");
  EXPECT_EQ(format.render({{{Role::user, "q"}, {Role::assistant, "a"}}}).text, "qA: a<e>");
}

TEST(Chats, PreferencesAreNotTakenForAnswersUnasked) {
  const std::string pair =
      R"({"prompt": [)" + kAsks + R"(], "chosen": [)" + kAnswers + R"(], "rejected": []})";
  EXPECT_TRUE(refuses([&] { chats_of("a.json", pair); }, {"--completion-field chosen"}));
  EXPECT_TRUE(refuses([&] { chats_of("a.json", pair, {.messages_field = "chosen"}); },
                      {"--completion-field chosen"}));
  EXPECT_EQ(chats_of("a.json", pair, {.completion_field = "chosen"}), "[U:qA:]a.");
  EXPECT_TRUE(refuses([&] { chats_of("a.json", R"({"prompt": "q", "completion": "a", "label": false})"); },
                      {"to avoid"}));
  EXPECT_EQ(chats_of("a.json", R"({"text": "a", "label": false})"), "a");
}

TEST(Chats, EveryLayoutGivesTheSameText) {
  const std::string expected = "[S:sU:q\niA:]a.[U:r\niA:]b.";
  const std::string turns =
      R"([{"role": "user", "content": "q\ni", "name": "Al"}, {"role": "assistant", "content": "a"},
      {"role": "user", "content": [{"type": "text", "text": "r\n"}, {"type": "text", "text": "i"}]},
      {"role": "assistant", "content": "b", "weight": 1, "tool_calls": null}])";
  const std::string system = R"({"role": "developer", "content": "s"},)";
  for (
      const std::string& record :
      {R"({"tools": [], "messages": [)" + system + turns.substr(1) + "}",
       R"({"system": "s", "messages": )" + turns + "}",
       std::string(R"({"conversations": [{"from": "system", "value": "s"}, {"from": "human", "value": "q\ni"},
            {"from": "gpt", "value": "a"}, {"from": "human", "value": "r\ni"}, {"from": "gpt", "value": "b"}]})"),
       std::string(
           R"([{"instruction": "r", "input": "i", "output": "b", "system": "s", "history": [["q\ni", "a"]]}])")}) {
    EXPECT_EQ(chats_of("a.json", record), expected) << record;
  }
  EXPECT_EQ(chats_of("a.json", R"({"system": "s", "talk": )" + turns + "}", {.messages_field = "talk"}),
            expected);
#if WG_WITH_TABLES
  EXPECT_EQ(chats_of("a.csv", "Instruction;Input;Output\r\nq;;a\r\n"), "[U:qA:]a.");
  EXPECT_EQ(chats_of("a.csv", R"(id,messages
1,"[{""role"": ""user"", ""content"": ""q""}, {""role"": ""assistant"", ""content"": ""a""}]")"),
            "[U:qA:]a.");
  EXPECT_EQ(chats_of("a.tsv", "prompt\tcompletion\n[" + kAsks + "]\t[" + kAnswers + "]\n"), "[U:qA:]a.");
#endif
}

TEST(Chats, ScoreOnlyTheAnswersThatAskForIt) {
  EXPECT_EQ(chats_of("a.json", R"({"messages": [)" + kAsks +
                                   R"(, {"role": "assistant", "content": "x", "weight": 0},)" + kRound + "," +
                                   kAsks + "]}"),
            "[U:qA:x.U:qA:]a.[U:q]");
  EXPECT_EQ(chats_of("a.json",
                     R"({"prompt": [)" + kRound + "," + kAsks + R"(], "completion": [)" + kAnswers + "]}"),
            "[U:qA:a.U:qA:]a.");
  EXPECT_EQ(chats_of("a.json", R"({"messages": [)" + kAsks + "]}"), "[U:q]");
}

TEST(Chats, RefuseAKeyThatWouldChangeTheirText) {
  const std::pair<std::string, std::string> cases[] = {
      {kRound + R"(], "tools": [{"name": "f"})", "tools"},
      {kRound + R"(], "images": ["a.png")", "images"},
      {kRound + R"(], "kto_tag": false, "x": [)", "kto_tag"},
      {R"({"role": "system", "content": "s"}], "system": "t", "x": [)", "another system"},
      {R"({"role": "tool", "content": "1"})", "tool"},
      {R"({"role": "assistant", "content": null, "tool_calls": [{"id": "1"}]})", "tool_calls"},
      {R"({"role": "assistant", "content": "a", "weight": 0.5})", "weight"},
      {R"({"role": "assistant", "content": "a", "reasoning_content": "r"})", "reasoning"},
      {R"({"role": "user", "content": [{"type": "image_url"}]})", "image_url"},
      {R"({"role": "user", "content": "\ud83d"})", "messages"}};
  for (const auto& [inside, word] : cases) {
    const std::string file = fmt::format("{{\"messages\": [{}]}}\n{{\"messages\": [{}]}}\n", kRound, inside);
    EXPECT_TRUE(refuses([&] { chats_of("a.jsonl", file); }, {"a.jsonl", "line 2", word}));
    const CapturedLog log;
    EXPECT_EQ(chats_of("a.jsonl", file, {.skip_bad_records = true}), "[U:qA:]a.");
  }
}

}  // namespace
}  // namespace wg::testing
