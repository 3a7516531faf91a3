// The example architectures, on each device.
#include "tests/nn/models.h"

#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/profile.h>
#include <widegrad/nn/recurrent.h>

#include "tests/emu/control.h"
#include "tests/examples/architectures.h"

namespace wg::emu {
// Null, except in the emulated tests.
[[gnu::weak]] Counters take_counters();
}  // namespace wg::emu

namespace wg::testing {
namespace {

constexpr std::array kExamplePresets = {"modern-tiny", "experts-tiny", "hybrid-tiny"};

/// Small enough for the emulator.
nn::ModelSpec shrunk(const char* preset) {
  const nn::ModelSpec spec = example_preset(preset)
                                 .with("vocab_size", 65)
                                 .with("width", 16)
                                 .with("layers", preset == std::string_view("hybrid-tiny") ? 3 : 2);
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
  for (const char* preset : kExamplePresets)
    expect_documents_stay_apart(*random_model(preset, {.device = device()}));
}

TEST(ExampleModels, PassEveryCheck) {
  for (const nn::ModelSpec& spec :
       {shrunk("modern-tiny"), shrunk("experts-tiny"), shrunk("hybrid-tiny"),
        shrunk("experts-tiny").with("balance", "bias").with("shared_hidden", 8)}) {
    const nn::Verification result = nn::verify(spec);
    for (const auto& check : result.checks)
      EXPECT_EQ(check.status, nn::Verification::Status::passed) << describe(spec) << "\n" << check.text;
  }
}

TEST_P(Examples, ASteadyStepNeverWaitsForTheHostAndCanBeAGraph) {
  if (device().is_cpu()) GTEST_SKIP() << "only a GPU runs ahead of the host";
  const Tensor tokens = random_tokens({4, 8}, {}, 1);
  const data::TensorDataset data(tokens, random_tokens({4, 8}, {}, 2));
  const auto take_counters = &emu::take_counters;
  for (const char* preset : {"modern-tiny", "hybrid-tiny"}) {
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

TEST_P(Examples, ExpertsMakeOneRoundTripToTheHostPerLayer) {
  const auto take_counters = &emu::take_counters;
  if (device().is_cpu() || take_counters == nullptr) GTEST_SKIP() << "only the emulator counts waits";
  const auto model = random_model("experts-tiny", {.device = device()});
  const Tensor tokens = random_tokens({1, 8}, device(), 1);
  // Products are checked on first use, and the second pass is the first to add to a gradient.
  for (int i = 0; i < 2; ++i) model->loss(tokens, tokens).backward();
  take_counters();
  model->loss(tokens, tokens).backward();
  // In each of two layers the counts come and the padding goes back, and a copy counts as two waits.
  EXPECT_EQ(take_counters().host_waits, 2 * 2 * 2);
}

TEST(ExamplePlans, ADeltaNetBlockOfWidth1024Keeps300MiBAtMost) {
  const auto build = [](const Json& config, const nn::ModelOptions& /*options*/) {
    nn::GptConfig gpt = tiny_llama();
    gpt.context_length = 2048;
    gpt.layers = config.get<int64_t>("layers");
    gpt.width = 1024;
    gpt.mlp_width = 3584;
    const auto make = [](const nn::GptConfig& c, int64_t) {
      return std::make_unique<nn::GatedDeltaNet>(c.width);
    };
    return std::make_unique<nn::Gpt>(gpt, nn::GptOptions{.make_attention = make});
  };
  if (nn::find_architecture("delta") == nullptr)
    nn::register_architecture(
        {"delta", {{"vocab_size", 65}, {"context_length", 2048}, {"layers", 1}}, {}, build});
  const auto mib = [](int64_t layers) {
    const train::Job job{.model = nn::ModelSpec("delta", {{"layers", layers}}), .seq_len = 2048};
    return double(job.plan().activations) / (1 << 20);
  };
  RecordProperty("MiB", fmt::format("{:.0f} alone, {:.0f} for each more", mib(1), mib(2) - mib(1)));
  EXPECT_LE(mib(1), 300);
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
  struct Thorough : nn::Layer {
    Variable forward(const Variable& x) override {
      return is_training() ? x : sum(x * Tensor::zeros({256, 1, 1, 1}), 0);
    }
  };
  const auto build = [](const Json& /*config*/, const nn::ModelOptions& /*options*/) {
    const auto make = [](const nn::GptConfig&, int64_t) { return std::make_unique<Thorough>(); };
    return std::make_unique<nn::Gpt>(nn::GptConfig{65, 64, 1, 16, 2}, nn::GptOptions{.make_mlp = make});
  };
  if (nn::find_architecture("thorough") == nullptr)
    nn::register_architecture({"thorough", {{"vocab_size", 65}, {"context_length", 64}}, {}, build});
  const nn::ModelSpec spec("thorough", {});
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
