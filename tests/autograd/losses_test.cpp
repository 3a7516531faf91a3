#include <cmath>

#include <widegrad/autograd/gradcheck.h>
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/copy.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

using testing::random_tensor;
using testing::refuses;
using testing::relative_error;
using Values = std::vector<float>;

WG_DEVICE_SUITE(Losses);

TEST_P(Losses, PaddedClassesTakeNoPart) {
  const Variable logits = Variable::parameter(Tensor::zeros({2, 128}, DType::bf16, device()));
  const Variable loss =
      cross_entropy(slice(logits, 1, 0, 65), Tensor::from_vector<int32_t>({3, 64}).to(device()));
  EXPECT_NEAR(loss.item(), 4.174387, 1e-6);
  loss.backward();
  EXPECT_EQ(logits.grad().slice(1, 65, 128).to_vector(), Values(126, 0));
  EXPECT_NEAR(logits.grad().to_vector()[0], 0.5 / 65, 1e-8);
}

TEST_P(Losses, MeanCountsOnlyKeptTargetsAndIsZeroWithoutAny) {
  const Variable logits = Variable::parameter(Tensor::zeros({3, 4}, DType::fp32, device()));
  const auto targets = [](const std::vector<int32_t>& ids) { return Tensor::from_vector(ids).to(device()); };
  EXPECT_NEAR(cross_entropy(logits, targets({0, kIgnoreTarget, 3})).item(), std::log(4.0), 1e-6);
  EXPECT_NEAR(cross_entropy(logits, targets({0, kIgnoreTarget, 3}), Reduction::sum).item(), std::log(16.0),
              1e-6);
  const Variable nothing = cross_entropy(logits, targets({kIgnoreTarget, -1, kIgnoreTarget}));
  nothing.backward();
  EXPECT_EQ(nothing.item(), 0);
  EXPECT_EQ(logits.grad().to_vector(), Values(12, 0));
}

/// Equal to 1e-6, where NaN equals NaN.
::testing::AssertionResult holds(const Tensor& got, const Values& expected) {
  const auto same = [](float a, float b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) < 1e-6;
  };
  if (std::ranges::equal(got.to_vector(), expected, same)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << got << " is not " << ::testing::PrintToString(expected);
}

// The expected values are PyTorch's, with 0.5 for each upstream gradient.
TEST_P(Losses, LogSoftmaxAndLogsumexpTreatExtremeRowsAsPyTorchDoes) {
  constexpr float kInf = INFINITY, kNan = NAN;
  const Values nans = {kNan, kNan};
  const struct {
    Values x, y, dx;
    float log_sum;
    Values dx_of_sum;
  } rows[] = {
      {{0, 120}, {-120, 0}, {0.5, -0.5}, 120, {0, 0.5}},
      {{3e38F, -3e38F}, {0, -kInf}, {-0.5, 0.5}, 3e38F, {0.5, 0}},
      {{-kInf, 1, 2},
       {-kInf, -1.3132616F, -0.3132617F},
       {0.5, 0.0965879F, -0.5965879F},
       2.3132617F,
       {0, 0.1344707F, 0.3655293F}},
      {{-kInf, -kInf}, nans, nans, -kInf, nans},
      {{kInf, 1}, nans, nans, kInf, {kNan, 0}},
      {{kInf, -kInf}, nans, nans, kInf, {kNan, 0}},
      {{kNan, 1}, nans, nans, kNan, nans},
      {{kInf, kNan}, nans, nans, kNan, nans},
      {{}, {}, {}, -kInf, {}},
  };
  for (const auto& row : rows) {
    SCOPED_TRACE(::testing::PrintToString(row.x));
    const Variable x = Variable::parameter(Tensor::from_vector(row.x).to(device()));
    const Variable y = log_softmax(x), log_sum = logsumexp(x, 0);
    EXPECT_TRUE(holds(y.value(), row.y));
    EXPECT_TRUE(holds(log_sum.value(), {row.log_sum}));
    y.backward(Tensor::full(x.shape(), 0.5, DType::fp32, device()));
    EXPECT_TRUE(holds(x.grad(), row.dx));
    x.zero_grad();
    log_sum.backward(Tensor::full({}, 0.5, DType::fp32, device()));
    EXPECT_TRUE(holds(x.grad(), row.dx_of_sum));
  }
}

