// Objectives with a count and companions of their own.
#include <widegrad/widegrad.h>

#include "tests/nn/models.h"
#include "tests/support/ranks.h"
#include "tests/train/fixtures.h"

namespace wg::train {
namespace {

WG_DEVICE_SUITE(Objectives);

TEST_P(Objectives, TheSumIsDividedByItsOwnCountInAnyLayout) {
  const auto check = [](const Ranks& ranks) {
    const Tensor inputs = Tensor::from_vector<float>({1, 2, 4}, {3, 1});
    const data::TensorDataset data(inputs, inputs,
                                   {{"weights", Tensor::from_vector<float>({0.5, 1.5, 3}, {3, 1})}});
    for (const auto& [micro_batch, graph] : {std::pair{1, false}, {3, false}, {1, true}}) {
      Scaler model;
      const Objective weighted{.sum =
                                   [&](const data::Batch& batch) {
                                     Variable total =
                                         sum(Variable(batch.inputs) * model.w * batch.field("weights"));
                                     log_metric("total", total);
                                     return total;
                                   },
                               .count = [](const data::Batch& batch) { return sum(batch.field("weights")); }};
      Options options = plain_sgd(3, 3, micro_batch);
      options.cuda_graph = graph;
      // The weighted mean of the inputs is the gradient, and w falls by an eighth of it in each step.
      const double slope = (0.5 + 3 + 12) / 5;
      const StepMetrics last = Trainer(model, weighted, data, &data, options, ranks).run().value();
      EXPECT_NEAR(last.grad_norm, slope, 1e-5);
      EXPECT_NEAR(last.loss, slope * (1 - 2 * slope / 8), 1e-5);
      EXPECT_NEAR(last.named.at("total"), last.loss, 1e-5);
      EXPECT_NEAR(last.val_loss.value(), slope * (1 - 3 * slope / 8), 1e-5);
    }
  };
  if (!testing::is_rank()) check(dist::Communicator::alone(device()));
  testing::on_ranks(4, device(), check);  // one of which has no example
}

TEST(Objective, ACountThatIsNoCountIsRefused) {
  const data::TensorDataset data = losses_of({{1, 2}});
  const auto train_with = [&](const Tensor& count) {
    Scaler model;
    const Objective objective{.sum = model.loss,
                              .count = [&](const data::Batch& /*batch*/) { return count; }};
    Trainer(model, objective, data, nullptr, plain_sgd(1, 1)).run();
    return model.w.item();
  };
  EXPECT_TRUE(testing::refuses([&] { train_with(Tensor::zeros({2})); }, {"count", "one number"}));
  EXPECT_TRUE(testing::refuses([&] { train_with(Tensor::full({}, -1)); }, {"count is -1"}));
  EXPECT_EQ(train_with(Tensor::zeros({})), 1);
}

/// A student learns the logits of a deeper teacher, whose dropout has to be off.
struct Lesson {
  explicit Lesson(uint64_t teacher_seed = 2) {
    testing::randomize(student, 1);
    testing::randomize(teacher, teacher_seed);
    student.parameter("final_norm.weight").set_requires_grad(false);
  }
  static nn::GptConfig deeper() {
    nn::GptConfig config = testing::tiny_llama();
    config.layers = 3;
    return config;
  }
  Objective objective() {
    return {.sum =
                [this](const data::Batch& batch) {
                  const Variable wanted = cast(teacher(batch.inputs), DType::fp32);
                  return sum(pow(cast(student(batch.inputs), DType::fp32) - wanted, 2));
                },
            .companions = {&teacher}};
  }

  nn::Gpt student{testing::tiny_gpt2()}, teacher{deeper(), {.dropout = 0.5}};
  Tensor tokens = testing::random_tokens({5, 4}, {}, 1);
  data::TensorDataset data{tokens, tokens};
};

TEST_P(Objectives, ACompanionIsPlacedFrozenAndShardedWithTheModel) {
  testing::on_ranks(2, device(), [](const Ranks& ranks) {
    // The reference has a teacher that the trainer knows nothing of.
    Options options = plain_sgd(3, 3, 1);
    options.schedule.lr = 1e-3;
    Lesson plain;
    plain.teacher.eval();
    plain.teacher.to(ranks->device());
    const StepMetrics expected = Trainer(plain.student, plain.objective().sum, plain.data, &plain.data,
                                         options, dist::Communicator::alone(ranks->device()))
                                     .run()
                                     .value();
    options.folder = testing::shared_dir() / "run";
    std::vector<int64_t> weight_bytes;
    StepMetrics got;
    // Each stage takes one step of the same run, with more micro-batches on one rank than on the other.
    for (const int zero : {3, 2, 1}) {
      Lesson lesson;
      options.optimizer.sharding.zero = zero;
      options.stop_after = 4 - zero;
      Trainer trainer(lesson.student, lesson.objective(), lesson.data, &lesson.data, options, ranks);
      got = trainer.run().value();
      weight_bytes.push_back(trainer.optimizer().state_bytes().weights);
      EXPECT_GE(weight_bytes.back() * (zero == 3 ? 2 : 1),
                4 * (lesson.teacher.parameter_count() + lesson.student.parameter_count()));
    }
    EXPECT_NEAR(got.loss / expected.loss, 1, 1e-5);
    EXPECT_NEAR(got.val_loss.value() / expected.val_loss.value(), 1, 1e-5);
    EXPECT_EQ(2 * weight_bytes[0], weight_bytes[1]);
    EXPECT_EQ(optim::load_weights(options.folder).size(), plain.student.parameters().size());
  });
}

TEST(Objective, ACompanionIsCastAndHasToStayTheSame) {
  const testing::ScratchDir dir;
  const Options options{
      .schedule = {.steps = 2}, .batch = 2, .stop_after = 1, .folder = dir / "run", .verbose = false};
  Lesson lesson, other(3);
  Trainer(lesson.student, lesson.objective(), lesson.data, nullptr, options).run();
  EXPECT_EQ(lesson.teacher.dtype(), DType::bf16);
  EXPECT_EQ(Trainer(lesson.student, lesson.objective(), lesson.data, nullptr, options).step(), 1);
  EXPECT_TRUE(testing::refuses(
      [&] { Trainer(other.student, other.objective(), other.data, nullptr, options); }, {"companions was"}));
}

}  // namespace
}  // namespace wg::train
