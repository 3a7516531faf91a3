// The layer in experts.h against plain loops in fp64.
#include "tests/autograd/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

constexpr int kTokens = 12, kExperts = 4, kWidth = 5, kHidden = 3;

/// x, the router, up and down.
using LayerInputs = std::array<std::vector<double>, 4>;

/// y, and then the balancing loss.
std::vector<double> reference_layer(const LayerInputs& inputs, int capacity) {
  const auto& [x, router, up, down] = inputs;
  std::vector<double> out(kTokens * kWidth + 1);
  std::array<int, kExperts> load = {};
  std::array<double, kExperts> mean_probability = {};
  for (int choice = 0; choice < 2; ++choice) {
    for (int t = 0; t < kTokens; ++t) {
      std::array<double, kExperts> odds = {};
      for (int e = 0; e < kExperts; ++e) {
        for (int i = 0; i < kWidth; ++i) odds[e] += x[t * kWidth + i] * router[i * kExperts + e];
        odds[e] = std::exp(odds[e]);
      }
      const double total = std::accumulate(odds.begin(), odds.end(), 0.0);
      for (int e = 0; e < kExperts; ++e) mean_probability[e] += odds[e] / total / (2 * kTokens);
      std::array<int, kExperts> order = {0, 1, 2, 3};
      std::sort(order.begin(), order.end(), [&](int a, int b) { return odds[a] > odds[b]; });
      const int e = order[choice];
      if (load[e]++ >= capacity) continue;
      const double gate = odds[e] / (odds[order[0]] + odds[order[1]]);
      for (int h = 0; h < kHidden; ++h) {
        double a = 0;
        for (int i = 0; i < kWidth; ++i) a += x[t * kWidth + i] * up[(e * kWidth + i) * kHidden + h];
        for (int i = 0; i < kWidth; ++i) {
          out[t * kWidth + i] += gate * a / (1 + std::exp(-a)) * down[(e * kHidden + h) * kWidth + i];
        }
      }
    }
  }
  for (int e = 0; e < kExperts; ++e) out.back() += kExperts * mean_probability[e] * load[e] / (2 * kTokens);
  return out;
}

/// The gradient of dot(direction, the outputs) in one input, by central differences.
std::vector<double> reference_gradient(LayerInputs inputs, size_t which, int capacity,
                                       const std::vector<double>& direction) {
  constexpr double kStep = 1e-6;
  std::vector<double> gradient;
  for (double& element : inputs[which]) {
    const double centre = element;
    const auto at = [&](double value) {
      element = value;
      return std::inner_product(direction.begin(), direction.end(), reference_layer(inputs, capacity).begin(),
                                0.0);
    };
    const double above = at(centre + kStep), below = at(centre - kStep);
    gradient.push_back((above - below) / (2 * kStep));
    element = centre;
  }
  return gradient;
}

WG_DEVICE_SUITE(MixtureOfExperts);

TEST_P(MixtureOfExperts, OutputsAndGradientsMatchFp64) {
  const Shape shapes[] = {
      {kTokens, kWidth}, {kWidth, kExperts}, {kExperts, kWidth, kHidden}, {kExperts, kHidden, kWidth}};
  const Tensor direction = random_tensor({kTokens * kWidth + 1}, DType::fp32, device(), 9);
  // 24 choices do not fit in four experts' 4 slots each, and always fit in 12.
  for (const auto& [dense, capacity] :
       {std::pair(true, kTokens), std::pair(false, kTokens), std::pair(false, 4)}) {
    SCOPED_TRACE(fmt::format("dense {}, capacity {}", dense, capacity));
    std::array<Variable, 4> leaves;
    LayerInputs inputs;
    for (size_t i = 0; i < leaves.size(); ++i) {
      leaves[i] = Variable::parameter(random_tensor(shapes[i], DType::fp32, device(), i));
      inputs[i] = leaves[i].value().to_vector<double>();
    }
    const Experts layer = {leaves[1], leaves[2], leaves[3]};
    const auto [y, balance] = dense ? layer.dense(leaves[0]) : layer.dispatched(leaves[0], capacity);
    const Variable outputs = concat({reshape(y, {-1}), reshape(balance, {1})}, 0);
    const std::vector<double> expected = reference_layer(inputs, capacity);
    EXPECT_LT(relative_error(outputs.value(), expected), 1e-5);
    EXPECT_NEAR(balance.item(), expected.back(), 1e-5);
    outputs.backward(direction);
    for (size_t i = 0; i < leaves.size(); ++i) {
      EXPECT_LT(relative_error(leaves[i].grad(),
                               reference_gradient(inputs, i, capacity, direction.to_vector<double>())),
                1e-5)
          << "input " << i;
    }
  }
}

}  // namespace
}  // namespace wg::testing
