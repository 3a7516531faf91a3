// A job does for a program what the commands do, with the same defaults.
#include <csignal>

#include <widegrad/core/file.h>
#include <widegrad/widegrad.h>

#include "tests/cli/program.h"
#include "tests/data/samples.h"
#include "tests/support/ranks.h"

namespace wg::train {
namespace {

using testing::exited;
using testing::refuses;
using testing::Words;
using testing::operator+;  // NOLINT(misc-unused-using-decls)

/// A workshop with "base", a trained model that knows nothing of chats, and "chats.jsonl".
struct JobShop : testing::Workshop {
  explicit JobShop(Device device = {})
      : Workshop(device), machine{.device = to_string(device), .threads = 1} {
    write(
        "model/config.json",
        R"({"model_type": "gpt2", "vocab_size": 256, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2})");
    write("chats.jsonl",
          R"({"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "ok"}]})");
    Job start = job("model", "text.txt", "start");
    start.steps = 2;
    start.batch = 2;
    start.val_tokens = 1;
    start.train();
    start.export_to(path() / "base");
  }
  ~JobShop() { set_num_threads(threads); }
  JobShop(const JobShop&) = delete;
  JobShop& operator=(const JobShop&) = delete;

  Job job(const char* model, const char* data, const char* out) const {
    return {.model = path() / model, .data = {path() / data}, .out = path() / out, .machine = machine};
  }
  Words on_machine() const { return {"--device", *machine.device, "--threads", "1"}; }

  int threads = num_threads();
  Machine machine;
};

Objective imitation(nn::LanguageModel& student, const Companions& companions) {
  return {.sum = [&student, &teacher = *companions[0]](const data::Batch& batch) {
    const Variable wanted = cast(teacher(batch.inputs), DType::fp32);
    return sum(pow(cast(student(batch.inputs), DType::fp32) - wanted, 2));
  }};
}

WG_DEVICE_SUITE(Jobs);

TEST_P(Jobs, TuneABaseModelOnChatsAsTheCommandDoesAndReadItsRun) {
  const JobShop shop(device());
  Job job = shop.job("base", "chats.jsonl", "run");
  job.lora.rank = 2;
  job.chat_format = "chatml";
  job.val = job.data;
  job.steps = 3;
  job.batch = 1;
  job.deterministic = true;
  job.stop_after = 2;
  EXPECT_EQ(job.train().step, 2);
  job.stop_after.reset();
  const TrainResult result = job.train();
  EXPECT_TRUE(result.trained && result.step == result.steps);
  EXPECT_FALSE(Job{.out = job.out}.train().trained);
  EXPECT_FALSE(deterministic());

  const Words flags = {"train",       "--model", "base",    "--data",      "chats.jsonl", "--val",
                       "chats.jsonl", "--out",   "command", "--lora-rank", "2",           "--chat-format",
                       "chatml",      "--steps", "3",       "--batch",     "1",           "--deterministic"};
  ASSERT_TRUE(exited(shop.run(flags + shop.on_machine()), 0, {"adds the token"}));
  EXPECT_EQ(shop.history("run"), shop.history("command"));
  EXPECT_EQ(shop.state("run"), shop.state("command"));
  EXPECT_TRUE(exists(shop / "run/tokenized"));

  // From here on the job means its run, and not the model that it began with.
  EXPECT_NEAR(job.evaluate(job.data).loss, result.last.value().val_loss.value(), 1e-3);
  const Json talk = testing::json_output(shop.run(
      Words{"chat", "--model", "run", "--tokens", "4", "--json"} + shop.on_machine(), {.input = "x"}));
  Chat chat = job.chat({.max_tokens = 4});
  EXPECT_EQ(Json(chat.answer("x").ids).dump(), talk["ids"].dump());
  EXPECT_TRUE(refuses([&] { chat.answer(std::string(40, 'x')); }, {"at most 32"}));
  EXPECT_EQ(chat.messages().size(), 2);
  EXPECT_EQ(job.export_to(shop / "export"), 3);
  const Job exported{.model = shop / "export", .machine = shop.machine};
  const nn::GenerateOptions greedy = {.max_tokens = 4, .sampling = {.temperature = 0}};
  EXPECT_EQ(exported.sample("x", greedy).ids, job.sample("x", greedy).ids);
}

TEST(Job, PlansAsTheCommandDoes) {
  const Job job{.model = "gpt2", .lora = {.rank = 4}, .machine = {.device = "cuda", .ranks = 4}, .zero = 3};
  EXPECT_EQ(to_json(job.plan()) + "\n", testing::Workshop()
                                            .run({"plan", "--model", "gpt2", "--lora-rank", "4", "--device",
                                                  "cuda", "--ranks", "4", "--zero", "3", "--json"})
                                            .out);
}

