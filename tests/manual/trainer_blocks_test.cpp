// The manual's blocks on the trainer and its data.
#include <widegrad/apps/data/dataset.h>
#include <widegrad/autograd/metrics.h>

#include "tests/manual/context.h"

namespace wg::testing {
namespace {

/// Options for a short run in fp32, and the metrics that it reports.
class ManualTrainer : public ::testing::Test {
 protected:
  ManualTrainer() {
    options.schedule = {.lr = 0.02, .steps = 10};
    options.batch = 2;
    options.optimizer.recipe = optim::parse_recipe("fp32");
    options.verbose = false;
    options.on_step = [this](const train::StepMetrics& step) { steps.push_back(step); };
  }

  const CurrentFolder folder;
  train::Options options;
  std::vector<train::StepMetrics> steps;
};

TEST_F(ManualTrainer, BatchFields) {
  nn::Linear model(1, 1, {.init = nn::Init::constant(0)});
  const auto column = [](float first, float second) {
    return Tensor::from_vector<float>({first, second}, {2, 1});
  };
  const Tensor inputs = column(1, 1), targets = column(2, 100), weights = column(3, 0);

  const data::TensorDataset dataset(inputs, targets, {{"weights", weights}});
  const auto loss = [&](const data::Batch& batch) {
    return sum(pow(model(batch.inputs) - batch.targets, 2) * Variable(batch.field("weights")));
  };

  train::Trainer(model, loss, dataset, nullptr, options).run();
  EXPECT_NEAR(steps.at(0).loss, 3 * 2 * 2 / 2.0, 1e-5);
}

TEST_F(ManualTrainer, AnObjective) {
  nn::Linear model(1, 1, {.init = nn::Init::constant(0)}), teacher(1, 1, {.init = nn::Init::constant(2)});
  const Tensor inputs = Tensor::from_vector<float>({1, 2}, {2, 1});
  const data::TensorDataset dataset(inputs, inputs,
                                    {{"weights", Tensor::from_vector<float>({3, 1}, {2, 1})}});

  const train::Objective objective{
      .sum =
          [&](const data::Batch& batch) {
            const Variable error = model(batch.inputs) - teacher(batch.inputs);
            return sum(error * error * Variable(batch.field("weights")));
          },
      .count = [](const data::Batch& batch) { return sum(Variable(batch.field("weights"))); },
      .companions = {&teacher}};
  train::Trainer(model, objective, dataset, nullptr, options).run();

  EXPECT_NEAR(steps.at(0).loss, (3 * 2 * 2 + 4 * 4) / 4.0, 1e-5);
  EXPECT_EQ(teacher.weight().value().item(), 2);
}

TEST_F(ManualTrainer, NamedMetrics) {
  nn::Gpt model = small_gpt();
  const auto penalty = [](const data::Batch& batch) {
    return Variable(Tensor::full({}, batch.targets.numel()));
  };

  const auto loss = [&](const data::Batch& batch) {
    const Variable entropy = model.loss(batch.inputs, batch.targets, Reduction::sum);
    log_metric("entropy", entropy);
    return entropy + penalty(batch);
  };

  const auto dataset = alphabet();
  train::Trainer(model, loss, dataset, nullptr, options).run();
  EXPECT_NEAR(steps.at(9).named.at("entropy"), steps.at(9).loss - 1, 1e-5);
}

TEST_F(ManualTrainer, AGradientHook) {
  nn::Gpt model = small_gpt();
  const auto values = [&](const char* name) { return model.parameter(name).value().to_vector(); };
  const auto head = values("head.weight"), norm = values("final_norm.weight");

  options.on_gradients = [&](int64_t step, const optim::Gradients& gradients) {
    if (step <= 100) kernels::fill(gradients.at("head.weight"), 0);
  };

  const auto dataset = alphabet();
  options.optimizer.weight_decay = 0;
  train::Trainer(model, train::token_loss(model), dataset, nullptr, options).run();
  EXPECT_EQ(values("head.weight"), head);
  EXPECT_NE(values("final_norm.weight"), norm);
}

TEST_F(ManualTrainer, Lora) {
  nn::Gpt model = small_gpt();
  options.folder = "run";

  nn::add_lora(model, {.rank = 16, .alpha = 32});
  options.trained_only = true;  // checkpoints leave out what is frozen

  const auto dataset = alphabet();
  train::Trainer(model, train::token_loss(model), dataset, nullptr, options).run();
  const auto saved = optim::load_weights("run");
  EXPECT_FALSE(saved.empty());
  for (const auto& [name, weight] : saved) EXPECT_NE(name.find("lora_"), std::string::npos) << name;
}

/// Two examples of four tokens. Example i's second document begins at token i + 1.
class TwoDocuments : public data::Dataset {
 public:
  int64_t size() const override { return 2; }
  void read(int64_t /*index*/, const Tensor& input, const Tensor& target) const override {
    kernels::fill(input, 1);
    kernels::fill(target, 2);
  }

