// What a norm does for its neighbours: the gradient of a bias before it, and its result again for a
// projection after it. Each is compared with the same graph made of ops that do neither.
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(NormFusion);

enum class Twist {
  none,
  branch_read_again,
  branch_is_stream,
  sum_hooked,
  branch_hooked,
  norm_unused,
  tied,
  frozen
};

/// The gradient of a bias in a residual branch, after two passes.
std::vector<double> branch_bias_gradient(bool fused, Twist twist, Device device) {
  const auto random = [&](const Shape& shape, uint64_t seed) {
    return random_tensor(shape, DType::fp32, device, seed);
  };
  const Variable weight = Variable::parameter(random({16, 8}, 1)),
                 bias = Variable::parameter(random({16}, 2));
  const Variable gain = twist == Twist::tied ? bias : Variable::parameter(random({16}, 3));
  weight.set_requires_grad(twist != Twist::frozen);
  const auto twice = [](const Tensor& gradient) { kernels::affine_into(gradient, gradient, 2); };
  for (uint64_t pass = 0; pass < 2; ++pass) {
    const Variable input = random({2, 60, 8}, 4 + pass);
    const Variable branch = fused ? linear(input, weight, bias) : linear(input, weight) + bias;
    const Variable older = twist == Twist::branch_read_again ? tanh(branch) : Variable(random({16}, 8));
    const Variable stream = twist == Twist::branch_is_stream ? branch : Variable(random({2, 60, 16}, 6));
    const auto [total, normalized] = add_norm(NormKind::layer, stream, branch, gain, {}, 1e-5F);
    const HookHandle hook = twist == Twist::sum_hooked      ? total.on_grad(twice)
                            : twist == Twist::branch_hooked ? branch.on_grad(twice)
                                                            : HookHandle();
    sum(total * total * 0.1F + older +
        (twist == Twist::norm_unused ? total : normalized * Variable(random({2, 60, 16}, 7))))
        .backward();
  }
  return bias.grad().to_vector<double>();
}

TEST_P(NormFusion, ABranchsBiasGetsItsGradientWhateverElseTheGraphDoes) {
  for (const Twist twist : {Twist::none, Twist::branch_read_again, Twist::branch_is_stream, Twist::sum_hooked,
                            Twist::branch_hooked, Twist::norm_unused, Twist::tied, Twist::frozen}) {
    const std::vector<double> fused = branch_bias_gradient(true, twist, device());
    EXPECT_LT(relative_error(Tensor::from_vector(fused, {16}, DType::fp32),
                             branch_bias_gradient(false, twist, device())),
              1e-5)
        << "twist " << static_cast<int>(twist);
  }
}

TEST_P(NormFusion, APassThatThrewAfterTheNormLeavesTheBiasToTheNext) {
  const auto ones = [&](const Shape& shape) { return Tensor::full(shape, 1, DType::fp32, device()); };
  const Variable bias = Variable::parameter(ones({2})), gain = Variable::parameter(ones({2}));
  const auto [total, y] =
      add_norm(NormKind::rms, ones({3, 2}), linear(ones({3, 4}), ones({2, 4}), bias), gain, {}, 1e-5F);
  gain.on_grad([](const Tensor& /*gradient*/) { refuse("from the hook"); });
  EXPECT_TRUE(refuses([&, y = y] { sum(y).backward(); }, {"from the hook"}));
  bias.zero_grad();
  sum(total).backward();
  EXPECT_EQ(bias.grad().to_vector(), (std::vector<float>{3, 3}));
}

TEST_P(NormFusion, AResultThatWasWrittenToIsKeptAsItIs) {
  const Variable x = Variable::parameter(random_tensor({4, 8}, DType::fp32, device(), 1));
  const Variable weight = Variable::parameter(random_tensor({3, 8}, DType::fp32, device(), 2));
  const RecomputeActivations remaking;
  const Variable y = rms_norm(x);
  EXPECT_NE(SavedInput(y).value().bytes(), y.value().bytes());
  EXPECT_EQ(SavedInput(y).value().to_vector(), y.value().to_vector());
  kernels::fill(y.value(), 2);
  EXPECT_EQ(SavedInput(y).value().bytes(), y.value().bytes());

  const Variable loss = sum(linear(gelu(x), weight));
  kernels::fill(x.value(), 0);
  EXPECT_TRUE(refuses([&] { loss.backward(); }, {"written in place"}));
}

}  // namespace
}  // namespace wg::testing
