// Tuning through the commands: a model's own template, a base that learns to stop, preferences, and answers.
#include <csignal>
#include <sstream>
#include <thread>

#include <widegrad/apps/jobs/job.h>
#include <widegrad/apps/text/built_in_formats.h>
#include <widegrad/core/file.h>
#include <widegrad/nn/hugging_face.h>

#include "tests/cli/program.h"
#include "tests/data/chats.h"
#include "tests/nn/models.h"

namespace wg::testing {
namespace {

namespace fs = std::filesystem;

constexpr auto kOverwrite = fs::copy_options::recursive | fs::copy_options::overwrite_existing;

/// With "base", a small model with random weights and a template, and files of chats and of pairs.
class TuningShop : public Workshop {
 public:
  explicit TuningShop(const std::string& chat_template = kToolTemplate, Device device = {})
      : Workshop(device) {
    const nn::GptConfig config = {
        .vocab_size = kChatVocabulary, .context_length = 48, .layers = 1, .width = 32, .heads = 2};
    nn::export_hf_model(random_gpt(config), config, path() / "base");
    write_chat_tokenizer(*this, "base", chat_template);
    write("chats.jsonl", chat_line({"x", "ok"}) + chat_line({"yy", "no"}));
    write("pairs.jsonl",
          R"({"prompt": [{"role": "user", "content": "x"}], "chosen": "ok", "rejected": "never"}
                            {"prompt": [{"role": "user", "content": "yy"}], "chosen": "no", "rejected": "?"})");
  }