// These values are PyTorch's too.
TEST_P(Losses, ASoftCapMakesInfiniteLogitsFiniteAndKeepsANan) {
  const Tensor target = Tensor::from_vector<int32_t>({1}).to(device());
  const auto row = [](const Values& values) { return Tensor::from_vector(values, {1, 4}).to(device()); };
  const Variable logits = Variable::parameter(row({-INFINITY, 1, INFINITY, 200}));
  const Variable loss = cross_entropy(logits, target, Reduction::sum, {.soft_cap = 30});
  loss.backward();
  EXPECT_NEAR(loss.item(), 29.6935, 1e-4);
  EXPECT_TRUE(holds(logits.grad(), {0, -0.9988897F, 0, 3.2185e-6F}));
  EXPECT_TRUE(
      holds(cross_entropy(row({0, 1, NAN, 2}), target, Reduction::sum, {.soft_cap = 30}).value(), {NAN}));
}

TEST_P(Losses, LogSoftmaxAndLogsumexpTakeAnyDimension) {
  const Variable x = random_tensor({2, 3, 4, 5}, DType::fp32, device(), 1);
  for (const int dim : {0, 1, -2, -1}) {
    const Variable expected = log(sum(exp(x), dim, true));
    EXPECT_EQ(logsumexp(x, dim, true).shape(), expected.shape());
    EXPECT_EQ(logsumexp(x, dim).shape(), x.shape().without(dim));
    EXPECT_LT(relative_error(logsumexp(x, dim).value(), expected.value()), 1e-6);
    EXPECT_LT(relative_error(log_softmax(x, dim).value(), (x - expected).value()), 1e-6);
  }
}

TEST_P(Losses, PassGradcheck) {
  using Inputs = const std::vector<Variable>&;
  const Tensor targets = Tensor::from_vector<int32_t>({4, 0, kIgnoreTarget, 10, 7, 4}, {2, 3}).to(device());
  constexpr LogitOptions kOptions = {.soft_cap = 2, .z_loss = 0.1F};
  const std::vector<Shape> logits = {{2, 3, 11}}, head = {{2, 3, 4}, {11, 4}};
  const std::pair<std::vector<Shape>, std::function<Variable(Inputs)>> ops[] = {
      {logits, [](Inputs x) { return log_softmax(x[0]); }},
      {logits, [](Inputs x) { return log_softmax(x[0], 0); }},
      {logits, [](Inputs x) { return logsumexp(x[0], -1, true); }},
      {logits, [](Inputs x) { return logsumexp(x[0], 0) + logsumexp(transpose(x[0], 0, 1), 1); }},
      {logits, [&](Inputs x) { return cross_entropy(x[0], targets, Reduction::none); }},
      {logits, [&](Inputs x) { return cross_entropy(x[0], targets, Reduction::mean, kOptions); }},
      {head, [&](Inputs x) { return linear_cross_entropy(x[0], x[1], targets, Reduction::none, kOptions); }},
      {head, [&](Inputs x) { return linear_cross_entropy(x[0], x[1], targets, Reduction::sum, kOptions); }},
      {head, [&](Inputs x) { return linear_log_probs(x[0], x[1], targets, 2); }},
      {head, [&](Inputs x) { return (linear_cross_entropy(x[0], x[1], targets) - 0.5F * sum(x[0])) / 3; }},
  };
  for (const auto& op : ops) {
    std::vector<Tensor> inputs;
    inputs.reserve(op.first.size());
    for (const Shape& shape : op.first)
      inputs.push_back(random_tensor(shape, DType::fp32, device(), inputs.size()));
    const GradcheckResult result = gradcheck(op.second, inputs, {.max_elements = device().is_cpu() ? 96 : 4});
    EXPECT_TRUE(result) << "op " << &op - ops << ": " << result.message;
  }
}

