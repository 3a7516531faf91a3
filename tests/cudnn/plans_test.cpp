// The real cuDNN builds plans for the problems that the backend derives from its tensors. None of them runs.
#include <fstream>

#include <cudnn_graph.h>
#include <dlfcn.h>

#include <widegrad/kernels/cuda/flash_attention.h>

#include "tests/cudnn/description.h"
#include "tests/support/testing.h"

namespace wg::kernels {
namespace {

using cudnn::Packing;

cudnn::AbsentDevice absent_gpu(int capability, int processors, int shared_bytes) {
  return {
      capability,
      fmt::format(
          R"({{"deviceVer": {}, "deviceName": "absent", "multiProcessorCount": {}, "maxSharedMemoryPerBlockOptin": {},
           "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024, "warpSize": 32,
           "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
           "maxThreadsPerSM": 2048, "totalGlobalMem": 85029158912, "smClockRateKHz": 1410000,
           "memClockRateKHz": 1593000, "l2CacheSize": 41943040, "maxBlockSize": [1024, 1024, 64],
           "maxGridSize": [2147483647, 65535, 65535], "supportCoopLaunch": 1, "pciDeviceId": 0, "isTccDriver": 0,
           "cudaDeviceId": 0, "driverVer": 13000, "smCountOrigin": 0, "oversizedSharedMemoryPerBlock": 0,
           "memoryBusWidth": 5120}})",
          10 * capability, processors, shared_bytes)};
}

cudnn::AbsentDevice a100() { return absent_gpu(80, 108, 166912); }
cudnn::AbsentDevice h100() { return absent_gpu(90, 132, 232448); }

struct Heads {
  int64_t batch, length, heads, kv_heads, dim;
  DType dtype = DType::bf16;
};

constexpr Heads kGpt2 = {8, 1024, 12, 12, 64}, kGrouped = {1, 1000, 32, 8, 128, DType::fp16};

struct Mask {
  bool causal = true;
  int64_t window = 0;
  Packing packing = Packing::none;
};

/// Of a packed projection, or of copies of its parts. Only the layout matters, so it is CPU memory that
/// nothing touches.
cudnn::Problem problem_of(const Heads& h, bool backward, const Mask& mask = {}, bool packed = true) {
  const Tensor qkv = Tensor::empty({h.batch, h.length, h.heads + 2 * h.kv_heads, h.dim}, h.dtype);
  const Tensor q = qkv.slice(2, 0, h.heads), k = qkv.slice(2, h.heads, h.heads + h.kv_heads);
  const Tensor v = qkv.slice(2, h.heads + h.kv_heads, qkv.size(2));
  for (const Tensor& x : {q, k, v}) EXPECT_TRUE(cuda::suits_cudnn(x, mask.packing));
  const auto input = [&](const Tensor& x) { return packed ? x : Tensor::empty_like(x); };
  const auto gradient = [&](const Tensor& x) {
    return mask.packing == Packing::ragged ? Tensor::empty_like(x) : input(x);
  };
  const Documents documents(Tensor::zeros({h.batch, h.length}, DType::int32), 3 * h.batch);
  const AttentionInputs in = {
      input(q),
      input(k),
      input(v),
      0.125F,
      {mask.causal, mask.window, mask.packing == Packing::none ? Documents() : documents}};
  return (backward ? cuda::FlashCall{in, {}, q, gradient(q), gradient(k), gradient(v), mask.packing}
                   : cuda::FlashCall{.in = in, .packing = mask.packing})
      .problem();
}

class CudnnPlans : public ::testing::Test {
 protected:
  void SetUp() override {
    // The mock has the driver's name, so cuDNN's own search for the driver finds it once it is loaded.
    static const bool has_driver = dlopen("libcuda.so.1", RTLD_NOW) != nullptr;
    if (has_driver) GTEST_SKIP() << "there is a real driver, on which kernels_test builds and runs plans";
    ASSERT_NE(dlopen(WG_MOCK_DRIVER, RTLD_NOW), nullptr) << dlerror();
  }

  /// Builds the plan, and checks what cuDNN was told.
  static int64_t workspace_bytes(const cudnn::Problem& problem, const cudnn::AbsentDevice& gpu) {
    SCOPED_TRACE(fmt::format("sm_{}, {}", gpu.compute_capability, problem.backward ? "backward" : "forward"));
    const cudnn::Graph graph(problem, &gpu);
    cudnn::expect_described(graph, problem);
    const int64_t bytes = graph.workspace_bytes();
    const int64_t queries = problem.batch * problem.length * problem.heads * problem.head_dim;
    if (!problem.backward) {
      EXPECT_LT(bytes, 1 << 20);
    } else if (!problem.deterministic) {
      // dq in fp32 at least, and nothing that grows with the square of the length.
      EXPECT_GE(bytes, 4 * queries);
      EXPECT_LT(bytes, 14 * queries * problem.sequences() / problem.batch);
    }
    return bytes;
  }
};

