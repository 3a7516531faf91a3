// Large models on one card and on many: the dry run's memory beside the plan's, and the bytes on the wire.
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/optim/muon.h>

#include "tests/emu/dry_run/dry_run.h"
#include "tests/support/testing.h"

namespace wg::emu {
namespace {

class ShardedBudget : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { start_dry_runs(); }

  /// Llama 3 8B or 70B, at 2,048 tokens with recomputation. It has to peak under `gib`, and as planned.
  DryRun run_llama(bool large, DryRunOptions options, int64_t gib) const {
    folder_.write(
        "config.json",
        fmt::format(R"({{"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192,
        "hidden_size": {}, "intermediate_size": {}, "num_hidden_layers": {}, "num_attention_heads": {},
        "num_key_value_heads": 8, "tie_word_embeddings": false}})",
                    large ? 8192 : 4096, large ? 28672 : 14336, large ? 80 : 32, large ? 64 : 32));
    options.model = folder_.path();
    options.seq_len = 2048;
    options.micro_batch = 1;
    options.recompute = true;
    DryRun run = dry_run(options);
    const train::MemoryPlan plan = train::Job{.model = folder_.path(),
                                              .seq_len = options.seq_len,
                                              .machine = {.device = "cuda", .ranks = options.ranks},
                                              .zero = options.sharding.zero,
                                              .offload = options.sharding.offload,
                                              .recompute = train::Recompute::blocks}
                                       .plan();
    EXPECT_LT(std::max(run.reserved_bytes, plan.total()), gib << 30);
    EXPECT_LE(run.peak_bytes, plan.total());
    EXPECT_GT(double(run.peak_bytes), 0.75 * double(plan.total()));
    EXPECT_EQ(run.host_bytes, plan.host);
    EXPECT_EQ(run.counters.allocations, 0);
    return run;
  }

 private:
  testing::ScratchDir folder_;
};

TEST_F(ShardedBudget, Llama8BFitsOneCardWithCopiesBothWaysAtOnce) {
  run_llama(false, {.batch = 2, .sharding = {3, true}}, 22);
  const DryRun run = run_llama(false, {.batch = 1, .sharding = {1, true}}, 72);
  EXPECT_EQ(run.counters.host_waits, 0);
  const double one_way = 12 * double(run.parameters) / kHostLinkBytes;
  EXPECT_NEAR(run.total(WorkKind::copy).seconds, 2 * one_way, 0.01);
  EXPECT_LT(run.seconds, 1.15 * one_way);
}

TEST_F(ShardedBudget, Llama70BFitsThirtyTwoCards) {
  run_llama(true, {.batch = 32, .ranks = 32, .sharding = {3}}, 72);
}

TEST_F(ShardedBudget, CommunicationIsAsCountedAndHidesBehindCompute) {
  const DryRunOptions two_micro_batches = {.batch = 8 * 32, .micro_batch = 16, .ranks = 8};
  const DryRun first = dry_run(two_micro_batches);
  const auto parameters = double(first.parameters);
  for (const int zero : {2, 3}) {
    DryRunOptions options = two_micro_batches;
    options.sharding.zero = zero;
    const DryRun run = dry_run(options);
    EXPECT_NEAR(double(run.counters.work.at("reduce-scatter").bytes) / parameters, 2 * 4, 0.01);
    EXPECT_LE(double(run.counters.work.at("all-gather").bytes) / parameters, zero == 2 ? 2.01 : 2 * 4);
    EXPECT_LT(run.seconds - first.seconds, 0.5 * run.total(WorkKind::collective).seconds);
    options.cuda_graph = true;
    EXPECT_LE(dry_run(options).reserved_bytes, run.reserved_bytes + (1 << 20));
  }
}

TEST_F(ShardedBudget, RanksShareMuonsProducts) {
  const auto muon_flops = [](int ranks) {
    const auto flops = [&](bool muon) {
      return dry_run({.seq_len = 64, .batch = ranks, .ranks = ranks, .muon = muon})
          .total(WorkKind::gemm)
          .flops;
    };
    return double(flops(true) - flops(false));
  };
  // Each of 12 blocks has four square matrices and two that are four times as long.
  const double expected = 12 * 5 * (4 * 6 + 2 * 18) * std::pow(768.0, 3);
  EXPECT_EQ(muon_flops(1), expected);
  EXPECT_NEAR(muon_flops(4), expected / 4, 0.05 * expected);
}

}  // namespace
}  // namespace wg::emu
