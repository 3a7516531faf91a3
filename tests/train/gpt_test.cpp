// The trainer with a real model: replicas, the steady state, and memory against the plan.
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/file.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/nn/gpt.h>

#include "tests/emu/control.h"
#include "tests/support/ranks.h"
#include "tests/support/testing.h"

namespace wg::emu {
// Null, except in the emulated tests.
[[gnu::weak]] Counters take_counters();
}  // namespace wg::emu

namespace wg::train {
namespace {

const nn::GptConfig kSpeck = {.vocab_size = 17, .context_length = 8, .layers = 1, .width = 16, .heads = 2};

data::TensorDataset counting_tokens(const nn::GptConfig& config, int64_t rows) {
  std::vector<int32_t> ids(rows * config.context_length);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = int32_t(i * i / 3 % config.vocab_size);
  const Tensor tokens = Tensor::from_vector(ids, {rows, config.context_length});
  return {tokens, tokens};
}

LossFunction summed_loss(nn::Gpt& model) {
  return
      [&model](const data::Batch& batch) { return model.loss(batch.inputs, batch.targets, Reduction::sum); };
}

WG_DEVICE_SUITE(GptTraining);

TEST(ShardedTrainer, OneRanksOnStepMayRunTheModel) {
  testing::on_ranks(2, Device::cpu(), [](const std::shared_ptr<dist::Communicator>& ranks) {
    nn::GptConfig config = kSpeck;
    config.layers = 4;
    const data::TensorDataset data = counting_tokens(config, 3);
    const Tensor prompt = Tensor::zeros({1, 2}, DType::int32);
    std::map<int, std::vector<std::vector<float>>> logits;
    for (const int zero : {1, 3}) {
      manual_seed(1);
      nn::Gpt model(config);
      Options options = {.schedule = {.kind = optim::ScheduleKind::constant, .steps = 2},
                         .batch = 2,
                         .optimizer = {.sharding = {zero}},
                         .verbose = false};
      if (ranks->rank() == 1)
        options.on_step = [&](const StepMetrics& /*metrics*/) {
          logits[zero].push_back(model.next_logits(prompt).to_vector());
        };
      Trainer(model, summed_loss(model), data, &data, options, ranks).run();
    }
    EXPECT_EQ(logits[3].size(), 2 * ranks->rank());
    EXPECT_EQ(logits[3], logits[1]);
  });
}

TEST_P(GptTraining, ReplicasStayBitIdentical) {
  testing::on_ranks(3, device(), [](const std::shared_ptr<dist::Communicator>& ranks) {
    manual_seed(ranks->rank());
    nn::Gpt model(kSpeck, {.dropout = 0.1F});
    const auto weights = [&] {
      Checksum sum;
      for (const auto& [name, variable] : model.parameters()) {
        const std::vector<float> values = variable.value().to_vector();
        sum.add(std::as_bytes(std::span(values)));
      }
      return sum.hex();
    };
    const data::TensorDataset data = counting_tokens(kSpeck, 9);
    Trainer trainer(model, summed_loss(model), data, nullptr,
                    {.schedule = {.steps = 12},
                     .batch = 5,
                     .micro_batch = 1,
                     .optimizer = {.recipe = optim::parse_recipe("bf16-stochastic"), .bucket_elements = 512},
                     .verbose = false},
                    ranks);
    const std::string before = weights();
    trainer.run();
    const std::string after = weights();
    EXPECT_NE(after, before);
    EXPECT_EQ(ranks->all_gather_text(after, "weights"), std::vector(3, after));
  });
}

TEST_P(GptTraining, ASteadyStepAllocatesNothingAndNeverIdlesTheDevice) {
  nn::Gpt model(kSpeck, {.device = device(), .dropout = 0.1F});
  const data::TensorDataset data = counting_tokens(kSpeck, 9);
  const auto take_counters = &emu::take_counters;
  int calls = 0;
  std::vector<int64_t> allocations;
  emu::Counters counters;
  const auto loss = [&](const data::Batch& batch) {
    // There are two micro-batches, so this looks at the starts of steps 4 and 12.
    if (++calls == 7 || calls == 23) {
      allocations.push_back(memory_stats(device()).system_allocations);
      if (take_counters != nullptr) counters = take_counters();
    }
    return summed_loss(model)(batch);
  };
  Trainer(model, loss, data, nullptr,
          {.schedule = {.steps = 12}, .batch = 3, .micro_batch = 2, .verbose = false})
      .run();
  ASSERT_EQ(allocations.size(), 2);
  EXPECT_EQ(allocations[1], allocations[0]);
  if (take_counters == nullptr || device().is_cpu()) return;
  EXPECT_FALSE(counters.work.empty());
  EXPECT_EQ(counters.allocations, 0);
  EXPECT_EQ(counters.host_waits, 0);
}

TEST(Plan, MatchesTheAllocator) {
  struct Case {
    const char *preset, *recipe;
    int64_t seq_len, micro_batch;
    bool recompute, dropout;
  };
  for (const Case& c :
       {Case{"tiny", "bf16-master", 64, 16, false, false}, Case{"tiny", "fp32", 256, 4, false, true},
        Case{"tiny", "bf16-kahan", 64, 32, true, false}, Case{"small", "bf16-split", 64, 2, true, true},
        Case{"llama-tiny", "bf16-master", 128, 8, false, false}}) {
    nn::GptConfig config = nn::GptConfig::preset(c.preset);
    config.context_length = c.seq_len;
    const MemoryPlan plan = Job{.model = config,
                                .seq_len = c.seq_len,
                                .micro_batch = c.micro_batch,
                                .precision = optim::parse_recipe(c.recipe),
                                .machine = {.device = "cpu"},
                                .recompute = c.recompute ? Recompute::blocks : Recompute::none}
                                .plan();
    const data::TensorDataset data = counting_tokens(config, c.micro_batch);
    const int64_t before = memory_stats({}).live_bytes;
    reset_peak_memory({});
    nn::Gpt model(config, {.dropout = c.dropout ? 0.1F : 0, .recompute = c.recompute});
    Trainer trainer(
        model, summed_loss(model), data, nullptr,
        {.schedule = {.steps = 1}, .batch = c.micro_batch, .optimizer = {plan.recipe()}, .verbose = false});
    EXPECT_EQ(plan.parameters, model.parameter_count());
    EXPECT_NEAR(double(plan.state.total()) / double(memory_stats({}).live_bytes - before), 1, 0.01)
        << to_string(plan);
    trainer.run();
    EXPECT_NEAR(double(plan.total()) / double(memory_stats({}).peak_bytes - before), 1, 0.1)
        << to_string(plan);
  }
}

TEST(Plan, AgreesWithTheAllocatorUnderLora) {
  const nn::GptConfig config = nn::GptConfig::preset("llama-tiny");
  const nn::LoraConfig lora{.rank = 16};
  const data::TensorDataset data = counting_tokens(config, 2);
  for (const bool recompute : {false, true}) {
    const MemoryPlan plan = Job{.model = config,
                                .lora = {.rank = lora.rank},
                                .micro_batch = 2,
                                .machine = {.device = "cpu"},
                                .recompute = recompute ? Recompute::blocks : Recompute::none}
                                .plan();
    const int64_t before = memory_stats({}).live_bytes;
    reset_peak_memory({});
    nn::Gpt model(config, {.dtype = DType::bf16, .recompute = recompute});
    nn::add_lora(model, lora);
    Trainer trainer(model, summed_loss(model), data, nullptr,
                    {.schedule = {.steps = 1}, .batch = 2, .verbose = false, .trained_only = true});
    EXPECT_NEAR(double(plan.state.total()) / double(memory_stats({}).live_bytes - before), 1, 0.01)
        << to_string(plan);
    trainer.run();
    EXPECT_NEAR(double(plan.total()) / double(memory_stats({}).peak_bytes - before), 1, 0.1)
        << to_string(plan);
  }
}

TEST(Plan, HoldsOnSeveralRanksFromTheStartOfALazyModel) {
  testing::on_ranks(4, Device::cpu(), [](const std::shared_ptr<dist::Communicator>& ranks) {
    nn::GptConfig config = nn::GptConfig::preset("llama-tiny");
    config.layers = 12;
    config.context_length = 8;
    const data::TensorDataset data = counting_tokens(config, 4);
    for (const auto& [recipe, zero] : {std::pair{"bf16-pure", 1}, {"bf16-master", 2}, {"bf16-master", 3}}) {
      const MemoryPlan plan = Job{.model = config,
                                  .precision = optim::parse_recipe(recipe),
                                  .machine = {.device = "cpu", .ranks = 4},
                                  .zero = zero}
                                  .plan();
      const int64_t before = memory_stats({}).live_bytes;
      reset_peak_memory({});
      const nn::LazyWeights lazy;
      nn::Gpt model(config);
      Trainer(model, summed_loss(model), data, nullptr,
              {.schedule = {.kind = optim::ScheduleKind::constant, .steps = 1},
               .batch = 4,
               .optimizer = {.recipe = plan.recipe(), .sharding = {zero}},
               .verbose = false},
              ranks)
          .run();
      EXPECT_NEAR(double(plan.total()) / double(memory_stats({}).peak_bytes - before), 1, 0.05)
          << to_string(plan);
    }
  });
}

TEST(LazyWeights, RanksThatDifferInOneElementAreRefused) {
  testing::on_ranks(3, Device::cpu(), [](const std::shared_ptr<dist::Communicator>& ranks) {
    // Rank 1 makes the middle third, and checks the last.
    for (const int64_t odd : {1500, 2999}) {
      const kernels::Source source = [&](const Tensor& out, int64_t first) {
        for (int64_t i = 0; i < out.numel(); ++i)
          out.mutable_data<float>()[i] = ranks->rank() == 1 && first + i == odd ? 2 : 1;
      };
      const Variable weight = Variable::parameter(kernels::lazy({3000}, DType::fp32, Device::cpu(), source));
      EXPECT_TRUE(testing::refuses(
          [&] {
            optim::Optimizer({{"weight", weight}}, optim::adamw(), {}, ranks);
          },
          {"different values for 'weight'"}));
    }
  });
}

TEST(Plan, TheDefaultMicroBatchFitsAndDividesTheWorkEvenly) {
  MemoryPlan request = Job{.model = "gpt2", .machine = {.device = "cuda"}}.plan();
  EXPECT_EQ(choose_micro_batch(request, 512, int64_t{80} << 30), 64);
  EXPECT_EQ(choose_micro_batch(request, 65, int64_t{80} << 30), 33);
  EXPECT_EQ(choose_micro_batch(request, 512, 1), 1);
  request.job.micro_batch = choose_micro_batch(request, 512, int64_t{8} << 30);
  EXPECT_GT(request.micro_batch(), 1);
  EXPECT_LT(measured(request).total(), int64_t{7} << 30);
}

}  // namespace
}  // namespace wg::train