TEST_P(Losses, Bf16LogitsGetTheGradientOfTheirFp32Copy) {
  const Tensor targets = Tensor::from_vector<int32_t>({4, 0, kIgnoreTarget, 10}).to(device());
  const Tensor values = random_tensor({4, 11}, DType::bf16, device(), 1);
  const std::function<Variable(const Variable&)> ops[] = {
      [](const Variable& x) { return log_softmax(x); },
      [](const Variable& x) { return log_softmax(x, 0); },
      [](const Variable& x) { return logsumexp(x, 0); },
      [&](const Variable& x) {
        return cross_entropy(x, targets, Reduction::none, {2, 0.1F});
      },
  };
  for (const auto& op : ops) {
    const Variable narrow = Variable::parameter(values),
                   wide = Variable::parameter(kernels::cast(values, DType::fp32));
    const Tensor dy = random_tensor(op(wide).shape(), DType::bf16, device(), 2);
    for (const Variable& x : {narrow, wide}) op(x).backward(dy);
    EXPECT_LT(relative_error(narrow.grad(), wide.grad()), 1e-6) << "op " << &op - ops;
  }
}

TEST_P(Losses, ABf16HeadAddsUpItsGradientInFp32) {
  const Tensor targets = Tensor::from_vector<int32_t>({4, 0, kIgnoreTarget, 10}).to(device());
  const Tensor x = random_tensor({4, 8}, DType::bf16, device(), 1);
  const Variable w = Variable::parameter(random_tensor({11, 8}, DType::bf16, device(), 2));
  const auto pass = [&] {
    linear_log_probs(x, w, targets, 5).backward(random_tensor({4}, DType::fp32, device(), 3));
  };
  pass();
  const Tensor once = kernels::clone(w.grad());
  EXPECT_GT(relative_error(kernels::cast(once, DType::bf16), once), 1e-4) << "it has been through bf16";
  for (int i = 1; i < 7; ++i) pass();
  EXPECT_LT(relative_error(w.grad(), (Variable(once) * 7).value()), 1e-6);
}

TEST_P(Losses, PerTokenResultsAreShapedLikeTheTargets) {
  const Tensor targets =
      Tensor::from_vector<int32_t>({0, -1, 3, 2, kIgnoreTarget, 1}, {3, 2}).to(device()).t();
  const Variable x = Tensor::zeros({2, 3, 5}, DType::bf16, device()),
                 w = Tensor::zeros({4, 5}, DType::bf16, device());
  const float each = std::log(4.0F);
  for (const Variable& losses :
       {cross_entropy(linear(x, w), targets, Reduction::none),
        linear_cross_entropy(x, w, targets, Reduction::none), -linear_log_probs(x, w, targets)}) {
    EXPECT_EQ(losses.shape(), targets.shape());
    EXPECT_EQ(losses.dtype(), DType::fp32);
    EXPECT_TRUE(holds(losses.value(), {each, each, 0, 0, each, each}));
  }
  const Variable none = Variable::parameter(Tensor::zeros({0, 5}, DType::bf16, device()));
  const Variable empty = linear_log_probs(none, w, Tensor::zeros({0}, DType::int32, device()));
  EXPECT_EQ(empty.shape(), Shape{0});
  sum(empty).backward();
}

