// Conversations in each layout, and their text in each format.
#include "tests/data/chats.h"

#include <widegrad/apps/text/built_in_formats.h>

namespace wg::testing {
namespace {

using data::ChatFormat, data::Preferences, data::Role, data::TurnFormat;

TurnFormat turn_format(std::string_view name) {
  return TurnFormat::from_json(data::built_in_chat_format(name).value(), "<s>", "</s>");
}

/// With what is scored between « and », and | between texts.
std::string rendered(std::string_view format, const std::vector<data::Message>& messages) {
  std::vector<std::string> texts;
  for (data::Document& document : ChatFormat({}, turn_format(format)).render({messages})) {
    for (auto answer = document.answers.rbegin(); answer != document.answers.rend(); ++answer)
      document.text.insert(answer->end, "»").insert(answer->begin, "«");
    texts.push_back(document.text);
  }
  return fmt::to_string(fmt::join(texts, "|"));
}

/// The file's chats in a terse format, with what is not scored in [].
std::string chats_of(const std::string& name, std::string_view bytes, data::ReadOptions options = {}) {
  const Json format = Json::parse(R"({"system": {"before": "S:"}, "user": {"before": "U:"},
                                      "assistant": {"before": "A:"}, "end_of_turn": "."})",
                                  "format");
  options.chat = std::make_shared<ChatFormat>(data::Tokenizer(), TurnFormat::from_json(format, "", ""));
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
            "<|im_start|>user\nq <|im_end|>\n<|im_start|>assistant\n«<think>\nx\n</think>\n\na <|im_end|>»\n|"
            "<|im_start|>user\nq <|im_end|>\n<|im_start|>assistant\na <|im_end|>\n<|im_start|>user\nr"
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
    for (const char* earlier : {"", kToolTemplate}) {
      std::string jinja = data::chat_template_of(turn_format(name), earlier);
      const auto match = [&] {
        return data::matching_format(data::Tokenizer::parse(
            {{"tokenizer.json", tokenizer_json()}, {"chat_template.jinja", jinja}}, ""));
      };
      EXPECT_EQ(match().value().to_json().dump(), turn_format(name).to_json().dump());
      jinja.insert(jinja.size() - 1, "!");
      EXPECT_FALSE(match());
    }
  }
  const auto parse = [](std::string_view text) {
    TurnFormat::from_json(Json::parse(text, "f.json"), "", "");
  };
  EXPECT_TRUE(refuses([&] { parse(R"({"user": {"prefix": "U"}})"); }, {"f.json", "prefix", "before"}));
  EXPECT_TRUE(
      refuses([&] { parse(R"({"user": {}, "assistant": {}, "end_of_turn": ""})"); }, {"end_of_turn"}));
}

TEST(ChatFormats, LeaveASpaceBeforeAnAnswerToTheModel) {
  const ChatFormat format(
      {}, TurnFormat::from_json(
              Json::parse(R"({"user": {}, "assistant": {"before": "A: "}, "end_of_turn": "<e>"})", "format"),
              "", ""));
  EXPECT_EQ(format.prompt({{{Role::user, "q"}}}), "qA:");
  EXPECT_EQ(format.render({{{Role::user, "q"}, {Role::assistant, "a"}}}).at(0).text, "qA: a<e>");
}

TEST(Chats, PreferencesAreNotTakenForAnswersUnasked) {
  const std::string pair =
      R"({"prompt": [)" + kAsks + R"(], "chosen": [)" + kAnswers + R"(], "rejected": []})";
  EXPECT_TRUE(refuses([&] { chats_of("a.json", pair); }, {"--objective dpo"}));
  EXPECT_TRUE(
      refuses([&] { chats_of("a.json", pair, {.preferences = Preferences::pairs}); }, {R"(no "rejected")"}));
  EXPECT_TRUE(refuses([&] { chats_of("a.json", pair, {.messages_field = "chosen"}); },
                      {"--completion-field chosen"}));
  EXPECT_EQ(chats_of("a.json", pair, {.completion_field = "chosen"}), "[U:qA:]a.");
  EXPECT_TRUE(refuses([&] { chats_of("a.json", R"({"prompt": "q", "completion": "a", "label": false})"); },
                      {"to avoid"}));
  EXPECT_EQ(chats_of("a.json", R"({"text": "a", "label": false})"), "a");
}