TEST(Job, TakesAProgramsOwnModelAndData) {
  const JobShop shop;
  const auto rows =
      std::make_shared<data::TokenDataset>(data::TokenDataset::from_text("abcabcabcabca", {.seq_len = 4}));
  int steps_seen = 0;
  const Job job{
      .model = nn::GptConfig{.vocab_size = 256, .context_length = 8, .layers = 1, .width = 16, .heads = 2},
      .out = shop / "run",
      .dataset = rows,
      .val_dataset = rows,
      .epochs = 150,
      .batch = 3,
      .lr = 0.01,
      .machine = shop.machine,
      .on_step = [&](const StepMetrics& /*step*/) { ++steps_seen; }};
  Training training(job);
  const double val_loss = training.run().last.value().val_loss.value();
  EXPECT_EQ(steps_seen, 150);
  EXPECT_EQ(training.model().vocab_size(), 256);
  EXPECT_NEAR(job.evaluate(*rows).loss, val_loss, 1e-6);
  EXPECT_EQ(
      shop.run({"sample", "--model", "run", "--prompt", "a", "--tokens", "3", "--temperature", "0"}).out,
      "abca\n");
}

TEST(Job, RefusesWhatItCannotDoAndLeavesNoFolder) {
  const JobShop shop;
  shop.write("other/config.json", read_file(shop / "base/config.json"));
  shop.write("other/model.safetensors", read_file(shop / "base/model.safetensors"));
  shop.write("other/tokenizer.json", testing::tokenizer_json());
  const auto teach = [](Job& job, const std::string& teacher) {
    job.companions = {teacher};
    job.objective = imitation;
  };
  const std::vector<std::pair<std::function<void(Job&)>, std::string>> cases = {
      {[](Job& job) { job.out.clear(); }, "`out`"},
      {[](Job& job) { job.data.clear(); }, "--data is required"},
      {[](Job& job) { job.batch = 0; }, "--batch"},
      {[](Job& job) { job.seq_len = 0; }, "--seq-len"},
      {[](Job& job) { job.micro_batch = -1; }, "--micro-batch"},
      {[](Job& job) { job.lora.rank = 0; }, "rank"},
      {[](Job& job) { job.zero = 4; }, "4"},
      {[](Job& job) { job.machine.ranks = 2; }, "supervise()"},
      {[](Job& job) { job.companions = {"tiny"}; }, "no objective"},
      {[&](Job& job) { teach(job, "tiny"); }, "no weights"},
      {[&](Job& job) { teach(job, shop / "other"); }, "another tokenizer"}};
  for (const auto& [spoil, fragment] : cases) {
    Job job = shop.job("base", "text.txt", "run");
    spoil(job);
    EXPECT_TRUE(refuses([&] { job.train(); }, {fragment}));
    EXPECT_FALSE(exists(shop / "run")) << fragment;
  }
}

TEST(Job, PlansItsObjectiveAndCompanions) {
  const JobShop shop;
  Job job = shop.job("model", "text.txt", "run");
  job.steps = 1;
  job.micro_batch = job.batch = 32;
  job.val_tokens = 1;
  const MemoryPlan alone = job.plan();
  job.companions = {shop / "base"};
  job.objective = imitation;
  const MemoryPlan plan = job.plan();
  EXPECT_EQ(plan.companion_parameters, plan.parameters);
  EXPECT_GT(plan.total(), 1.5 * double(alone.total()));

  const int64_t before = memory_stats({}).live_bytes;
  reset_peak_memory({});
  Training training(job);
  EXPECT_EQ(training.trainer().optimizer().state_bytes().total(), plan.state.total());
  training.run();
  EXPECT_NEAR(double(plan.total()) / double(memory_stats({}).peak_bytes - before), 1, 0.1) << to_string(plan);
}

TEST_P(Jobs, FollowEachOtherOnSeveralRanks) {
  testing::on_ranks(2, device(), [](const std::shared_ptr<dist::Communicator>& ranks) {
    const auto rows =
        std::make_shared<data::TokenDataset>(data::TokenDataset::from_text("abcdefghijklm", {.seq_len = 4}));
    Job job{
        .model = nn::GptConfig{.vocab_size = 256, .context_length = 4, .layers = 2, .width = 16, .heads = 2},
        .out = testing::shared_dir() / "teacher",
        .dataset = rows,
        .val_dataset = rows,
        .steps = 2,
        .batch = 3,
        .precision = optim::parse_recipe("fp32"),
        .machine = {.threads = 1, .communicator = ranks}};
    // The next job waits for what the first rank does alone.
    if (job.train().first_rank) job.export_to(testing::shared_dir() / "export");
    job.companions = {testing::shared_dir() / "export"};
    job.objective = imitation;
    job.seed = 1;
    std::vector<double> losses;
    for (const int zero : {1, 3}) {
      job.out = testing::shared_dir() / fmt::to_string(zero);
      job.zero = zero;
      losses.push_back(job.train().last.value().val_loss.value());
      EXPECT_NEAR(job.evaluate(*rows).loss / losses.back(), 1, 1e-5);
    }
    EXPECT_NEAR(losses[1] / losses[0], 1, 1e-5);
  });
}

