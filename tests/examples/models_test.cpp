// The two example architectures, on each device.
#include "tests/nn/models.h"

#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/core/profile.h>

#include "tests/emu/control.h"
#include "tests/examples/architectures.h"

namespace wg::emu {
// Null, except in the emulated tests.
[[gnu::weak]] Counters take_counters();
}  // namespace wg::emu

namespace wg::testing {
namespace {

constexpr std::array kExamplePresets = {"modern-tiny", "experts-tiny"};

/// Small enough for the emulator.
nn::ModelSpec shrunk(const char* preset) {
  const nn::ModelSpec spec =
      example_preset(preset).with("vocab_size", 65).with("width", 16).with("layers", 2);
  return spec.config().has("window") ? spec.with("window", 3) : spec;
}

std::unique_ptr<nn::LanguageModel> random_model(const char* preset, const nn::ModelOptions& options) {
  std::unique_ptr<nn::LanguageModel> model = shrunk(preset).build(options);
  randomize(*model);
  return model;
}

train::LossFunction loss_of(nn::LanguageModel& model) {
  return
      [&model](const data::Batch& batch) { return model.loss(batch.inputs, batch.targets, Reduction::sum); };
}

WG_DEVICE_SUITE(Examples);

TEST_P(Examples, ACacheGivesTheLogitsOfTheWholeText) {
  for (const char* preset : kExamplePresets) {
    const auto model = random_model(preset, {.device = device()});
    const nn::EvalScope eval(*model);
    const Tensor tokens = random_tokens({1, 9}, device(), 1);
    nn::KvCache cache(9);
    for (const int64_t end : {4, 5, 8, 9}) {
      const Tensor cached = model->next_logits(tokens.slice(1, cache.length(), end), &cache);
      EXPECT_LT(relative_error(cached, model->next_logits(tokens.slice(1, 0, end))), 1e-5) << preset << end;
    }
  }
}

TEST_P(Examples, RecomputingChangesNoGradient) {
  for (const char* preset : kExamplePresets) {
    const auto model = random_model(preset, {.device = device()});
    const Tensor tokens = random_tokens({2, 6}, device(), 1), targets = random_tokens({2, 6}, device(), 2);
    model->loss(tokens, targets).backward();
    const Gradients expected = take_gradients(*model);
    model->set_recompute(true);
    model->loss(tokens, targets).backward();
    expect_gradients(*model, expected, 1e-5);
  }
}

TEST_P(Examples, PackedDocumentsStayApart) {
  expect_documents_stay_apart(*random_model("modern-tiny", {.device = device()}));
  const auto experts = random_model("experts-tiny", {.device = device()});
  EXPECT_TRUE(refuses([&] { expect_documents_stay_apart(*experts); }, {"does not support packed"}));
  experts->eval();
  expect_documents_stay_apart(*experts);
}

TEST_P(Examples, ASteadyStepNeverWaitsForTheHostAndCanBeAGraph) {
  if (device().is_cpu()) GTEST_SKIP() << "only a GPU runs ahead of the host";
  const Tensor tokens = random_tokens({4, 8}, {}, 1);
  const data::TensorDataset data(tokens, random_tokens({4, 8}, {}, 2));
  const auto take_counters = &emu::take_counters;
  for (const char* preset : kExamplePresets) {
    const auto last_step = [&](bool graph) {
      const auto model = random_model(preset, {.device = device()});
      int calls = 0;
      const auto loss = [&](const data::Batch& batch) {
        ++calls;
        if (take_counters != nullptr && calls == 3) take_counters();
        if (take_counters != nullptr && calls == 5) {
          const emu::Counters counters = take_counters();
          EXPECT_FALSE(counters.work.empty());
          EXPECT_EQ(counters.host_waits, 0) << preset;
        }
        return loss_of(*model)(batch);
      };
      const train::Options options{
          .schedule = {.steps = 5}, .batch = 2, .cuda_graph = graph, .verbose = false};
      const train::StepMetrics last = train::Trainer(*model, loss, data, nullptr, options).run().value();
      EXPECT_EQ(calls, graph ? 2 : 5);
      return last.loss;
    };
    EXPECT_EQ(last_step(true), last_step(false)) << preset;
  }
}

TEST(ExamplePlans, AreWithinATenthOfTheMeasuredPeak) {
  for (const char* preset : kExamplePresets) {
    for (const bool recompute : {false, true}) {
      const nn::ModelSpec spec = example_preset(preset);
      const train::MemoryPlan plan =
          train::Job{.model = spec,
                     .seq_len = 64,
                     .micro_batch = 16,
                     .machine = {.device = "cpu"},
                     .recompute = recompute ? train::Recompute::blocks : train::Recompute::none}
              .plan();
      const Tensor tokens = random_tokens({16, 64}, {}, 1);
      const data::TensorDataset data(tokens, tokens);
      const int64_t before = memory_stats({}).live_bytes;
      reset_peak_memory({});
      const auto model = spec.build({.recompute = recompute});
      train::Trainer(*model, loss_of(*model), data, nullptr, {.schedule = {.steps = 2}, .verbose = false})
          .run();
      const double ratio = double(plan.total()) / double(memory_stats({}).peak_bytes - before);
      EXPECT_NEAR(ratio, 1, 0.1) << to_string(plan);
      RecordProperty(fmt::format("{}-{}", preset, recompute), fmt::to_string(ratio));
    }
  }
}

TEST(ExamplePlans, CoverAValidationThatTakesMoreThanTraining) {
  const nn::ModelSpec spec = shrunk("experts-tiny").with("experts", 64).with("layers", 1);
  const auto model = spec.build();
  const Tensor tokens = random_tokens({2, 64}, {}, 1);
  const NoGrad no_grad;
  model->eval();
  const int64_t before = memory_stats({}).live_bytes;
  reset_peak_memory({});
  model->loss(tokens, tokens);
  const double planned = train::measure_activations(
      {.job = {.model = spec, .seq_len = 64, .micro_batch = 2, .precision = optim::parse_recipe("fp32")}});
  EXPECT_NEAR(planned / double(memory_stats({}).peak_bytes - before), 1, 0.1);
}

TEST(ExampleLosses, TheBalancingLossCostsNoProductAtTheHead) {
  const auto model = random_model("experts-tiny", {});
  const Tensor tokens = random_tokens({1, 8}, {}, 1);
  profile::take();
  profile::set_enabled(true);
  const Variable loss = model->loss(tokens, tokens, Reduction::sum);
  loss.backward();
  EXPECT_GT(loss.item(), 0);
  profile::set_enabled(false);
  const std::vector<profile::Entry> entries = profile::take();
  const auto head = std::ranges::find(entries, "cross_entropy", &profile::Entry::name);
  ASSERT_NE(head, entries.end());
  EXPECT_EQ(head->calls, 1);
}

}  // namespace
}  // namespace wg::testing