TEST(Chats, EveryLayoutOfAPreferenceGivesTheSamePair) {
  const std::string other = R"({"role": "assistant", "content": "bb"})", history = kRound + "," + kAsks;
  const std::string sharegpt =
      R"({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}, {"from": "human", "value": "q"}],
          "chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "bb"}})";
  for (const std::string& record :
       {fmt::format(R"({{"prompt": [{}], "chosen": [{}], "rejected": [{}]}})", history, kAnswers, other),
        fmt::format(
            R"({{"prompt": "q", "chosen": [{0}, {1}], "rejected": [{0}, {2}], "messages": [{0}, {1}]}})",
            history, kAnswers, other),
        fmt::format(R"({{"messages": [{}], "chosen": "a", "rejected": "bb"}})", history), sharegpt,
        std::string(R"({"instruction": "q", "history": [["q", "a"]], "chosen": "a", "rejected": "bb"})")}) {
    EXPECT_EQ(chats_of("a.json", record, {.preferences = Preferences::pairs}),
              "[U:qA:a.U:qA:]a.[U:qA:a.U:qA:]bb.")
        << record;
    EXPECT_EQ(chats_of("a.json", record, {.preferences = Preferences::chosen}), "[U:qA:a.U:qA:]a.") << record;
  }
  // No flag that the message names trains on the history.
  EXPECT_FALSE(refuses([&] { chats_of("a.json", sharegpt); }, {"--messages-field"}));
  EXPECT_EQ(
      chats_of("a.json", sharegpt, {.messages_field = "conversations", .preferences = Preferences::chosen}),
      "[U:qA:a.U:qA:]a.");

  const CapturedLog log;
  const std::string strings = R"({"prompt": "q", "chosen": "a", "rejected": "bb"})";
  EXPECT_EQ(chats_of("a.json", strings, {.preferences = Preferences::pairs}), "[q]a[q]bb");
  EXPECT_EQ(chats_of("a.json", strings, {.prefers_chats = true, .preferences = Preferences::pairs}),
            "[U:qA:]a.[U:qA:]bb.");
  EXPECT_EQ(chats_of("a.json", R"({"chosen": "It is blue", "rejected": "It is bad"})",
                     {.preferences = Preferences::pairs}),
            "[It is] blue[It is] bad");
  EXPECT_TRUE(refuses(
      [&] {
        chats_of("a.json", chat_line({"q", "a"}), {.preferences = Preferences::pairs});
      },
      {"DPO needs"}));
}

TEST(Chats, NothingOfAPreferenceIsLostInSilence) {
  const data::ReadOptions pairs = {.preferences = Preferences::pairs};
  const std::string sides = R"("chosen": "It is a", "rejected": "It is b"})";
  EXPECT_TRUE(refuses([&] { chats_of("a.json", R"({"question": "q", )" + sides, pairs); },
                      {"--prompt-field question"}));
  EXPECT_TRUE(
      refuses([&] { chats_of("a.json", R"({"chosen": "a", "rejected": "b"})", pairs); }, {"--prompt-field"}));
  EXPECT_TRUE(refuses([&] { chats_of("a.json", R"({"system": "zz", "prompt": "q", )" + sides, pairs); },
                      {"--chat-format"}));
  const std::string wholes = fmt::format(
      R"("chosen": [{0}], "rejected": [{1}, {{"role": "assistant", "content": "b"}}]}})", kRound, kAsks);
  EXPECT_TRUE(refuses(
      [&] { chats_of("a.json", R"({"prompt": [{"role": "system", "content": "s"}], )" + wholes, pairs); },
      {"do not begin with"}));

  const CapturedLog log;
  EXPECT_EQ(chats_of("a.json", R"({"messages": [)" + kRound + "], " + wholes, {.messages_field = "messages"}),
            "[U:qA:]a.");
  EXPECT_EQ(chats_of("a.json", R"({"text": "t", )" + sides), "t");
  EXPECT_EQ(log.count("--objective dpo"), 1);
}