TEST_F(CudnnPlans, BuildForEachMaskWhereTheDocsSay) {
  const std::vector gpus = {a100(), absent_gpu(89, 128, 101376), h100(), absent_gpu(100, 148, 232448),
                            absent_gpu(120, 170, 101376)};
  std::string table = "| Mask | sm_80 | sm_89 | sm_90 | sm_100 | sm_120 |\n|---|---|---|---|---|---|\n";
  const auto add_row = [&](const char* name, const std::vector<cudnn::Problem>& passes) {
    SCOPED_TRACE(name);
    table += fmt::format("| {} |", name);
    for (const cudnn::AbsentDevice& gpu : gpus) {
      std::string cell = "yes";
      for (const cudnn::Problem& pass : passes) {
        try {
          workspace_bytes(pass, gpu);
        } catch (const cudnn::Failure&) {
          cell = pass.backward ? "forward only" : "no";
          break;
        }
      }
      table += fmt::format(" {} |", cell);
    }
    table += '\n';
  };
  const auto both_passes = [](const Mask& mask) {
    return std::vector{problem_of(kGpt2, false, mask), problem_of(kGpt2, true, mask)};
  };
  add_row("Causal", both_passes({}));
  add_row("Causal, with a window", both_passes({true, 256}));
  add_row("Not causal", both_passes({false}));
  add_row("Not causal, with a window", both_passes({false, 256}));
  add_row("Documents, in whole rows", both_passes({.packing = Packing::masked}));
  add_row("The same with a window", both_passes({true, 256, Packing::masked}));
  cudnn::Problem repeatable = problem_of(kGpt2, true, {.packing = Packing::masked});
  repeatable.deterministic = true;
  add_row("Documents, in whole rows, with `--deterministic`", {repeatable});
  add_row("Documents, ragged", both_passes({.packing = Packing::ragged}));
  // These two repeat the last forward plan but for its strides.
  cudnn::Problem separate = problem_of(kGpt2, true, {.packing = Packing::ragged}, false);
  add_row("Documents, ragged, from separate q, k and v", {separate});
  separate.deterministic = true;
  add_row("The same with `--deterministic`", {separate});
  // DeepSeek-V3's sizes.
  std::vector latent = {problem_of({1, 1024, 16, 16, 192}, false, {}, false),
                        problem_of({1, 1024, 16, 16, 192}, true, {}, false)};
  for (cudnn::Problem& pass : latent) pass.value_dim = 128;
  add_row("Causal, with keys of 192 and values of 128", latent);
  add_row("Causal, with heads of 256",
          {problem_of({1, 1024, 8, 2, 256}, false), problem_of({1, 1024, 8, 2, 256}, true)});

  std::ifstream file(WG_CUDA_DOCS);
  const std::string docs(std::istreambuf_iterator<char>(file), {});
  ASSERT_NE(docs.find("with cuDNN 9.19"), std::string::npos);
  if (cudnnGetVersion() < 91900)
    GTEST_SKIP() << "the docs are for cuDNN 9.19 on, and this one gives\n" << table;
  EXPECT_NE(docs.find(table), std::string::npos) << "kernels/README.md lacks\n" << table;
}

TEST_F(CudnnPlans, EachTensorKeepsALayoutOfItsOwn) {
  for (const Packing packing : {Packing::none, Packing::masked, Packing::ragged}) {
    for (const bool backward : {false, true}) {
      cudnn::Problem problem = problem_of(kGrouped, backward, {false, 100, packing});
      std::vector layouts = {&problem.q, &problem.k, &problem.v};
      if (backward && packing != Packing::ragged)
        layouts.insert(layouts.end(), {&problem.dq, &problem.dk, &problem.dv});
      for (int64_t gap = 0; cudnn::HeadStrides * strides : layouts) {
        strides->token += gap += 64;
        strides->batch = problem.length * strides->token;
      }
      workspace_bytes(problem, packing == Packing::masked ? a100() : h100());
    }
  }
}

TEST_F(CudnnPlans, TheDeterministicBackwardKeepsAllTheScores) {
  set_deterministic(true);
  const cudnn::Problem problem = problem_of(kGpt2, true);
  set_deterministic(false);
  EXPECT_GE(workspace_bytes(problem, h100()), 2 * kGpt2.batch * kGpt2.heads * kGpt2.length * kGpt2.length);
}

TEST_F(CudnnPlans, GroupedQueriesTakeEightBytesOfWorkspaceForEachElementOfQ) {
  constexpr Heads kQwen = {16, 1024, 12, 2, 128};
  const auto queries = double(kQwen.batch * kQwen.length * kQwen.heads * kQwen.dim);
  EXPECT_NEAR(double(workspace_bytes(problem_of(kQwen, true), h100())) / queries, 8, 0.1);
}

TEST_F(CudnnPlans, ARefusalIsAFailureThatTheBackendCanCatch) {
  EXPECT_THROW(workspace_bytes(problem_of({1, 128, 2, 2, 256}, true), a100()), cudnn::Failure);
}

TEST(CudnnLayouts, MisalignedAndOverlappingOnesAreTurnedAway) {
  const Tensor memory = Tensor::empty({4096}, DType::bf16);
  const auto suits = [&](const Strides& strides, int64_t offset = 0) {
    return cuda::suits_cudnn(memory.as_strided({2, 4, 3, 16}, strides, offset));
  };
  EXPECT_TRUE(suits({192, 48, 16, 1}));
  EXPECT_TRUE(suits({192, 16, 64, 1}, 8));
  EXPECT_FALSE(suits({192, 48, 16, 1}, 4));
  EXPECT_FALSE(suits({208, 52, 16, 1}));
  EXPECT_FALSE(suits({192, 32, 16, 1}));
  EXPECT_FALSE(suits({0, 48, 16, 1}));

  // Ragged documents are found by their first token, counting through the rows.
  const Tensor cache = memory.view({2, 32, 4, 16});
  EXPECT_TRUE(cuda::suits_cudnn(cache.slice(2, 1, 3), Packing::ragged));
  EXPECT_FALSE(cuda::suits_cudnn(cache.slice(1, 0, 8), Packing::ragged));
}

}  // namespace
}  // namespace wg::kernels
