#include <thread>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/autograd/record.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/copy.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

using testing::random_tensor;
using testing::refuses;
using Values = std::vector<float>;

Variable leaf_of(const Values& values, Device device = {}) {
  return Variable::parameter(Tensor::from_vector(values).to(device));
}

WG_DEVICE_SUITE(Engine);

TEST_P(Engine, AddDoesNotHandOneBufferToBothInputs) {
  for (const bool swapped : {false, true}) {
    for (const bool leaves : {false, true}) {
      for (const bool extra_first : {false, true}) {
        const Variable p = leaf_of({1, 2}, device()), q = leaf_of({3, 4}, device());
        for (const float passes : {1.0F, 2.0F}) {
          const Variable a = leaves ? p : p * 1, b = leaves ? q : q * 1;
          Variable extra = extra_first ? 2 * sum(a) : Variable();
          const Variable both = sum(swapped ? b + a : a + b);
          if (!extra_first) extra = 2 * sum(a);
          (both + extra).backward();
          EXPECT_EQ(p.grad().to_vector(), Values(2, 3 * passes));
          EXPECT_EQ(q.grad().to_vector(), Values(2, passes));
        }
      }
    }
  }
}

TEST_P(Engine, OneVariableGivenTwiceGetsBothGradients) {
  const Variable p = leaf_of({3, 5}, device());
  for (const bool leaf : {true, false}) {
    const auto gradient = [&](const std::function<Variable(const Variable&)>& f) {
      p.zero_grad();
      sum(f(leaf ? p : p * 1)).backward();
      return p.grad().to_vector();
    };
    EXPECT_EQ(gradient([](const Variable& x) { return x + x; }), (Values{2, 2}));
    EXPECT_EQ(gradient([](const Variable& x) { return x * x; }), (Values{6, 10}));
    EXPECT_EQ(gradient([](const Variable& x) { return x - reshape(x, {2}); }), (Values{0, 0}));
    EXPECT_EQ(gradient([](const Variable& x) { return slice(x, 0, 0, 1) * slice(x, 0, 1, 2); }),
              (Values{5, 3}));
  }
}

TEST_P(Engine, TheSeedIsNotWrittenTo) {
  const Variable x = leaf_of({1, 2}, device()) * 1, tripled = x * 3;
  const Tensor seed = Tensor::full({2}, 1, DType::fp32, device());
  (x + tripled).backward(seed);
  EXPECT_EQ(seed.to_vector(), (Values{1, 1}));
}

TEST_P(Engine, ABoundGradientIsWrittenInPlaceAndNeedsNoClearing) {
  const Variable p = leaf_of({1, 2, 3}, device());
  const Tensor bucket = Tensor::full({5}, 99, DType::fp32, device());
  p.bind_grad(bucket.carve(1, {3}));
  EXPECT_FALSE(p.grad().defined());
  sum(p * p).backward();
  EXPECT_EQ(bucket.to_vector(), (Values{99, 2, 4, 6, 99}));
  p.zero_grad();
  sum(slice(p, 0, 1, 2)).backward();
  EXPECT_EQ(bucket.to_vector(), (Values{99, 0, 1, 0, 99}));
  EXPECT_TRUE(refuses([&] { p.set_grad_dtype(DType::bf16); }, {"optimizer"}));
}

TEST_P(Engine, RecomputeGivesTheSameGradientsInLessMemory) {
  const auto run = [](bool recomputing) {
    manual_seed(3);
    const Variable w = Variable::parameter(random_tensor({8, 8}, DType::fp32, device(), 1));
    int reports = 0;
    w.on_grad([&](const Tensor&) { ++reports; });
    const int64_t before = memory_stats(device()).live_bytes;
    Variable x = random_tensor({16, 8}, DType::fp32, device(), 2);
    for (int layer = 0; layer < 3; ++layer) {
      const auto inner = [=] { return dropout(tanh(linear(x, w)), 0.25F); };
      const auto segment = [=] { return x + gelu(recomputing ? recompute(inner) : inner()); };
      x = recomputing ? recompute(segment) : segment();
    }
    const Variable loss = sum(dropout(linear(x, w), 0.5F));
    const int64_t held = memory_stats(device()).live_bytes - before;
    loss.backward();
    EXPECT_EQ(reports, 1);
    return std::tuple(w.grad().to_vector(), rand({2}).to_vector(), held);
  };
  const auto [plain, next_plain, plain_bytes] = run(false);
  const auto [again, next_again, again_bytes] = run(true);
  EXPECT_EQ(again, plain);
  EXPECT_EQ(next_again, next_plain);
  EXPECT_LT(again_bytes, plain_bytes / 2);
}

