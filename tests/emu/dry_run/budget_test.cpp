#include <gtest/gtest.h>

#include <widegrad/autograd/losses.h>
#include <widegrad/nn/gpt.h>

#include "tests/emu/dry_run/dry_run.h"

namespace wg::emu {
namespace {

class Budget : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { start_dry_runs(); }

  static void expect_steady(const DryRun& run) {
    EXPECT_EQ(run.counters.allocations, 0);
    EXPECT_EQ(run.counters.host_waits, 0);
    EXPECT_LE(run.counters.covered_waits, 2);  // for the results and the input buffer of an earlier step
  }

  /// The kernels move little more than so many 16-bit elements.
  static void expect_traffic(const DryRun& run, const std::vector<std::string>& kernels, int64_t elements) {
    int64_t bytes = 0;
    for (const std::string& name : kernels) bytes += run.counters.work.at(name).bytes;
    EXPECT_NEAR(double(bytes) / double(2 * elements), 1, 0.03) << kernels[0];
  }

  // GPT-2 124M.
  static constexpr int64_t kLayers = 12, kWidth = 768, kVocabulary = 50257, kLength = 1024;
  static constexpr int64_t kParameters = 124'439'808;
};

TEST_F(Budget, OneMicroBatchOfGpt2) {
  constexpr int64_t kTokens = 64 * kLength;
  const DryRun run = dry_run({.batch = 64});
  expect_steady(run);
  // Three products per weight, so no fourth one for the logits. Padding may take the vocabulary to 50304.
  const auto product_flops = [](int64_t vocabulary) {
    return 6 * kTokens * (12 * kLayers * kWidth + vocabulary) * kWidth;
  };
  EXPECT_GE(run.total(WorkKind::gemm).flops, product_flops(kVocabulary));
  EXPECT_LE(run.total(WorkKind::gemm).flops, product_flops(50304));
  EXPECT_EQ(run.total(WorkKind::library).calls, 2 * kLayers);
  // The budgets are just above the counts, so that one more pass over the activations per layer breaks them.
  EXPECT_LE(run.total(WorkKind::gemm).calls, 190);
  EXPECT_LE(run.total(WorkKind::kernel).calls, 172);
  EXPECT_LE(run.total(WorkKind::kernel).bytes, 42.3e9);
  EXPECT_LE(run.total(WorkKind::copy).bytes, 8 * kTokens + 1024);
  EXPECT_LE(run.peak_bytes, 23.5e9);
}

TEST_F(Budget, AWholeStepOfGpt2) {
  const DryRun run = dry_run({});
  EXPECT_LE(run.total(WorkKind::kernel).calls, 1200);
  EXPECT_LE(run.total(WorkKind::kernel).bytes, 308e9);
  EXPECT_LE(run.total(WorkKind::gemm).bytes, 759e9);
}

TEST_F(Budget, RecomputingActivationsRepeatsNoProduct) {
  const DryRun plain = dry_run({.batch = 64}), cheap = dry_run({.batch = 64, .recompute_activations = true});
  expect_steady(cheap);
  for (const WorkKind kind : {WorkKind::gemm, WorkKind::library})
    EXPECT_EQ(cheap.total(kind).flops, plain.total(kind).flops);
  EXPECT_LE(cheap.peak_bytes, 0.7 * plain.peak_bytes);
  EXPECT_LE(cheap.seconds, 1.06 * plain.seconds);
}

TEST_F(Budget, OneMicroBatchOfQwen) {
  const DryRun run = dry_run({.model = "qwen2.5-1.5b-shape", .batch = 16, .micro_batch = 16});
  expect_steady(run);
  EXPECT_EQ(run.total(WorkKind::library).calls, 2 * 28);
  EXPECT_LE(run.total(WorkKind::gemm).calls, 355);
  EXPECT_LE(run.total(WorkKind::kernel).calls, 535);
  EXPECT_LE(run.total(WorkKind::kernel).bytes, 156.5e9);
  // Each kernel reads its bf16 operands once and writes its results once.
  constexpr int64_t kTokens = 16 * kLength, kBlocks = 28, kMlp = 8960, kQkv = 2048;
  expect_traffic(run, {"activate", "activate_backward"}, kTokens * kBlocks * (3 + 5) * kMlp);
  expect_traffic(run, {"norm", "norm_backward"}, kTokens * (2 * kBlocks + 1) * (2 + 4) * 1536);
  expect_traffic(run, {"rotary", "copy"}, kTokens * kBlocks * (2 + 2) * kQkv);
  expect_traffic(run, {"cross_entropy"}, kTokens * 2 * 151936);
  EXPECT_LE(run.peak_bytes, 58.5 * (1 << 30));
}

TEST_F(Budget, TheCandidatesTakeAllOfSwigluAndHalfItsTrafficIntoTheProducts) {
  DryRunOptions options = {.model = "qwen2.5-1.5b-shape", .micro_batch = 16};
  const DryRun plain = dry_run(options);
  options.autotune = true;
  const DryRun fused = dry_run(options);
  expect_steady(fused);
  EXPECT_EQ(fused.total(WorkKind::gemm).flops, plain.total(WorkKind::gemm).flops);
  EXPECT_LE(fused.total(WorkKind::kernel).bytes, 1250e9);
  EXPECT_LE(fused.total(WorkKind::gemm).bytes - plain.total(WorkKind::gemm).bytes,
            0.51 * (plain.total(WorkKind::kernel).bytes - fused.total(WorkKind::kernel).bytes));
  EXPECT_LE(fused.peak_bytes, plain.peak_bytes);
}

TEST_F(Budget, MuonTakesEachShapeOfGpt2AsOneStack) {
  const DryRun plain = dry_run({.batch = 8}), muon = dry_run({.batch = 8, .muon = true});
  expect_steady(muon);
  const auto more = [&](WorkKind kind) { return muon.total(kind).calls - plain.total(kind).calls; };
  EXPECT_EQ(more(WorkKind::gemm), 3 * 5 * 3);  // shapes, iterations and products
  EXPECT_LE(more(WorkKind::kernel) + more(WorkKind::copy), 225);
}

TEST_F(Budget, AllOfA7BModelTrainsOnOneCardInTheLeanRecipe) {
  const DryRun run = dry_run({.model = "qwen2.5-7b-shape",
                              .precision = "bf16-lean",
                              .seq_len = 2048,
                              .batch = 2,
                              .micro_batch = 1,
                              .recompute = true});
  expect_steady(run);
  EXPECT_GE(run.peak_bytes, 9 * run.parameters);
  EXPECT_LE(run.reserved_bytes, int64_t{72} << 30);
  // It reads a gradient, and reads and writes a weight, its byte and two codes with their scales.
  EXPECT_NEAR(double(run.counters.work.at("update").bytes) / double(run.parameters), 14.25, 0.02);
}

TEST_F(Budget, LoraOnQwen3) {
  const DryRun run = dry_run({.model = "qwen3-8b-shape", .seq_len = 2048, .batch = 2, .lora_rank = 16});
  expect_steady(run);
  // No product is for a frozen weight's gradient.
  EXPECT_LE(run.total(WorkKind::gemm).flops, 4 * 4096 * run.parameters);
  EXPECT_LE(run.total(WorkKind::kernel).calls, 970);
  // The q/k norm takes no pass of its own. Its backward pass reads q and k once more.
  expect_traffic(run, {"rotary", "rotary_norm_backward", "copy"},
                 int64_t{4096} * 36 * ((2 + 2) * 6144 + 5120));
}

TEST_F(Budget, LoraOnQwen3sExpertsFitsOneCard) {
  const DryRun run = dry_run(
      {.model = "qwen3-30b-a3b-shape", .seq_len = 2048, .batch = 1, .recompute = true, .lora_rank = 16});
  EXPECT_GE(run.peak_bytes, 2 * run.parameters);
  EXPECT_LE(run.reserved_bytes, int64_t{70} << 30);
}

TEST_F(Budget, Fp8TakesMostOfQwensProductsInNoMoreMemory) {
  DryRunOptions options = {.model = "qwen2.5-1.5b-shape", .batch = 64, .micro_batch = 16};
  const DryRun plain = dry_run(options);
  options.precision = "fp8";
  const DryRun fp8 = dry_run(options);
  expect_steady(fp8);
  EXPECT_EQ(fp8.total(WorkKind::gemm).flops, plain.total(WorkKind::gemm).flops);
  EXPECT_GE(fp8.counters.work.at("cuBLASLt GEMM in fp8").flops, 0.8 * plain.total(WorkKind::gemm).flops);
  EXPECT_LE(fp8.peak_bytes, plain.peak_bytes);
  EXPECT_GE(plain.seconds / fp8.seconds, 1.45);
  // In each of 28 blocks, 4 weights once. In each of 4 micro-batches, 4 gradients and the 2 inputs that no
  // norm makes.
  EXPECT_EQ(fp8.counters.work.at("quantize").calls, 28 * (4 + 4 * (4 + 2)));
  EXPECT_FALSE(fp8.counters.work.contains("activate") || fp8.counters.work.contains("activate_backward"));
  options.batch = 512;
  EXPECT_LE(dry_run(options).total(WorkKind::kernel).bytes, 3840e9);
}

TEST_F(Budget, Fp8TakesNoMoreMemoryAtAnyMicroBatch) {
  for (const char* model : {"gpt2", "qwen2.5-1.5b-shape"}) {
    for (const int64_t rows : {1, 6, 12}) {
      DryRunOptions options = {.model = model, .batch = 2 * rows, .micro_batch = rows};
      const int64_t plain = dry_run(options).peak_bytes;
      options.precision = "fp8";
      EXPECT_LE(dry_run(options).peak_bytes, plain) << model << " " << rows;
    }
  }
}

TEST_F(Budget, AccumulationTakesNoMoreMemory) {
  const DryRun one = dry_run({.batch = 8}), three = dry_run({.batch = 24, .micro_batch = 8});
  expect_steady(three);
  EXPECT_EQ(three.total(WorkKind::gemm).flops, 3 * one.total(WorkKind::gemm).flops);
  EXPECT_LE(three.peak_bytes, one.peak_bytes + (1 << 20));
}

TEST_F(Budget, AGraphDoesTheSameWorkInTheSameMemory) {
  const DryRun plain = dry_run({.batch = 8}), graph = dry_run({.batch = 8, .cuda_graph = true});
  expect_steady(graph);
  EXPECT_EQ(graph.counters.graph_launches, 1);
  EXPECT_EQ(graph.total(WorkKind::gemm).flops, plain.total(WorkKind::gemm).flops);
  EXPECT_NEAR(graph.seconds, plain.seconds, 1e-6);
  EXPECT_LE(graph.reserved_bytes, plain.reserved_bytes + (1 << 20));
}

TEST_F(Budget, EightRanksSendEachParameterOnceEachWayAndHideMostOfIt) {
  const DryRun run = dry_run({.ranks = 8});
  expect_steady(run);
  EXPECT_NEAR(run.counters.work.at("reduce-scatter").bytes, 4 * kParameters, 1e6);
  EXPECT_NEAR(run.counters.work.at("all-gather").bytes, 2 * kParameters, 1e6);
  double busy = 0;
  for (const WorkKind kind : {WorkKind::gemm, WorkKind::library, WorkKind::kernel})
    busy += run.total(kind).seconds;
  EXPECT_GT(run.seconds, busy);
  EXPECT_LT(run.seconds - busy, 0.5 * run.total(WorkKind::collective).seconds);
}

TEST_F(Budget, OtherRecipesAndModelsAreSteadyToo) {
  expect_steady(dry_run({.precision = "fp16-master", .batch = 4, .recompute = true}));
  expect_steady(
      dry_run({.model = "llama-tiny", .precision = "fp32", .batch = 4, .cuda_graph = true, .ranks = 2}));
}

// The doubles check every launch's geometry, every operand's range and every cuBLASLt dimension on the way.
TEST_F(Budget, WholeLogitsPassTwoAndFourBillionElements) {
  nn::Gpt model({.layers = 1}, {.dtype = DType::bf16, .device = Device::cuda(), .initialize = false});
  for (const int64_t sequences : {42, 84}) {
    const Tensor tokens = Tensor::zeros({sequences, kLength}, DType::int32, Device::cuda());
    take_counters();
    cross_entropy(model(tokens), tokens).backward();
    const DryRun run = {take_counters()};
    const int64_t least = sequences == 42 ? int64_t{1} << 31 : int64_t{1} << 32;
    EXPECT_GT(run.counters.work.at("cross_entropy").largest_operand_bytes / 2, least);
    EXPECT_GE(run.total(WorkKind::gemm).flops, 6 * sequences * kLength * kWidth * kVocabulary);
  }
}

}  // namespace
}  // namespace wg::emu