/// A weight per token, a soft cap and a z-loss, against the same loss from general ops.
void expect_options_match(int64_t rows, int64_t classes, int64_t width, Device device) {
  std::vector<int32_t> ids(rows), safe_ids(rows);
  Values kept(rows);
  for (int64_t i = 0; i < rows; ++i) {
    safe_ids[i] = static_cast<int32_t>(i * 7 % classes);
    ids[i] = i % 5 == 2 ? kIgnoreTarget : safe_ids[i];
    kept[i] = ids[i] < 0 ? 0 : 1;
  }
  const Variable x = Variable::parameter(random_tensor({rows, width}, DType::fp32, device, 1));
  const Variable w = Variable::parameter(random_tensor({classes, width}, DType::fp32, device, 2));
  const Tensor weights = random_tensor({rows}, DType::fp32, device, 3);

  const Variable logits = 4 * tanh(linear(x, w) / 4), log_sums = logsumexp(logits, -1);
  const Variable chosen = 4 * tanh(sum(x * embedding(w, Tensor::from_vector(safe_ids).to(device)), -1) / 4);
  const Variable plain =
      (log_sums - chosen + 0.1F * log_sums * log_sums) * Tensor::from_vector(kept).to(device);
  plain.backward(weights);
  const Tensor dx = x.grad(), dw = w.grad();
  x.zero_grad();
  w.zero_grad();
  const Variable fused =
      linear_cross_entropy(x, w, Tensor::from_vector(ids).to(device), Reduction::none, {4, 0.1F});
  fused.backward(weights);
  EXPECT_LT(relative_error(fused.value(), plain.value()), 1e-5);
  EXPECT_LT(relative_error(x.grad(), dx), 1e-5);
  EXPECT_LT(relative_error(w.grad(), dw), 1e-5);
}

void expect_fused_head_matches(int64_t rows, int64_t classes, int64_t width, Device device) {
  std::vector<int32_t> ids(rows);
  for (int64_t i = 0; i < rows; ++i)
    ids[i] = i % 5 == 2 ? kIgnoreTarget : static_cast<int32_t>(classes - 1 - i * 7 % classes);
  const Tensor targets = Tensor::from_vector(ids).to(device);
  const Variable x = Variable::parameter(random_tensor({rows, width}, DType::fp32, device, 1));
  const Variable w = Variable::parameter(random_tensor({classes, width}, DType::fp32, device, 2));
  const Variable plain = cross_entropy(linear(x, w), targets);
  plain.backward();
  const Tensor dx = x.grad(), dw = w.grad();
  for (const bool read_first : {false, true}) {
    x.zero_grad();
    w.zero_grad();
    const Variable fused = linear_cross_entropy(x, w, targets);
    if (read_first) fused.item();
    fused.backward();
    EXPECT_NEAR(fused.item(), plain.item(), 1e-5);
    EXPECT_LT(relative_error(x.grad(), dx), 1e-5);
    EXPECT_LT(relative_error(w.grad(), dw), 1e-5);
  }
}

TEST_P(Losses, TheFusedHeadEqualsItsParts) {
  expect_fused_head_matches(9, 65, 12, device());
  expect_fused_head_matches(9, 16, 12, device());
  expect_options_match(9, 65, 12, device());
}

TEST(FusedHead, SpansSeveralChunks) {
  ASSERT_LT(detail::loss_chunk_rows(700, 50257, {}), 700);
  expect_fused_head_matches(700, 50257, 2, {});
}

TEST(FusedHead, GivesEachChunkItsOwnTokensWeightsAndHoldsOneChunk) {
  constexpr int64_t kRows = 700, kClasses = 50257;
  const Tensor targets = Tensor::full({kRows}, 5, DType::int32),
               weights = random_tensor({kRows}, DType::fp32, {}, 3);
  const Variable x = Variable::parameter(random_tensor({kRows, 2}, DType::fp32, {}, 1));
  const Variable w = random_tensor({kClasses, 2}, DType::fp32, {}, 2);
  reset_peak_memory({});
  const int64_t before = memory_stats({}).live_bytes;
  const Variable log_probs = linear_log_probs(x, w, targets, 4);
  log_probs.backward(weights);
  EXPECT_LT(memory_stats({}).peak_bytes - before, kRows * kClasses * 4 * 2 / 3);

  const auto last = [](const Tensor& all) { return all.slice(0, kRows - 8, kRows); };
  const Variable few = Variable::parameter(last(x.value()));
  const Variable expected = slice(log_softmax(4 * tanh(linear(few, w) / 4)), 1, 5, 6);
  expected.backward(last(weights).view({8, 1}));
  EXPECT_LT(relative_error(last(log_probs.value()), expected.value()), 1e-5);
  EXPECT_LT(relative_error(last(x.grad()), few.grad()), 1e-5);
}