TEST(Job, AStudentKeepsItsTeachersCheckpointWhileThatRunGoesOn) {
  const JobShop shop;
  const Job teacher{.out = shop / "start", .keep = 1};
  const auto student = [&](const char* out, int64_t stop) {
    Job job = shop.job("model", "text.txt", out);
    job.companions = {teacher.out};
    job.objective = imitation;
    job.steps = 2;
    job.stop_after = stop;
    return job.train().last.value().loss;
  };
  student("broken", 1);
  const double whole = student("whole", 2);
  Job more = teacher;
  more.steps = 4;
  more.train();
  EXPECT_EQ(student("broken", 2), whole);
}

TEST(Job, TakesAProgramsConfigAsItIsAndScoresAnObjectiveOnItsFields) {
  const testing::ScratchDir dir;
  const Tensor tokens = Tensor::from_vector<int32_t>({1, 2, 3, 4}, {2, 2});
  const auto rows = std::make_shared<data::TensorDataset>(tokens, tokens,
                                                          data::Fields{{"weights", Tensor::full({2, 2}, 3)}});
  const auto weighted = [](nn::LanguageModel& model, const Companions& /*companions*/) {
    return Objective{.sum = [&model](const data::Batch& b) {
      return sum(model.loss(b.inputs, b.targets, Reduction::none) * Variable(b.field("weights"))) /
             mean(b.field("weights"));
    }};
  };
  const Job job{
      .model = nn::GptConfig{.vocab_size = 17, .context_length = 2, .layers = 1, .width = 8, .heads = 1},
      .out = dir / "run",
      .dataset = rows,
      .val_dataset = rows,
      .objective = weighted,
      .steps = 1};
  const StepMetrics step = job.train().last.value();
  EXPECT_NEAR(step.loss, std::log(17), 0.2);
  EXPECT_NEAR(job.evaluate(*rows).loss, step.val_loss.value(), 1e-5);
}

TEST(JobExamples, FineTuneIsTheCommandWithItsDefaults) {
  const JobShop shop;
  Job chatty = shop.job("base", "chats.jsonl", "chatty");
  chatty.chat_format = "chatml";
  chatty.steps = 1;
  chatty.train();
  chatty.export_to(shop / "instruct");
  // Enough for a thousand steps, so that a signal finds it running.
  std::string chats;
  for (int i = 0; i < 6000; ++i) {
    chats +=
        fmt::format(
            R"({{"messages": [{{"role": "user", "content": "{}"}}, {{"role": "assistant", "content": "ok"}}]}})",
            i) +
        "\n";
  }
  shop.write("chats.jsonl", chats);

  const testing::ProcessOptions example = {
      .example = "fine_tune", .variables = {{"OMP_NUM_THREADS", "1"}, {"CUDA_VISIBLE_DEVICES", ""}}};
  for (int attempt = 0; attempt < 2; ++attempt) {
    const int64_t done = attempt == 0 ? 0 : std::ssize(shop.metrics("run"));
    testing::Process tuning(shop.path(), {"instruct", "chats.jsonl", "run"}, example);
    ASSERT_TRUE(shop.reaches(tuning, "run", done + 1));
    tuning.send(SIGINT);
    ASSERT_TRUE(exited(tuning.wait(), 0, {attempt == 0 ? "LoRA of rank 8" : "resumed"}));
  }
  const Words flags = {"train",
                       "--model",
                       "instruct",
                       "--data",
                       "chats.jsonl",
                       "--out",
                       "command",
                       "--lora-rank",
                       "8",
                       "--stop-after",
                       fmt::to_string(shop.metrics("run").size())};
  ASSERT_TRUE(exited(shop.run(flags + shop.on_machine()), 0));
  EXPECT_EQ(shop.history("run"), shop.history("command"));
  EXPECT_EQ(shop.state("run"), shop.state("command"));
  EXPECT_TRUE(exited(shop.run({"chat", "--model", "run", "--tokens", "2"}, {.input = "x"}), 0));
  EXPECT_TRUE(exited(shop.run({"export", "run", "--out", "tuned"}), 0));
}

TEST(JobExamples, DistillComesCloserToItsTeacher) {
  const testing::Workshop shop;
  ASSERT_TRUE(exited(shop.train("teacher", {"--seq-len", "2"}), 0));
  testing::Process student(shop.path(), {"teacher", "text.txt", "run"}, {.example = "distill"});
  ASSERT_TRUE(shop.reaches(student, "run", 20));
  student.send(SIGINT);
  ASSERT_TRUE(exited(student.wait(), 0, {"companion teacher"}));
  const std::vector<StepMetrics> metrics = shop.metrics("run");
  EXPECT_GT(metrics.back().loss, 0);
  EXPECT_LT(metrics.back().loss, metrics.front().loss / 4);
  EXPECT_TRUE(exited(shop.run({"sample", "--model", "run", "--tokens", "2"}), 0));
  EXPECT_TRUE(exited(shop.run({"train", "--model", "run", "--data", "text.txt", "--out", "run"}), 2,
                     {"objective was"}));
}

}  // namespace
}  // namespace wg::train