  Exit tune(const std::string& data, const std::string& out, const Words& more = {}) const {
    Words words = training(out);
    *std::ranges::find(words, "text.txt") = data;
    return run(words + Words{"--val", data, "--model", "base", "--batch", "2", "--precision", "fp32"} + more);
  }
  /// Trains "base" on text that has none of its marks.
  void pretrain() const {
    EXPECT_TRUE(
        exited(train("pre", {"--model", "base", "--steps", "60", "--seq-len", "8", "--batch", "4"}), 0));
    fs::remove_all(path() / "base");
    EXPECT_TRUE(exited(run({"export", "pre", "--out", "base"}), 0));
  }
  Exit on_cpu(const Words& command, const ProcessOptions& options = {}) const {
    return run(command + Words{"--device", "cpu", "--threads", "1"}, options);
  }
};

std::string chat_template_without_jinja() {
  return data::chat_template_of(
      data::TurnFormat::from_json(data::built_in_chat_format("chatml").value(), "", ""));
}

std::vector<Json> json_lines(const Exit& exit) {
  EXPECT_TRUE(exited(exit, 0));
  std::vector<Json> lines;
  std::istringstream text(exit.out);
  for (std::string line; std::getline(text, line);) lines.push_back(Json::parse(line, "a line"));
  return lines;
}

TEST(Tuning, AProgramsOwnRowsOfChatsTeachABaseToStopToo) {
  const TuningShop shop;
  shop.pretrain();
  const auto rows = std::make_shared<data::TensorDataset>(
      Tensor::from_vector(std::vector<int32_t>{'x', 'o', 'k'}, {1, 3}, DType::int32),
      Tensor::from_vector(std::vector<int32_t>{'o', 'k', kTurnEnd}, {1, 3}, DType::int32));
  train::Job job{.model = (shop / "base").string(), .out = shop / "run", .lora = {.rank = 2}};
  job.dataset = rows;
  job.chat_format = "model";
  job.steps = 1;
  job.machine.device = "cpu";
  train::Training training(job);
  EXPECT_EQ(training.model().parameter(nn::TokenRows::parameter_for("token_embedding.")).size(0), 1);
}

TEST(Tuning, ABaseLearnsToStopWithLoraAndItsExportsSaySo) {
  const TuningShop shop;
  shop.pretrain();
  const Words flags = {"--lora-rank", "8", "--steps", "150", "--lr", "0.02"};
  ASSERT_TRUE(exited(shop.tune("chats.jsonl", "run", flags + Words{"--stop-after", "30"}), 0,
                     {"never learned: <|im_start|> <|im_end|>\n", "<|im_end|> starts as <|endoftext|>"}));
  const Exit resumed = shop.tune("chats.jsonl", "run", flags);
  ASSERT_TRUE(exited(resumed, 0, {"at step 30"}));
  EXPECT_EQ(resumed.err.find("tokenizing"), std::string::npos);
  ASSERT_TRUE(exited(shop.tune("chats.jsonl", "unbroken", flags), 0));
  EXPECT_EQ(shop.state("run"), shop.state("unbroken"));
  EXPECT_FALSE(shop.state("run").contains("token_embedding.weight weight"));

  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "export"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "adapter", "--adapter-only"}), 0));
  for (const char* folder : {"export", "adapter"}) {
    EXPECT_EQ(Json::read(shop / folder / "tokenizer_config.json")["eos_token"].dump(), R"("<|im_end|>")");
    EXPECT_EQ(read_file(shop / folder / "chat_template.jinja"), kToolTemplate);
  }
  EXPECT_EQ(Json::read(shop / "export/config.json").get<int>("eos_token_id"), kTurnEnd);
  EXPECT_EQ(Json::read(shop / "export/generation_config.json")["eos_token_id"].dump(), "[256,259]");

  // transformers takes a folder with both for the two together.
  fs::copy(shop / "base", shop / "both");
  fs::copy(shop / "adapter", shop / "both", kOverwrite);
  for (const Words& model :
       {Words{"run"}, {"export"}, {"base", "--adapter", "adapter"}, {"both"}, {"both", "--adapter", "both"}})
    EXPECT_EQ(shop.on_cpu(Words{"chat", "--temperature", "0", "--model"} + model, {.input = "x\n"}).out,
              "ok\n")
        << model[0];

  shop.write("test.jsonl",
             chat_line({"yy", "<think>So.</think> no"}) + chat_line({"x", "no"}) + chat_line({"x", "ok"}));
  const Words sample = {"sample", "--model", "run", "--temperature", "0", "--data"};
  const std::vector<Json> replies = json_lines(shop.on_cpu(sample + Words{"test.jsonl"}));
  ASSERT_EQ(replies.size(), 3);
  EXPECT_EQ(
      replies[1].dump(),
      R"({"expected":"no","ids":[111,107],"prompt":"<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n","stopped":true,"text":"ok"})");
  shop.write("asked.txt", "\xEF\xBB\xBFyy \r\n\t\r\nx");
  shop.write("asked.jsonl", R"({"prompt": "yy"} {"messages": [{"role": "user", "content": "x"}]})");
  for (const char* file : {"asked.txt", "asked.jsonl"}) {
    const std::vector<Json> answers = json_lines(shop.on_cpu(sample + Words{file, "--chat-format", "model"}));
    EXPECT_EQ(answers.at(0).get<std::string>("text") + answers.at(1).get<std::string>("text"), "nook");
  }
  const Words eval = {"eval", "--model", "run", "--generate", "--json", "--data"};
  for (const Words& ranks : {Words{}, {"--ranks", "2", "--zero", "3"}})
    EXPECT_DOUBLE_EQ(json_output(shop.on_cpu(eval + Words{"test.jsonl"} + ranks)).get<double>("exact_match"),
                     2.0 / 3);
  EXPECT_TRUE(exited(shop.on_cpu(eval + Words{"text.txt"}), 2, {"no answers"}));
}

TEST(Tuning, OnlyAnUnlearnedEndOfTurnGetsRowsAndThoseAtTheRateOfNewWeights) {
  const TuningShop shop(chat_template_without_jinja());
  shop.pretrain();
  const auto rate_of_rows = [&](const std::string& run) {
    for (const Json& tensor : json_output(shop.run({"inspect", run, "--json"}))["tensors"].elements())
      if (tensor.get<std::string>("name") == "token_embedding.token_rows.weight")
        return tensor.get<double>("lr_scale");
    return 0.0;
  };
  const Words lora = {"--lora-rank", "2", "--steps", "2", "--lr", "3e-4"};
  ASSERT_TRUE(exited(
      shop.tune("chats.jsonl", "run", lora + Words{"--stop-after", "1", "--ranks", "2", "--zero", "3"}), 0));
  ASSERT_TRUE(exited(shop.run({"train", "--out", "run"}), 0));
  EXPECT_NEAR(rate_of_rows("run"), 10, 1e-5);
  ASSERT_TRUE(exited(shop.tune("chats.jsonl", "tuned", {"--steps", "20"}), 0));
  ASSERT_TRUE(exited(shop.tune("chats.jsonl", "again", lora + Words{"--model", "tuned"}), 0));
  EXPECT_EQ(rate_of_rows("again"), 0);
}

