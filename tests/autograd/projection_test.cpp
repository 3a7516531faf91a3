// The ops that a block is fused into, against the same graph made of ops that fuse nothing.
#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/projection.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/tuning.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(FusedBlock);

enum class Way { apart, fused, fused_in_fp8 };

/// The gradients of x, then of two projections' weights and biases, for norm(x + mlp(norm(x))). Those from
/// `frozen_from` to `frozen_to` are left out.
std::vector<Tensor> mlp_gradients(Way way, Activation kind, DType dtype, Device device,
                                  size_t frozen_from = 0, size_t frozen_to = 0) {
  const int64_t wide = is_gated(kind) ? 64 : 32;
  std::vector<Variable> p;
  for (const Shape& shape : std::vector<Shape>{{3, 90, 16}, {wide, 16}, {wide}, {16, 32}, {16}}) {
    p.push_back(
        Variable::parameter(kernels::cast(random_tensor(shape, DType::bf16, device, p.size() + 1), dtype)));
    p.back().set_requires_grad(p.size() <= frozen_from || p.size() > frozen_to);
  }
  std::array<Fp8Weight, 2> kept;
  const bool fp8 = way == Way::fused_in_fp8;
  const Variable x = p[0] * 1, y = add_norm(NormKind::rms, x, {}, {}, {}, 1e-6F, {}, fp8).normalized;
  const Variable total = way == Way::apart ? x + (linear(activate(kind, linear(y, p[1]) + p[2]), p[3]) + p[4])
                                           : detail::mlp(kind, y, {p[1], p[2], fp8 ? &kept.front() : nullptr},
                                                         {p[3], p[4], fp8 ? &kept.back() : nullptr}, x);
  rms_norm(total).backward(kernels::cast(random_tensor(x.shape(), DType::bf16, device, 9), dtype));
  std::vector<Tensor> gradients;
  for (const Variable& each : p) {
    if (each.requires_grad()) gradients.push_back(each.grad());
  }
  return gradients;
}

TEST_P(FusedBlock, AnMlpHasTheGradientsOfItsPartsWhicheverAreFrozen) {
  const kernels::detail::EveryFusion fused;
  for (const Activation kind : {Activation::gelu, Activation::swiglu}) {
    for (const auto& [from, to] : {std::pair(0, 0), {0, 3}, {1, 5}, {3, 5}}) {
      const std::vector<Tensor> exact = mlp_gradients(Way::apart, kind, DType::fp32, Device::cpu(), from, to);
      const auto expect_within = [&, from = from, to = to](Way way, DType dtype, double bound) {
        const std::vector<Tensor> got = mlp_gradients(way, kind, dtype, device(), from, to);
        for (size_t i = 0; i < exact.size(); ++i)
          EXPECT_LT(relative_error(got.at(i), exact[i]), bound)
              << dtype << ", gradient " << i << " after " << from;
      };
      expect_within(Way::fused, DType::fp32, 1e-5);
      // A few roundings to 8 bits of mantissa, and to 3.
      expect_within(Way::fused, DType::bf16, 0x1p-6);
      expect_within(Way::fused_in_fp8, DType::bf16, 0x1p-2);
      const RecomputeActivations remaking;
      expect_within(Way::fused, DType::fp32, 1e-5);
    }
  }
}

TEST_P(FusedBlock, ABiasBeforeASumGetsItsGradientWhenTheNormIsNotTheSumsFirstReader) {
  const auto gradient = [&](bool fused) {
    const auto random = [&](const Shape& shape, uint64_t seed) {
      return random_tensor(shape, DType::fp32, device(), seed);
    };
    const Variable bias = Variable::parameter(random({8}, 1)), x = random({5, 8}, 2),
                   weight = random({8, 8}, 3);
    const Variable total = fused ? detail::project(x, {weight, bias}, x) : x + (linear(x, weight) + bias);
    const Variable older = tanh(total);
    sum(older + rms_norm(total) * x).backward();
    return bias.grad();
  };
  EXPECT_LT(relative_error(gradient(true), gradient(false)), 1e-5);
}

TEST_P(FusedBlock, ANormForFp8StillGivesItsValueToWhateverReadsIt) {
  const Variable x = random_tensor({5, 16}, DType::bf16, device(), 1),
                 gain = random_tensor({16}, DType::bf16, device(), 2);
  for (const bool detecting : {false, true}) {
    const DetectAnomalies scope(detecting);
    EXPECT_EQ(add_norm(NormKind::rms, x, x, gain, {}, 1e-6F, {}, true).normalized.value().to_vector(),
              rms_norm(x + x, gain).value().to_vector());
  }
}

TEST_P(FusedBlock, ANormsBoundLeavesRoomForAWideModelWithAnOutlierGain) {
  constexpr int64_t kColumns = 4096;
  const Tensor x = random_tensor({4, kColumns}, DType::bf16, device(), 1);
  const Tensor gain = Tensor::full({kColumns}, 1, DType::bf16, device());
  kernels::fill(gain.slice(0, 0, 1), 100);
  const kernels::Fp8Matrix codes =
      kernels::norm({.kind = NormKind::rms, .x = x, .gain = gain, .in_fp8 = true}).codes;
  const Variable got = cast(Variable(kernels::decode(codes)), DType::fp32) * codes.scale.item();
  // Rounding to e4m3 alone leaves an error of 0.027.
  EXPECT_LT(
      relative_error(slice(got, 1, 1, kColumns).value(), slice(rms_norm(x, gain), 1, 1, kColumns).value()),
      0.03);
}

}  // namespace
}  // namespace wg::testing