  data::ExampleLayout layout() const override {
    return {{length}, DType::int32, {length}, DType::int32, {{"documents", {{length}, DType::int32}}}};
  }
  void read_fields(int64_t index, const data::Fields& fields) const override {
    write_document_ids(index, fields.at("documents").mutable_data<int32_t>());
  }

 private:
  static constexpr int64_t length = 4;

  static void write_document_ids(int64_t index, int32_t* ids) {
    for (int64_t i = 0; i < length; ++i) ids[i] = i > index ? 1 : 0;
  }
};

TEST(Manual, ADataSetWithFields) {
  EXPECT_EQ(first_two(TwoDocuments()).field("documents").to_vector<int32_t>(),
            (std::vector<int32_t>{0, 1, 1, 1, 0, 0, 1, 1}));
}

TEST_F(ManualTrainer, MixedSources) {
  folder.write("web/pages.txt", std::string(1800, 'w'));
  folder.write("code/main.txt", std::string(1800, 'c'));
  nn::Gpt model = small_gpt(256);
  const data::Tokenizer tokenizer;
  std::map<char, int64_t> rows;
  const auto loss = [&](const data::Batch& batch) {
    for (int64_t row = 0; row < batch.size() && model.is_training(); ++row)
      ++rows[static_cast<char>(batch.inputs.to_vector<int32_t>()[row * 256 + 1])];
    return model.loss(batch.inputs, batch.targets, Reduction::sum);
  };

  const data::Sources sources({"web/", "code/"}, {}, {.seq_len = 256, .tokenizer = tokenizer},
                              {.mix = {3, 1}});
  options.schedule.steps = ceil_div(2 * sources.train().size(), options.batch);  // two epochs
  train::Trainer trainer(model, loss, sources.train(), sources.validation(), options);

  trainer.run();
  EXPECT_EQ(rows['w'] + rows['c'], 2 * sources.train().size());
  EXPECT_NEAR(rows['w'], 0.75 * 2 * sources.train().size(), 1);
  EXPECT_TRUE(steps.back().val_loss.has_value());
}

TEST_F(ManualTrainer, Chats) {
  folder.take("chats/run/tokenizer", "model");
  folder.take("chats/chats.jsonl", "chats.jsonl");
  nn::Gpt model({.vocab_size = 22, .context_length = 1024, .layers = 1, .width = 4, .heads = 1});
  options.schedule.steps = 2;
  options.batch = 1;

  train::TokenizerSource tokenizer = train::TokenizerSource::open("model/");
  const auto format = train::set_up_chat(tokenizer);  // null if there is no template
  const data::Sources sources({"chats.jsonl"}, {}, {.seq_len = 1024, .tokenizer = tokenizer.tokenizer},
                              {.reading = {.chat = format}, .packing = data::Packing::records});
  train::Trainer(model, train::token_loss(model), sources.train(), sources.validation(), options).run();

  // Only the answers and their ends of turn are targets.
  ASSERT_NE(sources.validation(), nullptr);
  EXPECT_EQ(sources.train().target_count(0) + sources.validation()->target_count(0), 53);
  EXPECT_LT(steps.at(1).loss, steps.at(0).loss);
}

TEST_F(ManualTrainer, AJobOnChatsWithABaseModel) {
  const nn::GptConfig config{.vocab_size = 256, .context_length = 96, .layers = 1, .width = 4, .heads = 1};
  nn::export_hf_model(nn::Gpt(config), config, "base");
  folder.take("chats/chats.jsonl", "chats.jsonl");

  train::Job job{.model = "base/", .data = {"chats.jsonl"}, .out = "run", .chat_format = "chatml"};

  job.steps = 1;
  job.batch = 1;
  job.train();
  EXPECT_EQ(train::load_model("run")->vocab_size(), 256 + 2);

  const double loss = job.evaluate({"chats.jsonl"}).loss;
  train::Chat chat = job.chat({.max_tokens = 8});
  const std::string answer = chat.answer("1+2").text;
  job.export_to("tuned");

  EXPECT_EQ(chat.messages().back().content, answer);
  EXPECT_NEAR(train::Job{.model = "tuned"}.evaluate({"chats.jsonl"}).loss, loss, 0.02);
}

}  // namespace
}  // namespace wg::testing
