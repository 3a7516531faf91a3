// From chats to a model that answers and stops, and from a run to an export that does the same.
#include "tests/cli/program.h"
#include "tests/data/samples.h"

namespace wg::testing {
namespace {

const Words kQuietCpu = {"--device", "cpu", "--threads", "1"};

TEST(Chat, ATunedModelAnswersStopsAndKeepsItsCache) {
  const Workshop shop;
  shop.write("format.json",
             R"({"user": {"before": "<u>"}, "assistant": {"before": "<a>"}, "end_of_turn": "<end>",
                                "special_tokens": ["<u>", "<a>"]})");
  shop.write("chats.json", R"([{"instruction": "y", "output": "no", "history": [["x", "ok"]]}])");
  shop.write("model/config.json",
             R"({"model_type": "gpt2", "vocab_size": 256, "n_positions": 16, "n_embd": 16,
                                      "n_layer": 1, "n_head": 2})");
  const Words chats = {"train", "--data", "chats.json", "--val",       "chats.json", "--model",
                       "model", "--out",  "run",        "--batch",     "1",          "--steps",
                       "40",    "--lr",   "0.03",       "--precision", "fp32"};
  EXPECT_TRUE(exited(shop.run(chats + kQuietCpu), 2, {"chats.json", "--chat-format"}));
  shop.write("line.json", R"({"user": {}, "assistant": {}, "end_of_turn": "\n"})");
  EXPECT_TRUE(
      exited(shop.run(chats + kQuietCpu + Words{"--chat-format", "line.json"}), 2, {"ordinary text"}));
  ASSERT_TRUE(
      exited(shop.run(chats + kQuietCpu + Words{"--chat-format", "format.json"}), 0, {"<end>, as id 258"}));
  EXPECT_TRUE(exited(shop.run(chats + kQuietCpu + Words{"--chat-format", "chatml"}), 2));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "export"}), 0));

  const Words chat = Words{"chat", "--temperature", "0"} + kQuietCpu;
  EXPECT_EQ(shop.run(chat + Words{"--model", "export"}, {.input = "\xEF\xBB\xBFx\r\n\r\ny"}).out, "ok\nno\n");
  const Exit talk = shop.run(chat + Words{"--model", "run", "--json"}, {.input = "x\ny\nx\n"});
  EXPECT_TRUE(exited(talk, 0, {"forgets the oldest 1 round"}));
  EXPECT_TRUE(talk.out.starts_with(
      R"({"text": "ok", "ids": [111, 107], "stopped": true, "prompt_tokens": 3, "cached_tokens": 0})"
      "\n"
      R"({"text": "no", "ids": [110, 111], "stopped": true, "prompt_tokens": 9, "cached_tokens": 5})"))
      << talk.out;
  EXPECT_EQ(
      json_output(shop.run(Words{"eval", "--model", "export", "--data", "chats.json", "--json"} + kQuietCpu))
          .get<int64_t>("tokens"),
      6);
  EXPECT_TRUE(exited(shop.run(chat + Words{"--model", "run", "--system", "s"}), 2, {"no system message"}));
  EXPECT_TRUE(
      exited(shop.run(chat + Words{"--model", "run"}, {.input = std::string(20, 'x')}), 2, {"at most 16"}));
}

TEST(Export, TokenizesScoresAndStopsAsItsRunDoes) {
  const Workshop shop;
  shop.write("model/config.json",
             R"({"model_type": "gpt2", "vocab_size": 260, "n_positions": 32, "n_embd": 16,
                                      "n_layer": 1, "n_head": 2, "eos_token_id": 256})");
  shop.write("model/tokenizer.json", tokenizer_json());
  shop.write("model/tokenizer_config.json", R"({"eos_token": "<mask>"})");
  shop.write("one.jsonl", R"({"prompt": "a", "completion": "bc"})");
  ASSERT_TRUE(exited(shop.run(Words{"train", "--data", "one.jsonl", "--val", "one.jsonl", "--model", "model",
                                    "--out", "run", "--batch", "1", "--steps", "20", "--lr", "0.03",
                                    "--seq-len", "8", "--precision", "fp32"} +
                              kQuietCpu),
                     0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "export"}), 0));
  const auto of = [&](const char* model, const Words& command) {
    return json_output(shop.run(command + kQuietCpu + Words{"--model", model, "--json"})).dump();
  };
  const Words sample = {"sample", "--prompt", "a", "--temperature", "0"},
              eval = {"eval", "--data", "text.txt"};
  EXPECT_NE(of("run", sample).find(R"("text":"bc")"), std::string::npos);
  EXPECT_EQ(of("export", sample), of("run", sample));
  EXPECT_EQ(of("export", eval), of("run", eval));

  const Json config = Json::read(shop / "export/config.json");
  const Json generation = Json::read(shop / "export/generation_config.json");
  const Json tokenizer = Json::read(shop / "export/tokenizer_config.json");
  EXPECT_EQ(config["n_ctx"].dump(), "32");
  EXPECT_EQ(config["eos_token_id"].dump(), "257");
  EXPECT_EQ(generation["eos_token_id"].dump(), "[257,256]");
  EXPECT_EQ(generation["suppress_tokens"].dump(), "[258,259]");
  EXPECT_EQ(tokenizer.get<std::string>("tokenizer_class"), "PreTrainedTokenizerFast");
  EXPECT_EQ(tokenizer.get<int64_t>("model_max_length"), 8);

  // Tuning it starts from the whole context, and its positions stay known through that.
  EXPECT_EQ(json_output(shop.run({"plan", "--model", "export", "--json"})).get<int64_t>("seq_len"), 32);
  ASSERT_TRUE(exited(shop.train("tuned", {"--model", "export", "--seq-len", "4", "--steps", "1"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "tuned", "--out", "again"}), 0));
  EXPECT_EQ(Json::read(shop / "again/config.json")["widegrad_run"].dump(),
            R"({"known_positions":8,"seq_len":4})");
}

}  // namespace
}  // namespace wg::testing