TEST(Tuning, ANewEndOfTurnStartsAsTheEndOfText) {
  const TuningShop shop("");
  shop.write("format.json", R"({"user": {}, "assistant": {"before": ":"}, "end_of_turn": "<end>"})");
  ASSERT_TRUE(exited(
      shop.tune("chats.jsonl", "run", {"--chat-format", "format.json", "--lr", "0", "--steps", "1"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "export"}), 0));
  const Tensor table = nn::load_hf_model(shop / "export").head().base_weight().value();
  EXPECT_EQ(table.select(0, kChatVocabulary).to_vector(), table.select(0, kTextEnd).to_vector());
}

TEST(Tuning, InspectMarksWhatIsScored) {
  const TuningShop shop;
  const Exit exit = shop.run({"inspect", "pairs.jsonl", "--tokenizer", "base"});
  for (const char* side : {"assistant\\n«ok<|im_end|>»", "assistant\\n«never<|im_end|>»"})
    EXPECT_NE(exit.out.find(side), std::string::npos) << exit.out << exit.err;
}

TEST(Tuning, WithoutJinjaOnlyWhatNeedsItIsRefused) {
  const TuningShop shop;
  const ProcessOptions no_python = {.variables = {{"PATH", shop.path()}}};
  const Words tokenize = {"tokenize", "--tokenizer", "base", "--json"};
  EXPECT_TRUE(exited(shop.run(tokenize + Words{"chats.jsonl", "--skip-bad-records"}, no_python), 2,
                     {"python3-jinja2"}));
  EXPECT_TRUE(exited(shop.run(tokenize + Words{"chats.jsonl", "--chat-format", "chatml"}, no_python), 0));
  EXPECT_TRUE(
      exited(shop.run(shop.training("run") + Words{"--model", "base", "--steps", "1"}, no_python), 0));
  // Nothing is imported from the working folder.
  for (const char* module : {"json.py", "jinja2.py"}) shop.write(module, "raise SystemExit(9)");
  EXPECT_TRUE(exited(shop.run(tokenize + Words{"chats.jsonl"}), 0));
}

/// The live processes whose working folder this is.
int processes_in(const fs::path& folder) {
  int count = 0;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator("/proc"))
    count += fs::equivalent(entry.path() / "cwd", folder, ignored) ? 1 : 0;
  return count;
}

TEST(Tuning, TheHelperEndsWithItsParentEvenInsideOneLongOperation) {
  using namespace std::chrono_literals;
  const TuningShop shop("{{ (messages | length * 9) ** (9 ** 8) }}");
  Process process(shop.path(), {"tokenize", "chats.jsonl", "--tokenizer", "base", "--json"});
  while (process.running() && processes_in(shop.path()) < 2) std::this_thread::sleep_for(10ms);
  std::this_thread::sleep_for(1s);
  process.send(SIGKILL);
  EXPECT_EQ(process.wait().status, -SIGKILL);
  for (int i = 0; i < 300 && processes_in(shop.path()) > 0; ++i) std::this_thread::sleep_for(10ms);
  EXPECT_EQ(processes_in(shop.path()), 0);
}

TEST(Tuning, AModelIsFoundByItsNameInTheHubsCache) {
  const TuningShop shop;
  const ProcessOptions cache = {.variables = {{"HF_HUB_CACHE", shop / "hub"}}};
  const Words train = shop.training("run") + Words{"--model", "org/tiny.1", "--steps", "2"};
  EXPECT_TRUE(exited(shop.run(train, cache), 2, {"hf download org/tiny.1"}));
  shop.write("hub/models--org--tiny.1/refs/main", "abc");
  shop.write("hub/models--org--tiny.1/snapshots/abc/config.json", read_file(shop / "base/config.json"));
  EXPECT_TRUE(exited(shop.run(train, cache), 2, {"no weights", "hf download org/tiny.1"}));
  fs::copy(shop / "base", shop / "hub/models--org--tiny.1/snapshots/abc", kOverwrite);
  EXPECT_TRUE(exited(shop.run(train + Words{"--lora-rank", "2", "--stop-after", "1"}, cache), 0));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run"}), 0, {"at step 1"}));
  EXPECT_TRUE(exited(shop.on_cpu({"sample", "--model", "org/tiny.1", "--tokens", "1"}, cache), 0));
}