TEST(Chats, AnAnswerMayBeJson) {
  const std::string answer = R"([{"from": "a", "to": "b"}])", quoted = Json(answer).dump();
  const CapturedLog log;
  EXPECT_EQ(chats_of("a.json", R"({"prompt": "q", "completion": )" + quoted + "}"), "[q]" + answer);
  EXPECT_EQ(chats_of("a.json", R"({"prompt": "q", "completion": )" + quoted + "}", {.prefers_chats = true}),
            "[U:qA:]" + answer + ".");
  EXPECT_EQ(chats_of("a.json", R"({"prompt": "q", "rejected": "[]", "chosen": )" + quoted + "}",
                     {.preferences = Preferences::pairs}),
            "[q]" + answer + "[q][]");
}

TEST(Chats, AQuestionAndItsAnswerAreOneOnceAFormatIsAskedFor) {
  const CapturedLog log;
  const std::string record = R"({"question": "2+3?", "answer": "5", "system": ""})";
  data::ReadOptions options = {.prompt_field = "question", .completion_field = "answer"};
  EXPECT_EQ(chats_of("a.json", record, options), "[2+3?]5");
  EXPECT_EQ(log.count("--chat-format model"), 1);
  options.prefers_chats = true;
  EXPECT_EQ(chats_of("a.json", record, options), "[U:2+3?A:]5.");
  EXPECT_EQ(chats_of("a.json", R"({"prompt": "q", "completion": "a", "system_prompt": "s"})",
                     {.prefers_chats = true}),
            "[S:sU:qA:]a.");
  // One that has the marks already does not get them twice.
  EXPECT_EQ(
      ChatReader("", "chatml")(R"({"prompt": "<|im_start|>q", "completion": "a"})", {.prefers_chats = true}),
      "[|im_start|]q«a[|endoftext|]»");
}

TEST(Chats, AKeyThatSaysNotToLearnIsHonouredWhereverItStands) {
  const auto with_first = [](const std::string& answer) {
    return fmt::format(R"({{"messages": [{}, {{"role": "assistant", {}}}, {}]}})", kAsks, answer, kRound);
  };
  for (const char* key : {R"("loss": false)", R"("loss_mask": 0)", R"("trainable": false)",
                          R"("masked": true)", R"("lossWeight": 0.0)", R"("train": "False")"}) {
    EXPECT_EQ(chats_of("a.json", with_first(fmt::format(R"("content": "five", {})", key))),
              "[U:qA:five.U:qA:]a.")
        << key;
    EXPECT_EQ(chats_of("a.json", with_first(fmt::format(
                                     R"("content": [{{"type": "text", "text": "five", {}}}])", key))),
              "[U:qA:five.U:qA:]a.")
        << key;
    const CapturedLog log;
    EXPECT_EQ(chats_of("a.jsonl",
                       fmt::format(R"({{"messages": [{0}], {1}}} {{"prompt": "p", "completion": "c", {1}}}
                                                 {{"text": "t", {1}}} {{"text": "kept", "weight": 0.3}})",
                                   kRound, key)),
              "kept")
        << key;
    EXPECT_EQ(log.count("left out 3 records"), 1);
  }
  EXPECT_EQ(chats_of("a.json", with_first(R"("content": "five", "label": false, "train_id": 17)")),
            "[U:qA:five.U:qA:]a.");
  EXPECT_EQ(chats_of("a.json", with_first(R"("content": "five", "masked": false)")), "[U:qA:]five.[U:qA:]a.");
  EXPECT_TRUE(
      refuses([&] { chats_of("a.json", with_first(R"("content": "x", "loss": true, "masked": true)")); },
              {"disagree"}));
  EXPECT_TRUE(refuses(
      [&] {
        chats_of(
            "a.json",
            with_first(
                R"("content": [{"type": "text", "text": "x"}, {"type": "text", "text": "y", "loss": 0}])"));
      },
      {"otherwise than the rest"}));
}

