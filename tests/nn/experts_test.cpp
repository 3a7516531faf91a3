// nn::Experts and its router, against their definition in fp64.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <widegrad/autograd/ops.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/experts.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/lora.h>
#include <widegrad/optim/after_step.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

/// A layer with SwiGLU, a token at a time. Its loss is dy . y, and any balancing term.
struct ExactExperts {
  using Vector = std::vector<double>;

  nn::ExpertsOptions options;
  int64_t width = 0, hidden = 0;
  Gradients values = {};  ///< The parameters and buffers by name, "x" and "dy".

  static double logistic(double x) { return 1 / (1 + std::exp(-x)); }

  /// The product of x and one matrix of a stack.
  Vector times(const std::string& name, int64_t matrix, int64_t rows, const Vector& x) const {
    const double* row = values.at(name + ".weight").data() + matrix * rows * x.size();
    Vector y(rows);
    for (double& each : y)
      each = std::inner_product(x.begin(), x.end(), std::exchange(row, row + x.size()), 0.0);
    return y;
  }

  double through(const std::string& kind, int64_t expert, int64_t size, const Vector& x,
                 const double* dy) const {
    Vector inner = times(kind + "up", expert, 2 * size, x);
    for (int64_t i = 0; i < size; ++i) inner[i] *= logistic(inner[i]) * inner[size + i];
    inner.resize(size);
    const Vector y = times(kind + "down", expert, width, inner);
    return std::inner_product(y.begin(), y.end(), dy, 0.0);
  }

  double token_loss(const Vector& x, const double* dy) const {
    const nn::RouterOptions& o = options.router;
    Vector scores = times("router", 0, o.experts, x);
    for (double& score : scores) score = o.scores == nn::Scores::softmax ? std::exp(score) : logistic(score);
    const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
    double loss = 0;
    std::vector<int64_t> chosen;
    for (int64_t e = 0; e < o.experts; ++e) {
      if (o.balance == nn::Balance::loss)
        loss += o.rate * double(o.experts) * scores[e] / total * values.at("router.shares")[e];
      if (o.scores == nn::Scores::softmax) scores[e] /= total;
      chosen.push_back(e);
    }
    std::ranges::sort(chosen, std::greater(), [&](int64_t e) {
      return scores[e] + (o.balance == nn::Balance::bias ? values.at("router.bias")[e] : 0);
    });
    chosen.resize(o.top_k);
    double of_chosen = 0;
    for (const int64_t e : chosen) of_chosen += scores[e];
    for (const int64_t e : chosen)
      loss += o.scale * scores[e] / (o.normalize ? of_chosen : 1) * through("routed.", e, hidden, x, dy);
    if (options.shared_hidden == 0) return loss;
    const double gate = options.gates_shared ? logistic(times("shared_gate", 0, 1, x)[0]) : 1;
    return loss + gate * through("shared.", 0, options.shared_hidden, x, dy);
  }

  double loss() const {
    const Vector &x = values.at("x"), &dy = values.at("dy");
    double total = 0;
    for (int64_t at = 0; at < std::ssize(x); at += width)
      total += token_loss({x.begin() + at, x.begin() + at + width}, &dy[at]);
    return total;
  }

  /// By central differences.
  Vector gradient(const std::string& name) {
    Vector slopes;
    for (double& value : values.at(name)) {
      const double middle = std::exchange(value, value + 1e-6), above = loss();
      value = middle - 1e-6;
      slopes.push_back((above - loss()) / 2e-6);
      value = middle;
    }
    return slopes;
  }
};

nn::Experts random_experts(int64_t width, int64_t hidden, const nn::ExpertsOptions& options,
                           const nn::ModelOptions& build) {
  const nn::BuildScope scope(build);
  nn::Experts layer(width, hidden, options);
  randomize(layer);
  return layer;
}

WG_DEVICE_SUITE(SparseExperts);

TEST_P(SparseExperts, TheLossAndEveryGradientMatchFp64) {
  using enum nn::Balance;
  for (const nn::ExpertsOptions& options : std::vector<nn::ExpertsOptions>{
           {.router = {.experts = 4, .rate = 0.5}},
           {.router = {.experts = 3, .normalize = false, .balance = none}, .shared_hidden = 1},
           {.router =
                {.experts = 4, .top_k = 3, .scores = nn::Scores::sigmoid, .scale = 2.5, .balance = bias},
           .shared_hidden = 2,
           .gates_shared = true}}) {
    nn::Experts layer = random_experts(3, 2, options, {.device = device()});
    const Variable x = Variable::parameter(random_tensor({1, 5, 3}, DType::fp32, device(), 1));
    const Tensor dy = random_tensor(x.shape(), DType::fp32, device(), 2);
    ExactExperts exact{options, 3, 2, {{"dy", dy.to_vector<double>()}}};
    std::vector<NamedParameter> leaves = layer.parameters();
    leaves.push_back({"x", x});
    for (const auto& [name, leaf] : leaves) exact.values[name] = leaf.value().to_vector<double>();
    for (const auto& [name, buffer] : layer.buffers()) {
      kernels::fill_uniform(buffer, RandomKey(3), 0, 0.5);
      exact.values[name] = buffer.to_vector<double>();
    }

    const nn::AuxiliaryLoss terms;
    Variable loss = sum(layer(x) * dy);
    if (terms.sum().defined()) loss += terms.sum();
    loss.backward();
    EXPECT_NEAR(loss.item() / exact.loss(), 1, 1e-5);
    for (const auto& [name, leaf] : leaves)
      EXPECT_LT(relative_error(leaf.grad(), exact.gradient(name)), 1e-5) << name;
  }
}

