// The arithmetic of an update, against fp64 and against values that are known in closed form.
#include <algorithm>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/optim/make_rule.h>

#include "tests/optim/fixtures.h"

namespace wg::optim::fixtures {
namespace {

using testing::relative_error;

WG_DEVICE_SUITE(UpdateRule);

/// One element's step in fp64: gets the step's number and rate, the decay, the gradient, and the weight and
/// two moments to change.
using ReferenceRule = std::function<void(int, double, double, double, double&, double&, double&)>;

/// Takes six clipped steps with `rule` and with `reference`. Returns the worst relative error, over the
/// parameters, of the distance that the precise weights moved.
double error_of_movement(Device device, const Rule& rule, const Recipe& recipe,
                         const ReferenceRule& reference) {
  // The first has two chunks, and none is a whole number of packs.
  const Parameters parameters = random_parameters({{91, 93}, {131}, {5, 7}}, device);
  const double decays[] = {0.1, 0, 0.3}, lr_scales[] = {1, 1, 0.5}, clip = 4;
  Optimizer optimizer(parameters, rule,
                      {.recipe = recipe,
                       .weight_decay = 0.1,
                       .clip = clip,
                       .groups = {{{parameters[2]}, 0.5, 0.3}},
                       .bucket_elements = 200});
  std::vector<std::vector<double>> start, m;
  for (const auto& p : parameters) {
    start.push_back(optimizer.precise_weight(p.name).to_vector<double>());
    m.emplace_back(start.back().size());
  }
  auto w = start, v = m;
  for (int step = 1; step <= 6; ++step) {
    const std::vector<Tensor> grads = exact_grads(parameters, step);
    const double lr = 0.05 * step,
                 weight = step % 2 == 0 ? 1 : 0.25;  // Only the larger gradients are clipped.
    double squares = 0;
    for (const Tensor& grad : grads) {
      for (const double g : grad.to_vector<double>()) squares += g * g * weight * weight;
    }
    optimizer.backward(loss_with(parameters, grads), weight, true);
    const StepReport report = optimizer.step(lr).get();
    EXPECT_NEAR(report.grad_norm / std::sqrt(squares), 1, 1e-6);
    EXPECT_EQ(report.grad_norm > clip, step % 2 == 0);
    EXPECT_EQ(report.updates, step);
    for (size_t p = 0; p < w.size(); ++p) {
      const std::vector<double> g = grads[p].to_vector<double>();
      const double factor = weight * std::min(1.0, clip / std::sqrt(squares));
      for (size_t i = 0; i < g.size(); ++i) {
        reference(step, lr * lr_scales[p], decays[p], g[i] * factor, w[p][i], m[p][i], v[p][i]);
      }
    }
  }
  double worst = 0;
  for (size_t p = 0; p < w.size(); ++p) {
    const Tensor precise = optimizer.precise_weight(parameters[p].name);
    EXPECT_LT(relative_error(parameters[p].variable.value(), precise), 0x1p-8);
    std::vector<double> moved = precise.to_vector<double>();
    for (size_t i = 0; i < moved.size(); ++i) {
      moved[i] -= start[p][i];
      w[p][i] -= start[p][i];
    }
    worst = std::max(worst, relative_error(Tensor::from_vector(moved), w[p]));
  }
  return worst;
}

TEST_P(UpdateRule, AdamWMatchesFp64InEveryRecipe) {
  const auto reference = [](int t, double lr, double decay, double g, double& w, double& m, double& v) {
    m = 0.9 * m + 0.1 * g;
    v = 0.95 * v + 0.05 * g * g;
    w = w * (1 - lr * decay) -
        lr * m / (1 - std::pow(0.9, t)) / (std::sqrt(v / (1 - std::pow(0.95, t))) + 1e-8);
  };
  for (const auto& [name, recipe] : recipe_presets()) {
    // Weights of size 1 move by about 0.3, with six roundings on the way.
    const bool rounds_weights = recipe.param_dtype == DType::bf16 && recipe.master == Master::none;
    const double tolerance = rounds_weights                       ? 4e-2
                             : recipe.moment_dtype == DType::int8 ? 2e-2
                             : recipe.moment_dtype == DType::bf16 ? 4e-3
                                                                  : 2e-6;
    EXPECT_LT(error_of_movement(device(), adamw({.beta2 = 0.95}), recipe, reference), tolerance) << name;
  }
}

TEST_P(UpdateRule, SgdMatchesFp64) {
  for (const SgdOptions options : {SgdOptions{}, {0.9, false}, {0.9, true}}) {
    const auto reference = [&](int, double lr, double decay, double g, double& w, double& velocity, double&) {
      g += decay * w;
      velocity = options.momentum * velocity + g;
      w -= lr * (options.nesterov ? g + options.momentum * velocity : velocity);
    };
    EXPECT_LT(error_of_movement(device(), sgd(options), {}, reference), 1e-5);
  }
}

struct Lion {
  float operator()(const RuleStep& step, float weight, float grad, float& m) const {
    const float direction = 0.9F * m + 0.1F * grad;
    m = 0.99F * m + 0.01F * grad;
    return -step.lr * ((direction > 0 ? 1.0F : direction < 0 ? -1.0F : 0) + step.weight_decay * weight);
  }
};

TEST_P(UpdateRule, AUsersRuleRunsOnTheDevicesItWasCompiledFor) {
  const auto reference = [](int, double lr, double decay, double g, double& w, double& m, double&) {
    const double direction = 0.9 * m + 0.1 * g;
    m = 0.99 * m + 0.01 * g;
    w -= lr * ((direction > 0 ? 1 : direction < 0 ? -1 : 0) + decay * w);
  };
  const auto run = [&] {
    return error_of_movement(device(), make_rule("lion", Lion{}, "m"), parse_recipe("bf16-split"), reference);
  };
  if (device().is_cpu()) {
    EXPECT_LT(run(), 2e-6);
  } else {
    EXPECT_TRUE(testing::refuses(run, {"nvcc"}));
  }
}

TEST_P(UpdateRule, GradientsAddUpInTheGradDtype) {
  for (const auto& [recipe, total] : {std::pair{"bf16-master", 1024}, {"bf16-grads", 256}}) {
    const Parameters parameters = {filled("w", {1}, 0, device()), filled("wide", {1}, 0, device())};
    parameters[1].variable.set_grad_dtype(DType::fp32);
    Optimizer optimizer(parameters, sgd(), {.recipe = parse_recipe(recipe)});
    for (int i = 1; i <= 1024; ++i) optimizer.backward(flat_loss(parameters, {1, 1}), 1.0, i == 1024);
    optimizer.step(1);
    EXPECT_EQ(first_of(optimizer.precise_weight("w")), -total);
    EXPECT_EQ(first_of(optimizer.precise_weight("wide")), -1024);
  }
}

TEST_P(UpdateRule, ARepeatedEmbeddingRowAddsUpInFp32) {
  const Parameters parameters = {filled("table", {2, 1}, 0, device())};
  Optimizer optimizer(parameters, sgd());
  optimizer.backward(sum(embedding(parameters[0].variable, Tensor::zeros({1024}, DType::int32, device()))));
  optimizer.step(1);
  EXPECT_EQ(optimizer.precise_weight("table").to_vector(), (std::vector<float>{-1024, 0}));
}

void repeat_step(Optimizer& optimizer, const Parameters& parameters, int steps, double grad, double lr) {
  for (int step = 0; step < steps; ++step) {
    optimizer.backward(flat_loss(parameters, {grad}));
    optimizer.step(lr);
  }
}

TEST_P(UpdateRule, BetasKeepTheirPrecision) {
  const Parameters parameters = {filled("w", {1}, 0, device())};
  Optimizer optimizer(parameters, adamw());
  repeat_step(optimizer, parameters, 1000, 1, 0);
  EXPECT_NEAR(first_of(optimizer.moment("w", "v")), 0.632305, 1e-5);
  repeat_step(optimizer, parameters, 1000, 0, 0);
  EXPECT_NEAR(first_of(optimizer.moment("w", "v")), 0.232495, 1e-5);

  Optimizer slow(parameters, adamw({.beta2 = 1 - 1e-9}));
  repeat_step(slow, parameters, 2, 3, 0.5);
  EXPECT_NEAR(first_of(slow.precise_weight("w")), -1, 1e-6);
}

TEST_P(UpdateRule, AMasterKeepsDecayAndSmallUpdates) {
  struct Case {
    const char* recipe;
    double decay, grad, lr, precise, weight, tolerance;
  };
  // A Kahan weight resolves 2^-17 below 1, so each step of 1e-4 may be off by 4e-6.
  for (const Case& c : {Case{"bf16-master", 0.1, 0, 1e-3, 0.904833, 0.90625, 1e-4},
                        {"bf16-master", 0, 1, 1e-5, 0.99, 0.98828125, 1e-4},
                        {"bf16-split", 0, 1, 1e-5, 0.99, 0.98828125, 1e-4},
                        {"bf16-kahan", 0.1, 0, 1e-3, 0.904833, 0.90625, 1e-3},
                        {"bf16-nomaster", 0.1, 0, 1e-3, 1, 1, 0}}) {
    const CapturedLog quiet;
    const Parameters parameters = {filled("w", {1, 1}, 1, device())};
    Optimizer optimizer(parameters, adamw(), {.recipe = parse_recipe(c.recipe), .weight_decay = c.decay});
    repeat_step(optimizer, parameters, 1000, c.grad, c.lr);
    EXPECT_NEAR(first_of(optimizer.precise_weight("w")), c.precise, c.tolerance) << c.recipe;
    EXPECT_EQ(parameters[0].variable.item(), c.weight) << c.recipe;
  }
}

TEST_P(UpdateRule, SplitHoldsTheSameMasterBitForBit) {
  std::vector<std::vector<float>> masters;
  for (const char* recipe : {"bf16-master", "bf16-split", "fp32"}) {
    const Parameters parameters = random_parameters({{33, 61}}, device());
    Optimizer optimizer(parameters, adamw(),
                        {.recipe = parse_recipe(recipe), .weight_decay = 0.1, .clip = 1});
    run_steps(optimizer, parameters, 1, 20);
    masters.push_back(optimizer.precise_weight("p0").to_vector());
  }
  EXPECT_EQ(masters[0], masters[1]);
  EXPECT_EQ(masters[0], masters[2]);
}

TEST_P(UpdateRule, StochasticRoundingIsUnbiasedAndIndependent) {
  const int64_t n = device().is_cpu() ? 1 << 20 : 1 << 16;
  // Which elements of two parameters go up when 1 + 2^-9 is rounded, in the step after `idle` others.
  const auto went_up = [&](uint64_t seed, int idle) {
    const Parameters parameters = {filled("a", {n}, 1, device()), filled("b", {n}, 1, device())};
    Optimizer optimizer(parameters, sgd(), {.recipe = parse_recipe("bf16-stochastic"), .seed = seed});
    for (int step = 0; step < idle; ++step) optimizer.step(1);
    optimizer.backward(flat_loss(parameters, {-1, -1}));
    optimizer.step(0x1p-9);
    return std::pair{parameters[0].variable.value().to_vector(), parameters[1].variable.value().to_vector()};
  };
  const auto agreement = [&](const std::vector<float>& x, const std::vector<float>& y, int64_t shift = 0) {
    int64_t same = 0;
    for (int64_t i = 0; i < n; ++i) same += x[i] == y[(i + shift) % n] ? 1 : 0;
    return static_cast<double>(same) / static_cast<double>(n);
  };
  const double tolerance = 3 / std::sqrt(static_cast<double>(n));  // Six standard deviations.
  const auto [a, b] = went_up(0, 0);
  EXPECT_NEAR(agreement(a, std::vector<float>(n, 1 + 0x1p-7F)), 0.25, tolerance);
  EXPECT_NEAR(agreement(a, std::vector<float>(n, 1)), 0.75, tolerance);
  EXPECT_NEAR(agreement(a, b), 0.625, tolerance);
  EXPECT_NEAR(agreement(a, went_up(0, 1).first), 0.625, tolerance);
  EXPECT_NEAR(agreement(a, went_up(1, 0).first), 0.625, tolerance);
  for (const int64_t shift : {1, 8, 1024, 8192})
    EXPECT_NEAR(agreement(a, a, shift), 0.625, tolerance) << shift;
}

TEST_P(UpdateRule, DiagnosticsCompareAppliedWithIntendedUpdates) {
  // Next to 1.5, bf16 values are 2^-7 apart. The changes are 0, 1/4, 3/4 and 1 of that.
  const Parameters parameters = {filled("idle", {5}, 1.5, device()), filled("lost", {9001}, 1.5, device()),
                                 filled("rounded", {999}, 1.5, device()),
                                 filled("exact", {3}, 1.5, device())};
  const auto measure = [&](Optimizer& optimizer) {
    optimizer.backward(flat_loss(parameters, {0, 0.25, 0.75, 1}));
    return optimizer.step(0x1p-7).get().quality.value_or(UpdateQuality{});
  };
  Optimizer lossy(parameters, sgd(), {.recipe = parse_recipe("bf16-nomaster"), .diagnostics = true});
  const UpdateQuality total = measure(lossy);
  EXPECT_DOUBLE_EQ(total.lost_updates(), 9001.0 / 10003);
  EXPECT_NEAR(total.descent_quality(), (999 * 0.75 + 3) / (9001 / 16.0 + 999 * 9 / 16.0 + 3), 1e-6);
  const std::vector<ParameterQuality> each = lossy.diagnostics();
  const double lost[] = {0, 1, 0, 0}, quality[] = {1, 0, 4.0 / 3, 1};
  ASSERT_EQ(each.size(), 4);
  for (size_t p = 0; p < 4; ++p) {
    EXPECT_EQ(each[p].name, parameters[p].name);
    EXPECT_EQ(each[p].quality.lost_updates(), lost[p]);
    EXPECT_NEAR(each[p].quality.descent_quality(), quality[p], 1e-6);
  }
  for (const char* recipe : {"bf16-master", "bf16-split", "bf16-kahan", "bf16-stochastic"}) {
    Optimizer optimizer(parameters, sgd(), {.recipe = parse_recipe(recipe), .diagnostics = true});
    const UpdateQuality kept = measure(optimizer);
    const bool stochastic = optimizer.recipe().rounding == Rounding::stochastic;
    EXPECT_EQ(kept.sums.updates, 10003) << recipe;
    EXPECT_NEAR(kept.lost_updates(), stochastic ? 0.7 : 0, stochastic ? 0.03 : 0) << recipe;
    EXPECT_NEAR(kept.descent_quality(), 1, stochastic ? 0.06 : 1e-6) << recipe;
  }
}

TEST_P(UpdateRule, WarnsOnceOfARecipeThatLosesMostUpdates) {
  const auto warnings = [&](const char* recipe, double lr, int warmup) {
    const CapturedLog log;
    const Parameters parameters = {filled("w", {100}, 1, device())};
    Optimizer optimizer(parameters, adamw(), {.recipe = parse_recipe(recipe)});
    for (int step = 1; step <= 40; ++step) {
      optimizer.backward(flat_loss(parameters, {1}));
      optimizer.step(step <= warmup ? 1e-6 * step : lr).get();
    }
    return log.count("lost to rounding");
  };
  EXPECT_EQ(warnings("bf16-nomaster", 1e-4, 0), 1);
  EXPECT_EQ(warnings("bf16-pure", 1e-4, 10), 1);
  EXPECT_EQ(warnings("bf16-nomaster", 1e-2, 25), 0);
  EXPECT_EQ(warnings("bf16-stochastic", 1e-4, 0), 0);
  EXPECT_EQ(warnings("bf16-master", 1e-4, 0), 0);
}

}  // namespace
}  // namespace wg::optim::fixtures
