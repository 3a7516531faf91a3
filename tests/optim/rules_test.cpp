// A rule for each group, rules that see whole matrices, and Muon.
#include <widegrad/kernels/copy.h>
#include <widegrad/optim/make_rule.h>
#include <widegrad/optim/muon.h>
#include <widegrad/optim/saved_state.h>

#include "tests/optim/fixtures.h"
#include "tests/support/ranks.h"

namespace wg::optim::fixtures {
namespace {

using testing::refuses;
using testing::relative_error;

WG_DEVICE_SUITE(GroupRules);

using Doubles = std::vector<double>;

/// Muon's direction for a matrix with these rows, in fp64.
Doubles reference_direction(Doubles x, size_t rows) {
  const size_t columns = x.size() / rows;
  double squares = 0;
  for (const double value : x) squares += value * value;
  for (double& value : x) value /= std::sqrt(squares);
  const auto times_gram = [&](const Doubles& y) {  // x times x transposed times y
    Doubles result(x.size());
    for (size_t i = 0; i < rows; ++i) {
      for (size_t j = 0; j < rows; ++j) {
        double dot = 0;
        for (size_t k = 0; k < columns; ++k) dot += x[i * columns + k] * x[j * columns + k];
        for (size_t k = 0; k < columns; ++k) result[i * columns + k] += dot * y[j * columns + k];
      }
    }
    return result;
  };
  for (int iteration = 0; iteration < 5; ++iteration) {
    const Doubles once = times_gram(x), twice = times_gram(once);
    for (size_t i = 0; i < x.size(); ++i) x[i] = 3.4445 * x[i] - 4.7750 * once[i] + 2.0315 * twice[i];
  }
  for (double& value : x) value *= 0.2 * std::sqrt(double(std::max(rows, columns)));
  return x;
}

TEST_P(GroupRules, MuonFollowsItsDefinitionOnEachMatrix) {
  // Two row parts of unlike shapes, one tall matrix, and a stack of two.
  const Parameters parameters = random_parameters({{20, 16}, {24, 6}, {2, 4, 12}}, device());
  parameters[0].variable.set_row_parts({{"q", 12}, {"k", 8}});
  const std::vector<std::vector<size_t>> rows = {{12, 8}, {24}, {4, 4}};
  constexpr double kLr = 0.125, kDecay = 0.5, kMomentum = 0.75;
  Optimizer optimizer(parameters, muon({.momentum = kMomentum}), {.weight_decay = kDecay, .clip = 1});
  std::vector<Doubles> momenta;
  for (const auto& each : parameters) momenta.emplace_back(each.variable.numel());
  for (int step = 1; step <= 2; ++step) {
    std::vector<Doubles> before;
    for (const auto& each : parameters)
      before.push_back(optimizer.precise_weight(each.name).to_vector<double>());
    const std::vector<Tensor> grads = exact_grads(parameters, step);
    optimizer.backward(loss_with(parameters, grads), step, true);
    const double factor = step / optimizer.step(kLr).get().grad_norm;
    for (size_t p = 0; p < parameters.size(); ++p) {
      Doubles input = grads[p].to_vector<double>(), expected;
      Doubles moved = optimizer.precise_weight(parameters[p].name).to_vector<double>();
      for (size_t i = 0; i < input.size(); ++i) {
        momenta[p][i] = kMomentum * momenta[p][i] + (1 - kMomentum) * factor * input[i];
        input[i] = kMomentum * momenta[p][i] + (1 - kMomentum) * factor * input[i];
        moved[i] = ((1 - kLr * kDecay) * before[p][i] - moved[i]) / kLr;
      }
      for (const size_t count : rows[p]) {
        const auto first = input.begin() + std::ssize(expected);
        const auto elements = int64_t(count) * parameters[p].variable.size(-1);
        std::ranges::copy(reference_direction({first, first + elements}, count),
                          std::back_inserter(expected));
      }
      EXPECT_LT(relative_error(optimizer.moment(parameters[p].name, "momentum"), momenta[p]), 1e-6);
      // The iteration runs in bf16, and its steep polynomial magnifies each rounding.
      EXPECT_LT(relative_error(Tensor::from_vector(moved), expected), 0.05)
          << "step " << step << ", parameter " << p;
    }
  }
}

TEST_P(GroupRules, GroupsShareOneNormOneVerdictAndOneCheckpoint) {
  const CapturedLog quiet;
  const Parameters parameters = {filled("a", {1}, 0, device()), filled("b", {1, 1}, 0, device()),
                                 filled("c", {1, 1}, 1, device())};
  const Options options = {.clip = 1,
                           .groups = {{.parameters = {parameters[1]}, .lr_scale = 2, .rule = sgd()},
                                      {.parameters = {parameters[2]}, .rule = muon()}}};
  Optimizer optimizer(parameters, adamw(), options);
  optimizer.backward(flat_loss(parameters, {3, 4, 0}));
  EXPECT_EQ(optimizer.step(1).get().grad_norm, 5);
  optimizer.backward(flat_loss(parameters, {INFINITY, 1, 1}));
  EXPECT_TRUE(optimizer.step(1).get().skipped);
  EXPECT_NEAR(first_of(optimizer.moment("a", "m")), 0.06, 1e-7);
  EXPECT_NEAR(first_of(optimizer.precise_weight("b")), -1.6, 1e-6);
  EXPECT_EQ(first_of(optimizer.precise_weight("c")), 1);
  EXPECT_EQ(first_of(optimizer.moment("c", "momentum")), 0);
  EXPECT_TRUE(refuses([&] { optimizer.moment("c", "v"); }, {"'c' has no moment 'v'"}));

  const testing::ScratchDir folder;
  optimizer.save(folder / "groups");
  Optimizer plain(parameters, adamw());
  plain.save(folder / "plain");
  EXPECT_TRUE(refuses([&] { plain.load(folder / "groups"); },
                      {"'b' was saved with the rule sgd(), not adamw(m, v)"}));
  EXPECT_TRUE(refuses([&] { Optimizer(parameters, muon()); }, {"muon is for matrices", "'a' has shape"}));
  EXPECT_TRUE(refuses([&] { muon({.momentum = 1}); }, {"below 1"}));
}

struct PassGradient {
  float operator()(const RuleStep& /*step*/, float /*weight*/, float grad) const { return grad; }
};

TEST(MatrixRules, EachMatrixIsSeenWholeByOneRankAndTheWorkIsShared) {
  testing::on_ranks(3, Device::cpu(), [](const Ranks& ranks) {
    const CapturedLog quiet;
    for (const int zero : {1, 3}) {
      Parameters parameters;
      for (int p = 0; p < 6; ++p) parameters.push_back(filled(fmt::format("w{}", p), {20, 30}, 0, {}));
      parameters[0].variable.set_row_parts({{"gate", 10}, {"up", 10}});
      int64_t seen = 0;
      const Rule totals =
          matrix_rule(make_rule("total", PassGradient{}), DType::fp32, [&](const Tensor& matrix) {
            seen += matrix.numel();
            double total = 0;
            for (const float value : matrix.to_vector()) total += value;
            kernels::fill(matrix, total);
          });
      Optimizer optimizer(parameters, totals, {.sharding = {zero}}, ranks);
      optimizer.backward(flat_loss(parameters, {1, 2, 3, 4, 5, 6}), 1.0, true);
      optimizer.step(1);
      EXPECT_EQ(seen, 6 * 600 / 3);
      for (int p = 0; p < 6; ++p) {
        EXPECT_EQ(optimizer.precise_weight(parameters[p].name).to_vector(),
                  std::vector<float>(600, -3.0F * float(p + 1) * (p == 0 ? 300.0F : 600.0F)));
      }
    }
  });
}

}  // namespace
}  // namespace wg::optim::fixtures