TEST_P(Engine, DropoutMasksDoNotDependOnHowTheBatchIsSplit) {
  const auto mask = [](int64_t step, int64_t first_row, int64_t rows) {
    const RandomScope scope({.seed = 7, .step = step, .first_row = first_row});
    return dropout(Tensor::full({rows, 37}, 1, DType::fp32, device()), 0.5F).value();
  };
  EXPECT_EQ(mask(4, 0, 3).slice(0, 1, 3).to_vector(), mask(4, 1, 2).to_vector());
  EXPECT_NE(mask(4, 0, 3).to_vector(), mask(5, 0, 3).to_vector());
}

TEST_P(Engine, AnomalyModeNamesTheFirstBadOp) {
  const auto message = [](const std::function<void()>& action) -> std::string {
    const DetectAnomalies detect;
    try {
      action();
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  const Variable p = leaf_of({0, 1}, device());
  EXPECT_NE(message([&] { exp(log(p - 1)); }).find("forward pass of 'log'"), std::string::npos);
  EXPECT_NE(message([&] { sum(sqrt(p * 2)).backward(); }).find("backward pass of 'sqrt'"), std::string::npos);
  p.zero_grad();
  EXPECT_EQ(message([&] { sum(exp(p)).backward(); }), "");
}

TEST(EngineHooks, ALeafIsReportedOnceAndAsSoonAsItIsComplete) {
  const Variable early = leaf_of({2}), tied = leaf_of({3}), late = leaf_of({5});
  std::vector<std::pair<char, float>> seen;
  const auto note = [&](char name) {
    return [&seen, name](const Tensor& g) { seen.emplace_back(name, g.item()); };
  };
  early.on_grad(note('e'));
  tied.on_grad(note('t'));
  HookHandle handle = late.on_grad(note('l'));
  const auto pass = [&] { (exp(tied * 0) * early * tied * late).backward(); };
  pass();
  EXPECT_EQ(seen, (decltype(seen){{'l', 6}, {'e', 15}, {'t', 10}}));
  handle.remove();
  seen.clear();
  pass();
  EXPECT_EQ(seen, (decltype(seen){{'e', 30}, {'t', 20}}));
}

TEST(EngineHooks, AHookSeesAndMayChangeAResultsOrAViewsGradient) {
  const Variable p = leaf_of({1, 2, 3, 4});
  const Variable a = p * 1, b = p * 10;
  a.on_grad([](const Tensor& g) { kernels::fill(g, 0); });
  sum(a + b).backward();
  EXPECT_EQ(p.grad().to_vector(), Values(4, 10));

  p.zero_grad();
  const Variable view = slice(transpose(reshape(p, {2, 2})), 0, 1, 2);
  const Variable loss = sum(reshape(transpose(view), {2}) * Tensor::from_vector(Values{5, 7}));
  Values seen;
  view.on_grad([&](const Tensor& g) { seen = g.to_vector(); });
  loss.backward();
  EXPECT_EQ(seen, (Values{5, 7}));
  EXPECT_EQ(p.grad().to_vector(), (Values{0, 5, 0, 7}));
}

TEST(EngineModes, NoGradDetachAndFreezingStopGradients) {
  const Variable p = leaf_of({3}), frozen = leaf_of({2});
  frozen.set_requires_grad(false);
  (p * p.detach() * frozen).backward();
  EXPECT_EQ(p.grad().item(), 6);
  EXPECT_FALSE(frozen.grad().defined());
  const NoGrad no_grad;
  EXPECT_TRUE(refuses([&] { (p * p).backward(); }, {"NoGrad"}));
}

TEST(EngineModes, ZeroGradLeavesAnEarlierGradientAlone) {
  const Variable p = leaf_of({3});
  (p * 2).backward();
  const Tensor first = p.grad();
  p.zero_grad();
  (p * 5).backward();
  EXPECT_EQ(first.item(), 2);
  EXPECT_EQ(p.grad().item(), 5);
}

TEST(EngineErrors, MisuseIsRefusedBeforeAnyGradientChanges) {
  const Variable p = leaf_of({1, 2});
  const Variable hidden = exp(p), loss = sum(hidden * p);
  kernels::fill(hidden.value(), 0);
  EXPECT_TRUE(refuses([&] { loss.backward(); }, {"written in place", "multiply"}));
  EXPECT_FALSE(p.grad().defined());

  const Variable again = sum(exp(p));
  again.backward();
  EXPECT_TRUE(refuses([&] { again.backward(); }, {"freed", "sum"}));
  EXPECT_TRUE(refuses([&] { exp(p).backward(); }, {"seed", "[2]"}));
  EXPECT_TRUE(refuses([&] { exp(p).grad(); }, {"leaf", "exp"}));
  EXPECT_TRUE(refuses([&] { p + leaf_of({1, 2, 3}); }, {"add", "[2]", "[3]"}));
  EXPECT_TRUE(refuses([&] { linear(p, reshape(leaf_of({1, 2, 3}), {1, 3})); }, {"linear", "[2]", "[1, 3]"}));
  EXPECT_TRUE(refuses([&] { cast(p, DType::fp64); }, {"fp64", "detach"}));
  EXPECT_TRUE(refuses([&] { exp(Variable()); }, {"undefined"}));

  const Variable segment = recompute([=] { return sum(p * p); });
  kernels::fill(p.value(), 0);
  EXPECT_TRUE(refuses([&] { segment.backward(); }, {"written in place", "recompute"}));
}

TEST(EngineErrors, ASinkThatIsNeverWrittenIsNoGradient) {
  const Variable p = leaf_of({1});
  record("lazy", kernels::clone(p.value()), {p}, [](const Tensor&, Sinks& grad) {
    EXPECT_TRUE(grad[0]);
  }).backward();
  EXPECT_FALSE(p.grad().defined());
}

TEST(EngineErrors, ABackwardFunctionThatThrowsLeavesNoStaleGradient) {
  const Variable p = leaf_of({1});
  p.bind_grad(Tensor::full({1}, 99));
  const Variable y = record("failing", kernels::clone(p.value()), {p}, [](const Tensor&, Sinks& grad) {
    if (grad[0]) refuse("no kernel");
  });
  EXPECT_TRUE(refuses([&] { y.backward(); }, {"no kernel"}));
  EXPECT_FALSE(p.grad().defined());
}

TEST(EngineErrors, RecomputeRefusesASecondRunOnOtherVariables) {
  const Variable w = leaf_of({2}), other = leaf_of({3});
  Variable x = w * 1;
  x = recompute([&] { return x * w; });
  EXPECT_TRUE(refuses([&] { x.backward(); }, {"other variables", "by value"}));

  for (const bool frozen_at_first : {false, true}) {
    other.set_requires_grad(!frozen_at_first);
    const Variable y = recompute([=] { return w * other; });
    other.set_requires_grad(frozen_at_first);
    EXPECT_TRUE(refuses([&] { y.backward(); }, {"other variables", "freeze"}));
    EXPECT_FALSE(other.grad().defined());
  }
  EXPECT_FALSE(w.grad().defined());
}

TEST(EngineErrors, AnOpKeepsItsOwnCopyOfItsName) {
  const Variable p = leaf_of({1});
  std::string name = "first";
  const Variable y = record(name.c_str(), kernels::clone(p.value()), {p}, [](const Tensor&, Sinks&) {});
  name[0] = 'w';
  EXPECT_TRUE(refuses([&] { y.grad(); }, {"'first'"}));
}

TEST(EngineErrors, ConcatDoesNotTurnIntegersIntoFloats) {
  const Tensor wide = Tensor::from_vector<int64_t>({16777217}), narrow = Tensor::from_vector<int32_t>({1});
  EXPECT_TRUE(refuses([&] { concat({wide, narrow}, 0); }, {"concat", "int64", "int32"}));
  EXPECT_EQ(concat({wide, wide}, 0).value().to_vector<int64_t>(), std::vector<int64_t>(2, 16777217));
}

TEST(EngineSinks, APassedTermAndAWrittenOneAddUpInEitherOrder) {
  for (const bool pass_first : {false, true}) {
    const Variable p = leaf_of({1});
    record("two terms", kernels::clone(p.value()), {p}, [=](const Tensor& dy, Sinks& grad) {
      if (!grad[0]) return;
      if (pass_first) grad.pass(0, dy);
      kernels::copy_into(grad[0], Tensor::full({1}, 10));
      if (!pass_first) grad.pass(0, dy);
    }).backward();
    EXPECT_EQ(p.grad().item(), 11);
  }
}

TEST(EngineHooks, RecomputeCallsEachHookOnceWithTiedAndFrozenParameters) {
  const Variable tied = leaf_of({2}), frozen = leaf_of({5});
  frozen.set_requires_grad(false);
  const Variable x = tied * 3, view = reshape(tied, {1});
  Values seen;
  const auto note = [&seen](const Tensor& g) { seen.push_back(g.item()); };
  for (const Variable& each : {tied, x, view}) each.on_grad(note);
  const Variable y = recompute([=] {
    const Variable inner = x * view;
    inner.on_grad(note);
    return inner * frozen * tied;
  });
  y.backward();
  EXPECT_EQ(seen, (Values{10, 60, 20, 180}));  // inner, view, x, tied
}

TEST(EngineModes, EachMicroBatchDrawsItsOwnNoise) {
  const auto noise = [](int64_t first_row) {
    const RandomScope scope({.seed = 7, .step = 1, .first_row = first_row});
    return std::pair(randn({4}).to_vector(), rand({4}).to_vector());
  };
  EXPECT_EQ(noise(2), noise(2));
  EXPECT_NE(noise(0).first, noise(2).first);
  EXPECT_NE(noise(0).second, noise(2).second);
}

TEST(EngineMemory, WhatATemporaryReturnsOutlivesIt) {
  const Variable p = leaf_of({1, 2});
  const int64_t before = memory_stats({}).live_bytes;
  const Tensor& value = (p * 2).value();
  const Shape& shape = (p * 3).shape();
  ASSERT_EQ(memory_stats({}).live_bytes - before, 8);
  EXPECT_EQ(value.to_vector(), (Values{2, 4}));
  EXPECT_EQ(shape, Shape{2});
}

TEST(EngineMemory, SavedTensorsAreFreedAsThePassGoes) {
  const Variable p = Variable::parameter(Tensor::zeros({1000}));
  const int64_t before = memory_stats({}).live_bytes;
  Variable x = p * 1;
  int64_t at_the_end = 0;
  x.on_grad([&](const Tensor&) { at_the_end = memory_stats({}).live_bytes - before; });
  for (int i = 0; i < 20; ++i) x = tanh(x);
  x = sum(x);
  EXPECT_GE(memory_stats({}).live_bytes - before, 20 * 4000);
  x.backward();
  EXPECT_LT(at_the_end, 2 * 4000);
}

TEST(EngineMemory, ALongChainOverflowsNoStack) {
  const Variable p = leaf_of({1});
  for (const bool run : {true, false}) {
    Variable x = p;
    for (int i = 0; i < 100000; ++i) {
      x = record("same", x.value(), {x}, [](const Tensor& dy, Sinks& grad) { grad.pass(0, dy); });
    }
    if (run) x.backward();
  }
  EXPECT_EQ(p.grad().item(), 1);
}

TEST(EngineErrors, RecomputeSeesWritesToWhatOnlyCastsAndConstantOpsRead) {
  const Variable w = leaf_of({1, 2});
  const Tensor mask = Tensor::from_vector({0, 1});
  for (const Tensor& overwritten : {w.value(), mask}) {
    for (const bool nested : {false, true}) {
      const auto segment = [=] { return sum(cast(w, DType::bf16) * exp(Variable(mask))); };
      const Variable y = nested ? recompute([=] { return recompute(segment); }) : recompute(segment);
      kernels::fill(overwritten, 3);
      EXPECT_TRUE(refuses([&] { y.backward(); }, {"recompute", "written in place"}));
    }
  }
}

TEST(Backward, AChainOfViewsMayBeLong) {
  const Variable p = leaf_of({1, 2});
  Variable view = p;
  for (int i = 0; i < 100'000; ++i) view = slice(view, 0, 0, 2);
  sum(view * 3).backward();
  EXPECT_EQ(p.grad().to_vector(), (Values{3, 3}));
}

TEST(Backward, PassesOnSeveralThreadsLoseNoTerm) {
  const Variable p = leaf_of({1}), q = leaf_of({1});
  const auto add_terms = [](const Variable& first, const Variable& second) {
    for (int i = 0; i < 20'000; ++i) (first + second).backward();
  };
  { const std::jthread one(add_terms, p, q), other(add_terms, q, p); }
  EXPECT_EQ(p.grad().item(), 40'000);
  EXPECT_EQ(q.grad().item(), 40'000);
}

TEST_P(Engine, CompoundAssignmentMakesANewVariable) {
  const Variable p = leaf_of({1, 2}, device());
  Variable y = p;
  y += p;
  y *= p;
  y -= 1;
  y /= 2;
  EXPECT_EQ(y.value().to_vector(), (Values{0.5, 3.5}));
  sum(y).backward();
  EXPECT_EQ(p.grad().to_vector(), (Values{2, 4}));
  EXPECT_EQ(p.value().to_vector(), (Values{1, 2}));
}

TEST_P(Engine, ANormNeedsNoGainAndOtherMissingArgumentsAreNamed) {
  const Variable x = leaf_of({1, -7}, device());
  const Variable y = rms_norm(x, {});
  EXPECT_LT(testing::relative_error(y.value(), std::vector{0.2, -1.4}), 1e-6);
  sum(y).backward();
  EXPECT_LT(testing::relative_error(x.grad(), std::vector{0.224, 0.032}), 1e-6);
  EXPECT_TRUE(refuses([&] { rms_norm({}, x); }, {"rms_norm: x is undefined"}));
  EXPECT_TRUE(refuses([&] { linear(x, {}); }, {"linear: the weight is undefined"}));
  EXPECT_TRUE(refuses([&] { x + Variable(); }, {"add: the second operand is undefined"}));
}

}  // namespace
}  // namespace wg