TEST_P(SparseExperts, OneWithNoTokensGetsZerosAndTheOthersTrueFp32) {
  for (const auto& [fp8, lora] : {std::pair(false, false), {true, false}, {false, true}}) {
    nn::Experts layer = random_experts(16, 16, {.router = {.experts = 3, .balance = nn::Balance::bias}},
                                       {.dtype = DType::bf16, .device = device()});
    if (fp8) {
      ASSERT_TRUE(nn::use_fp8(layer).empty());
    }
    if (lora) nn::add_lora(layer, {.rank = 2});
    randomize(layer);
    const Tensor x = random_tensor({1, 5, 16}, DType::bf16, device(), 1);
    // The first pass leaves its gradients in the memory that the second is to overwrite.
    for (const std::vector<float>& bias : {std::vector<float>{0, 9, 0}, {0, -9, 0}}) {
      layer.buffers()[0].value.copy_from(Tensor::from_vector(bias));
      layer.zero_grad();
      sum(layer(x)).backward();
    }
    int stacks = 0;
    for (const auto& [name, variable] : layer.parameters()) {
      if (variable.rank() < 3 || !variable.requires_grad()) continue;
      ++stacks;
      const Tensor empty = variable.grad().select(0, 1), busy = variable.grad().select(0, 0);
      EXPECT_EQ(empty.to_vector(), std::vector<float>(empty.numel())) << name;
      EXPECT_NE(busy.to_vector(), kernels::cast(busy, DType::bf16).to_vector()) << name;
    }
    EXPECT_EQ(stacks, lora ? 4 : 2);
  }
}

TEST_P(SparseExperts, Fp8ReachesTheStacks) {
  nn::Experts layer = random_experts(16, 16, {.router = {.experts = 2, .balance = nn::Balance::none}},
                                     {.dtype = DType::bf16, .device = device()});
  const Tensor x = random_tensor({1, 9, 16}, DType::bf16, device(), 1);
  const Variable plain = layer(x);
  plain.backward(x);
  const Gradients expected = take_gradients(layer);
  nn::use_fp8(layer);
  const Variable narrow = layer(x);
  narrow.backward(x);
  EXPECT_NEAR(relative_error(narrow.value(), plain.value()), 0.08, 0.06);
  expect_gradients(layer, expected, 0.2);
}

TEST_P(SparseExperts, BalancingGoesByTheWholeStepsChoices) {
  // Of six tokens, four choose the first expert and two the second, which is then at the mean.
  const Tensor x =
      Tensor::from_vector<float>({1, 0, 1, 0, 1, 0, 1, 0, 0, 1, 0, 1}, {6, 2}, DType::fp32, device());
  for (const auto& [balance, expected] : {std::pair(nn::Balance::bias, std::vector{-0.25, 0.0, 0.25}),
                                          std::pair(nn::Balance::loss, std::vector{4 / 6.0, 2 / 6.0, 0.0})}) {
    nn::Router router(2, {.experts = 3, .top_k = 1, .balance = balance, .rate = 0.25});
    router.parameter("weight").value().copy_from(Tensor::from_vector<float>({1, 0, 0, 1, 0, 0}, {3, 2}));
    router.to(device());
    const nn::AuxiliaryLoss terms;
    router.forward(x.slice(0, 0, 3));
    router.forward(x.slice(0, 3, 6));
    const auto logged = optim::after_step(router, *dist::Communicator::alone(device()));
    EXPECT_NEAR(logged.at("balance").item(), 3 * (16 + 4) / 36.0, 1e-6);
    EXPECT_LT(relative_error(router.buffers()[0].value, expected), 1e-6);
  }
}

TEST(Balancing, WeighsOnlyScoredTokensAndIgnoresAStepThatOverflows) {
  nn::Router router(2, {.experts = 4, .rate = 0.25});
  const nn::AuxiliaryLoss terms(Tensor::from_vector<int32_t>({-100, 5, -100, -100, 7, -100}, {2, 3}));
  router.forward(randn({2, 3, 2}));
  EXPECT_NEAR(terms.sum().item(), 2 * 0.25, 1e-6);
  router.forward(Tensor::full({1, 2}, NAN));
  optim::after_step(router, *dist::Communicator::alone({}));
  EXPECT_EQ(router.buffers()[0].value.to_vector(), std::vector<float>(4, 0.25));
}

TEST(ExpertsOptions, WhatCannotWorkIsRefused) {
  EXPECT_TRUE(refuses([] { nn::Experts(4, 4, {.router = {.experts = 2, .top_k = 3}}); }, {"2 experts", "3"}));
  EXPECT_TRUE(refuses([] { nn::Experts(4, 4, {.router = {.rate = -1}}); }, {"rate", "-1"}));
  EXPECT_TRUE(refuses([] { nn::Experts(4, 4, {.gates_shared = true}); }, {"shared_hidden"}));
  EXPECT_TRUE(refuses([] { nn::Experts(4, 4)(Tensor::zeros({2, 5})); }, {"Router", "[2, 5]"}));
  EXPECT_TRUE(refuses([] { nn::Linear(4, 4, {.stack = 2}); }, {"bias = false"}));
  EXPECT_TRUE(refuses(
      [] {
        nn::Linear(4, 4, {.bias = false, .stack = 2})(Tensor::zeros({2, 4}));
      },
      {"[2, 4, 4]"}));
}

}  // namespace
}  // namespace wg::testing