/// How much likelier "ok" is than "never", in nats, by `eval` of each alone.
double preference_in(const TuningShop& shop, const std::string& model) {
  const auto loss = [&](const char* answer) {
    shop.write("side.jsonl", chat_line({"x", answer}));
    const Json score = json_output(shop.on_cpu({"eval", "--model", model, "--data", "side.jsonl", "--json"}));
    return score.get<double>("loss") * score.get<double>("tokens");
  };
  return loss("never") - loss("ok");
}

WG_DEVICE_SUITE(Dpo);

TEST_P(Dpo, HasTheLossOfItsDefinitionAndResumesWithItsReference) {
  const TuningShop shop(chat_template_without_jinja(), device());
  shop.write("one.jsonl",
             R"({"prompt": [{"role": "user", "content": "x"}], "chosen": "ok", "rejected": "never"})");
  const double before = preference_in(shop, "base");
  for (const Words& way :
       {Words{"--dpo-beta", "0.5"}, {"--dpo-beta", "0.5", "--lora-rank", "2", "--lora-dropout", "0.1"}}) {
    const Words flags = way + Words{"--steps", "3", "--lr", "0.003"};
    ASSERT_TRUE(exited(shop.tune("pairs.jsonl", "run", flags + Words{"--stop-after", "1"}), 0, {"2 pairs"}));
    ASSERT_TRUE(exited(shop.run({"train", "--out", "run"}), 0));
    ASSERT_TRUE(exited(shop.tune("pairs.jsonl", "unbroken", flags), 0));
    EXPECT_EQ(shop.state("run"), shop.state("unbroken"));
    const std::vector<train::StepMetrics> steps = shop.metrics("run");
    EXPECT_NEAR(steps.at(0).loss, std::log(2), 1e-5);
    EXPECT_GT(steps.at(2).named.at("margin"), 0);
    EXPECT_EQ(steps.at(2).named.at("accuracy"), 1);

    const Json score = json_output(shop.on_cpu({"eval", "--model", "run", "--data", "one.jsonl", "--json"}));
    const double margin = preference_in(shop, "run") - before;
    EXPECT_NEAR(score.get<double>("margin"), margin, 1e-4);
    EXPECT_NEAR(score.get<double>("loss"), std::log1p(std::exp(-0.5 * margin)), 1e-4);
    for (const char* folder : {"run", "unbroken"}) fs::remove_all(shop / folder);
  }
}

TEST(DpoRuns, AreRefusedWhereTheyWouldMeanSomethingElse) {
  const TuningShop shop(chat_template_without_jinja());
  EXPECT_TRUE(exited(shop.tune("chats.jsonl", "a", {"--objective", "dpo"}), 2, {"line 1", "DPO needs"}));
  EXPECT_TRUE(exited(shop.tune("chats.jsonl", "a", {"--dpo-beta", "0.2"}), 2, {"--objective dpo"}));
  EXPECT_TRUE(exited(shop.tune("pairs.jsonl", "a", {"--lora-rank", "2", "--lora-embeddings"}), 2,
                     {"trains in full"}));
  EXPECT_TRUE(exited(shop.tune("pairs.jsonl", "a", {"--model", "tiny", "--chat-format", "chatml"}), 2,
                     {"trained model"}));
  ASSERT_TRUE(exited(shop.tune("pairs.jsonl", "chosen", {"--objective", "lm", "--steps", "1"}), 0));
  ASSERT_TRUE(exited(shop.tune("chats.jsonl", "chats", {"--steps", "1"}), 0));
  EXPECT_EQ(shop.history("chosen"), shop.history("chats"));
  EXPECT_TRUE(exited(shop.run({"train", "--from", "chats", "--out", "a", "--data", "pairs.jsonl",
                               "--objective", "dpo", "--steps", "2"}),
                     2, {"--model of a new run"}));

  ASSERT_TRUE(exited(shop.tune("pairs.jsonl", "run", {"--stop-after", "1"}), 0));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run", "--objective", "lm"}), 2));
  fs::rename(shop / "base", shop / "moved");
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run"}), 2, {"reference", "--model"}));
  EXPECT_TRUE(exited(shop.run({"train", "--out", "run", "--model", "moved", "--stop-after", "2"}), 0));
}

}  // namespace
}  // namespace wg::testing
