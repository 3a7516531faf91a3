// What only the CPU backend has: instruction sets, threads and cache blocks.
#include <algorithm>
#include <atomic>

#include <hwy/targets.h>

#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cpu/simd.h>
#include <widegrad/kernels/cpu/tiles.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/norm.h>
#include <widegrad/kernels/reduce.h>

#include "tests/kernels/table.h"

namespace wg::testing {
namespace {

/// Runs `body` under each build of the vector loops that this processor supports, the best one first.
void for_each_instruction_set(const std::function<void(bool best)>& body) {
  const kernels::cpu::Simd* previous = nullptr;
  [[maybe_unused]] int64_t last_target = 0;
  for (int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
    hwy::SetSupportedTargetsForTest(left);
    hwy::GetChosenTarget().Update(left);
    if (&kernels::cpu::simd() == previous) continue;
    SCOPED_TRACE(hwy::TargetName(left & -left));
    body(previous == nullptr);
    previous = &kernels::cpu::simd();
    last_target = left & -left;
  }
  hwy::SetSupportedTargetsForTest(0);
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  ASSERT_NE(previous, nullptr);
#if defined(__x86_64__) && !defined(__AVX2__)  // Elsewhere the baseline has vectors, so no fallback is built.
  EXPECT_GT(last_target, HWY_AVX2) << "the portable fallback did not run";
#endif
}

class CpuKernels : public ::testing::Test {
 protected:
  void TearDown() override { set_num_threads(threads_); }