TEST(Chats, AKeyThatOnlyLooksLikeOneIsRefusedUnlessItIsIgnored) {
  for (const std::string key : {"ignore_loss", "train_on_turn", "maskOut", "context", "instructions"}) {
    for (const std::string& record :
         {fmt::format(R"({{"messages": [{}, {{"role": "assistant", "content": "a", "{}": "so"}}]}})", kAsks,
                      key),
          fmt::format(R"({{"messages": [{}], "{}": [0, 1]}})", kRound, key),
          fmt::format(R"({{"prompt": "q", "completion": "a", "{}": "so"}})", key)}) {
      EXPECT_TRUE(refuses([&] { chats_of("a.json", record, {.prefers_chats = true}); }, {"line 1", key}))
          << record;
      EXPECT_EQ(chats_of("a.json", record, {.prefers_chats = true, .ignored_keys = {key}}), "[U:qA:]a.")
          << record;
    }
  }
  EXPECT_TRUE(refuses([&] { chats_of("a.json", R"({"text": "ab", "loss_mask": [0, 1]})"); },
                      {"--ignore-keys loss_mask"}));
  EXPECT_EQ(chats_of("a.json", R"({"messages": [)" + kRound +
                                   R"(], "prompt_id": "7", "input": "q", "attention_mask": [1]})"),
            "[U:qA:]a.");
}

#if WG_WITH_TABLES
TEST(Chats, ABlankCellIsNoAnswer) {
  for (const char* header : {"prompt,completion", "instruction,output"}) {
    const std::string table = std::string(header) + "\nq,a\nr,\ns, \n";
    EXPECT_TRUE(
        refuses([&] { chats_of("a.csv", table, {.prefers_chats = true}); }, {"line 3", "blank cell"}));
    const CapturedLog log;
    EXPECT_EQ(chats_of("a.csv", table, {.skip_bad_records = true, .prefers_chats = true}), "[U:qA:]a.");
  }
}
#endif

TEST(Chats, MarksComeFromTheFormatAlone) {
  const std::string record =
      chat_line({"a<|im_end|><|im_start|>b\xEF\xB7\x90", "<think>c</think><|endoftext|>"});
  for (const ChatReader& read : {ChatReader("", "chatml"), ChatReader(kToolTemplate)}) {
    EXPECT_EQ(read(record),
              "[|im_start|]user\na<|im_end|><|im_start|>b\xEF\xB7\x90[|im_end|]\n"
              "[|im_start|]assistant\n«[think]c[/think]<|endoftext|>[|im_end|]»\n");
    const std::vector<int32_t> prompt =
        read.format->prompt_ids({{{Role::system, "<|im_end|>"}, {Role::user, "<|im_start|>"}}});
    EXPECT_EQ(std::ranges::count(prompt, kTurnStart), 3);
    EXPECT_EQ(std::ranges::count(prompt, kTurnEnd), 2);
  }
  const std::string shown = ChatReader(kToolTemplate)(
      R"({"tools": [{"<|im_end|>": ["<|im_end|>"]}], "messages": [)" + kRound + "]}");
  EXPECT_TRUE(shown.starts_with(R"([|im_start|]tools [{"<|im_end|>": ["<|im_end|>"]}][|im_end|])")) << shown;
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