TEST(LogitLosses, RefuseBadArguments) {
  const Variable x = Variable::parameter(Tensor::zeros({1, 2})), w = Tensor::zeros({4, 2});
  const Tensor targets = Tensor::from_vector<int32_t>({1});
  for (const float bad : {-1.0F, INFINITY, NAN}) {
    EXPECT_TRUE(refuses([&] { cross_entropy(x, targets, Reduction::sum, {.soft_cap = bad}); },
                        {"cross_entropy", "soft_cap"}));
    EXPECT_TRUE(refuses([&] { linear_cross_entropy(x, w, targets, Reduction::sum, {.z_loss = bad}); },
                        {"linear_cross_entropy", "z_loss"}));
    EXPECT_TRUE(refuses([&] { linear_log_probs(x, w, targets, bad); }, {"linear_log_probs", "soft_cap"}));
  }
  EXPECT_TRUE(refuses([&] { linear_log_probs(x, w, Tensor::from_vector<int32_t>({4})); },
                      {"linear_log_probs", "outside [0, 4)"}));
  EXPECT_TRUE(refuses([&] { linear_log_probs(x, transpose(w), targets); }, {"linear_log_probs", "[2, 4]"}));
  EXPECT_TRUE(refuses([&] { log_softmax(x, 2); }, {"log_softmax", "[1, 2]", "dimension 2"}));
  EXPECT_TRUE(refuses([&] { logsumexp(x, -3); }, {"logsumexp", "[1, 2]", "dimension -3"}));
  EXPECT_TRUE(refuses([&] { log_softmax(targets); }, {"log_softmax", "int32"}));
  EXPECT_TRUE(refuses([&] { logsumexp(Variable(), 0); }, {"logsumexp", "undefined"}));
  const Tensor logits = x.value(), two = Tensor::zeros({2});
  EXPECT_TRUE(refuses(
      [&] {
        kernels::cross_entropy({logits, targets, {}, logits, two});
      },
      {"scale", "each of 1 rows"}));
  EXPECT_TRUE(refuses([&] { kernels::logsumexp_backward(logits, logits, logits); }, {"dy", "[1, 1]"}));
  EXPECT_TRUE(refuses([&] { kernels::log_softmax_backward(two, logits, logits); }, {"dx", "[1, 2]"}));
}

TEST(FusedHead, RefusesBadInputsInTheForwardPass) {
  const Variable w = Variable::parameter(Tensor::zeros({4, 2}));
  const auto loss = [&](DType dtype, int32_t target) {
    linear_cross_entropy(Tensor::zeros({1, 2}, dtype), w, Tensor::from_vector<int32_t>({target}));
  };
  EXPECT_TRUE(refuses([&] { loss(DType::fp32, 4); }, {"linear_cross_entropy", "outside [0, 4)"}));
  EXPECT_TRUE(refuses([&] { loss(DType::int32, 1); }, {"linear_cross_entropy", "int32"}));
}

TEST(FusedHead, RefusesAReadAfterItsInputsChanged) {
  const Variable w = Variable::parameter(Tensor::zeros({4, 2}));
  const Variable loss = linear_cross_entropy(Tensor::zeros({1, 2}), w, Tensor::from_vector<int32_t>({1}));
  kernels::fill(w.value(), 1);
  EXPECT_TRUE(refuses([&] { loss.item(); }, {"changed before the result was read"}));
  EXPECT_TRUE(refuses([&] { loss.item(); }, {"changed before the result was read"}));
}

}  // namespace
}  // namespace wg