 private:
  int threads_ = num_threads();
};

template <class Half>
void expect_conversions_match_half_h() {
  // Every 16-bit pattern; and every top half of an fp32, with low halves around both formats' ties.
  std::vector<Half> halves(1 << 16);
  std::vector<float> floats;
  for (uint32_t high = 0; high < halves.size(); ++high) {
    halves[high].bits = high;
    for (const uint32_t low :
         {0, 1, 0xfff, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7fff, 0x8000, 0x8001, 0xf000}) {
      floats.push_back(float_from_bits(high << 16 | low));
    }
  }
  std::vector<float> widened;
  std::vector<Half> narrowed;
  widened.reserve(halves.size());
  narrowed.reserve(floats.size());
  for (const Half half : halves) widened.push_back(static_cast<float>(half));
  for (const float value : floats) narrowed.emplace_back(value);

  for_each_instruction_set([&](bool /*best*/) {
    std::vector<float> wide(halves.size());
    std::vector<Half> narrow(floats.size());
    const auto& loops = kernels::cpu::simd();
    loops.widen(wide.data(), reinterpret_cast<const std::byte*>(halves.data()), dtype_of<Half>(),
                std::ssize(wide));
    loops.narrow(reinterpret_cast<std::byte*>(narrow.data()), dtype_of<Half>(), false, floats.data(),
                 std::ssize(floats));
    EXPECT_TRUE(std::ranges::equal(wide, widened, {}, float_to_bits, float_to_bits));
    EXPECT_TRUE(std::ranges::equal(narrow, narrowed, {}, &Half::bits, &Half::bits));
  });
}

TEST_F(CpuKernels, Bf16ConversionsAreThoseOfHalfH) { expect_conversions_match_half_h<BFloat16>(); }

TEST_F(CpuKernels, Fp16ConversionsAreThoseOfHalfH) { expect_conversions_match_half_h<Float16>(); }

TEST_F(CpuKernels, TheTablePassesOnLesserInstructionSets) {
  for_each_instruction_set([](bool best) {
    if (!best) expect_cases_pass(check::op_cases(), Device::cpu());
  });
}

TEST_F(CpuKernels, TheTablePassesOnAnOddNumberOfThreads) {
  set_num_threads(5);
  expect_cases_pass(check::op_cases(), Device::cpu());
}

TEST_F(CpuKernels, ParallelForVisitsEachIndexOnce) {
  set_num_threads(3);
  for (const int64_t count : {0, 1, 2, 3, 100}) {
    for (const int64_t grain : {0, 1, 60, 100}) {
      std::vector<std::atomic<int>> visits(count);
      std::atomic<int> calls = 0;
      kernels::cpu::parallel_for(count, grain, [&](int64_t begin, int64_t end) {
        ++calls;
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      for (const auto& visited : visits) EXPECT_EQ(visited, 1);
      EXPECT_EQ(calls > 1, count > std::max<int64_t>(grain, 1)) << count << " by " << grain;
    }
  }
}

// Small whole numbers make every sum exact, so a product past every block size can be checked with two thin
// ones.
TEST_F(CpuKernels, ProductsAreExactAcrossCacheBlocks) {
  constexpr int64_t kM = 1031, kN = 531, kK = 519;
  const auto whole = [](const Shape& shape, DType dtype, bool transposed, uint64_t seed) {
    const Tensor x = random_tensor(transposed ? Shape{shape[1], shape[0]} : shape, DType::fp32, {}, seed);
    const Tensor rounded = kernels::cast(kernels::cast(x, DType::int32), dtype);
    return transposed ? rounded.t() : rounded;
  };
  const auto times = [](const Tensor& matrix, const std::vector<double>& x) {
    const std::vector<double> values = matrix.to_vector<double>();
    std::vector<double> y(matrix.size(0));
    for (size_t i = 0; i < values.size(); ++i) y[i / x.size()] += values[i] * x[i % x.size()];
    return y;
  };
  std::vector<double> probe(kN);
  for (int64_t j = 0; j < kN; ++j) probe[j] = static_cast<double>(j + 1);
  // bf16 may be packed in pairs along k, which is odd here, from either orientation.
  for (const auto& [dtype, transposed] :
       {std::pair{DType::fp16, false}, {DType::bf16, false}, {DType::bf16, true}}) {
    const Tensor a = whole({kM, kK}, dtype, transposed, 1), b = whole({kK, kN}, dtype, !transposed, 2);
    const std::vector<double> expected = times(a, times(b, probe));
    // The sums stay under 256, which both 16-bit formats hold exactly.
    for (const DType result : {dtype, DType::fp32}) {
      const Tensor out = Tensor::empty({kM, kN}, result);
      kernels::matmul_into(out, a, b);
      EXPECT_EQ(times(out, probe), expected) << dtype << " into " << result;
    }
  }
}

TEST_F(CpuKernels, SumsSharedBetweenThreadsRepeatBitForBit) {
  set_num_threads(3);
  const Tensor x = random_tensor({600, 96}, DType::fp32, {}, 1),
               gain = random_tensor({96}, DType::fp32, {}, 2);
  std::vector<int32_t> ids(600);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i * i % 7);
  const auto run = [&] {
    const Tensor columns = Tensor::empty({96}), dgain = Tensor::empty({96}), dtable = Tensor::empty({7, 96});
    kernels::sum_into(columns, x);
    kernels::embedding_backward(dtable, x, Tensor::from_vector(ids));
    kernels::norm_backward({.dy = x,
                            .input = x,
                            .gain = gain,
                            .stats = kernels::norm({.x = x, .gain = gain}).stats,
                            .dgain = dgain});
    const Tensor qkv = x.view({6, 100, 4, 24}), dqkv = Tensor::empty_like(qkv);
    const kernels::AttentionInputs in = {qkv.slice(2, 0, 2), qkv.slice(2, 2, 3), qkv.slice(2, 3, 4), 0.2F};
    kernels::attention_backward({dqkv.slice(2, 0, 2), dqkv.slice(2, 2, 3), dqkv.slice(2, 3, 4)}, in.q, in,
                                kernels::attention(in));
    return std::vector{columns.to_vector(), dgain.to_vector(), dtable.to_vector(), dqkv.to_vector(),
                       kernels::matmul(x.t(), x).to_vector()};
  };
  const auto first = run();
  for (int repeat = 0; repeat < 5; ++repeat) EXPECT_TRUE(run() == first);
}

}  // namespace
}  // namespace wg::testing
