// Masks, indices and the ops that select by them, at their edges. Expected values are PyTorch 2.10's, except
// where docs/library.md says that they differ.
#include <cmath>

#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/kernels/copy.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

using Numbers = std::vector<double>;

constexpr double kNan = NAN, kInf = HUGE_VAL;

/// As text, in which NaN equals NaN.
std::string spelled(const Numbers& values) {
  std::string text;
  for (const double value : values) text += std::isnan(value) ? "nan " : fmt::format("{} ", value + 0.0);
  return text;
}

#define EXPECT_VALUES(x, ...) \
  EXPECT_EQ(spelled(Variable(x).value().to_vector<double>()), spelled({__VA_ARGS__}))
#define EXPECT_OP_REFUSAL(call, ...) EXPECT_TRUE(testing::refuses([&] { call; }, {__VA_ARGS__}))

Tensor row_of(const Numbers& values, DType dtype, Device device = {}) {
  return Tensor::from_vector(values, {std::ssize(values)}, dtype, device);
}

Tensor gradient_of_sum(const Tensor& x, const std::function<Variable(const Variable&)>& f) {
  const Variable leaf = Variable::parameter(x);
  sum(f(leaf)).backward();
  return leaf.grad();
}

WG_DEVICE_SUITE(Selection);

TEST_P(Selection, ClampKeepsTheGradientAtItsBounds) {
  const Tensor x = row_of({-2, -1, 0, 1, 2, kNan, kInf}, DType::fp32, device());
  const auto gradient = [&](std::optional<double> low, std::optional<double> high) {
    return gradient_of_sum(x, [&](const Variable& v) { return clamp(v, low, high); });
  };
  EXPECT_VALUES(clamp(x, -1, 1), -1, -1, 0, 1, 1, kNan, 1);
  EXPECT_VALUES(gradient(-1, 1), 0, 1, 1, 1, 0, 0, 0);
  EXPECT_VALUES(clamp(x, 0), 0, 0, 0, 1, 2, kNan, kInf);
  EXPECT_VALUES(gradient(0, {}), 0, 0, 1, 1, 1, 0, 1);
  EXPECT_VALUES(clamp(x, 1, -1), -1, -1, -1, -1, -1, kNan, -1);
  EXPECT_VALUES(gradient(1, -1), 0, 0, 0, 0, 0, 0, 0);
  EXPECT_VALUES(clamp(x.slice(0, 0, 2), kNan, 1), kNan, kNan);
  // In bf16, 0.1 is a little more than 0.1.
  EXPECT_VALUES(gradient_of_sum(row_of({0.1, 0.2}, DType::bf16, device()),
                                [](const Variable& v) { return clamp(v, {}, 0.1); }),
                1, 0);
}

TEST_P(Selection, MaxSharesItsGradientOnlyOverAllElements) {
  const Tensor ties = row_of({1, 3, 3, 3, 2, 3}, DType::bf16, device());
  const Tensor nans = row_of({3, kNan, kInf, kNan}, DType::fp32, device());
  const auto over_all = [](const Variable& v) { return max(v); };
  const auto along = [](const Variable& v) { return max(v, 0).values; };
  EXPECT_EQ(describe(max(ties).value()), describe(ties.select(0, 0)));
  EXPECT_VALUES(max(nans), kNan);
  EXPECT_VALUES(gradient_of_sum(ties, over_all), 0, 0.25, 0.25, 0.25, 0, 0.25);
  EXPECT_VALUES(gradient_of_sum(nans, over_all), 0, 0.5, 0, 0.5);
  EXPECT_VALUES(gradient_of_sum(ties, along), 0, 1, 0, 0, 0, 0);
  EXPECT_VALUES(gradient_of_sum(nans, along), 0, 1, 0, 0);
}

TEST_P(Selection, NanIsLargestAndTheFirstOfEqualsWins) {
  const Tensor x = row_of({1, kNan, -kInf, kInf, -kNan, 0}, DType::fp32, device());
  EXPECT_VALUES(topk(x, 6).values, kNan, kNan, kInf, 1, 0, -kInf);
  EXPECT_VALUES(topk(x, 6).indices, 1, 4, 3, 0, 5, 2);
  EXPECT_VALUES(topk(x, 6, 0, false).indices, 2, 5, 0, 3, 1, 4);
  EXPECT_VALUES(argmax(row_of({-0.0, 0}, DType::fp16, device())), 0);
  const Tensor matrix = x.view({2, 3});
  EXPECT_VALUES(argmax(matrix.t()), 2);
  EXPECT_EQ(argmax(matrix).shape(), Shape());
  EXPECT_EQ(argmax(matrix, 0).shape(), Shape{3});
  EXPECT_EQ(max(matrix, -2, true).indices.shape(), (Shape{1, 3}));
}

TEST_P(Selection, MinFindsNanAndSortingKeepsTheOrderOfEquals) {
  const Tensor ties = row_of({2, 1, 3, 1}, DType::bf16, device());
  const Tensor nans = row_of({3, -kInf, kNan, 0}, DType::fp32, device());
  EXPECT_VALUES(min(ties), 1);
  EXPECT_VALUES(min(nans), kNan);
  EXPECT_VALUES(min(nans.view({2, 2}), 1).values, -kInf, kNan);
  EXPECT_VALUES(argmin(ties), 1);
  EXPECT_VALUES(argmin(nans.view({2, 2}), 0), 1, 0);
  EXPECT_VALUES(argmin(row_of({5, -2147483648.0, 0}, DType::int32, device())), 1);
  EXPECT_VALUES(gradient_of_sum(ties, [](const Variable& v) { return min(v); }), 0, 0.5, 0, 0.5);
  EXPECT_VALUES(gradient_of_sum(ties, [](const Variable& v) { return min(v, 0).values; }), 0, 1, 0, 0);
  EXPECT_VALUES(argsort(ties), 1, 3, 0, 2);
  EXPECT_VALUES(argsort(ties, 0, true), 2, 0, 1, 3);
  EXPECT_VALUES(argsort(nans), 1, 3, 0, 2);
  EXPECT_VALUES(bincount(row_of({3, 0, 3, 1}, DType::int32, device()).view({2, 2}), 5), 1, 1, 0, 2, 0);
  EXPECT_OP_REFUSAL(bincount(row_of({5}, DType::int32), 5), "5");
}

TEST_P(Selection, ComparisonsRoundOnlyANumberBesideAFloat) {
  const Tensor x = row_of({0, 0.1, 1, kNan}, DType::bf16, device());
  EXPECT_VALUES(eq(x, 0.1), 0, 1, 0, 0);
  EXPECT_VALUES(ne(x, 0.1), 1, 0, 1, 1);
  EXPECT_VALUES(lt(x, 0.1), 1, 0, 0, 0);
  EXPECT_VALUES(le(x, 0.1), 1, 1, 0, 0);
  EXPECT_VALUES(gt(x, 0.1), 0, 0, 1, 0);
  EXPECT_VALUES(ge(x, 0.1), 0, 1, 1, 0);
  EXPECT_VALUES(lt(0.1, x), 0, 0, 1, 0);
  EXPECT_VALUES(eq(x, row_of({0.1}, DType::fp32, device())), 0, 0, 0, 0);
  const Tensor ids = row_of({1, 16777216, 16777217}, DType::int32, device());
  EXPECT_VALUES(eq(ids, 16777217), 0, 0, 1);
  EXPECT_VALUES(lt(ids, 1.5), 1, 0, 0);
}

TEST_P(Selection, IntegersStayExact) {
  const Variable ids = row_of({16777217, -3, 16777219}, DType::int32, device());
  const Variable places = arange(3, DType::int32, device());
  EXPECT_VALUES(ids * 3 + places - 1, 50331650, -9, 50331658);
  EXPECT_VALUES(2 - ids * places - -ids, 16777219, 2, -16777217);
  EXPECT_VALUES(maximum(ids, places) - minimum(ids, places), 16777217, 4, 16777217);
  EXPECT_VALUES(cumsum(ids, 0), 16777217, 16777214, 33554433);
  EXPECT_VALUES(cumsum(gt(ids, 0), 0), 1, 1, 2);
  EXPECT_VALUES(where(gt(places, 0), ids, 16777221), 16777221, -3, 16777219);
  EXPECT_VALUES(clamp(ids, 0, 16777217), 16777217, 0, 16777217);
  EXPECT_VALUES(index_select(ids, 0, 2 - places), 16777219, -3, 16777217);
  EXPECT_VALUES(max(ids), 16777219);
  EXPECT_VALUES(cast(cast(places, DType::bf16) * 1.5F, DType::int32), 0, 1, 3);
}

TEST_P(Selection, WhereAndLogSigmoidMakeNoNanOfTheirOwn) {
  const Tensor x = row_of({1, kNan}, DType::bf16, device());
  const auto finite = [](const Variable& v) { return where(eq(v, v), v, 0); };
  EXPECT_EQ(finite(x).dtype(), DType::bf16);
  EXPECT_VALUES(finite(x), 1, 0);
  EXPECT_VALUES(gradient_of_sum(x, finite), 1, 0);
  EXPECT_VALUES(where(eq(x, 1), 0, -kInf), 0, -kInf);
  const Tensor far = row_of({-kInf, -200, 200, kInf, kNan}, DType::fp32, device());
  EXPECT_VALUES(log_sigmoid(far), -kInf, -200, 0, 0, kNan);
  EXPECT_VALUES(gradient_of_sum(far, [](const Variable& v) { return log_sigmoid(v); }), 1, 1, 0, 0, kNan);
  EXPECT_NEAR(log_sigmoid(row_of({50}, DType::fp32, device())).item(), -1.92875e-22, 1e-27);
}

TEST_P(Selection, AnIndexOutOfRangeIsRefusedOrShows) {
  const Tensor x = row_of({1, 2, 3, 4}, DType::bf16, device()).view({2, 2});
  for (const double bad : {-1, 2, INT32_MIN, INT32_MAX}) {
    const Tensor index = row_of({bad, 1}, DType::int32, device());
    if (device().is_cpu()) {
      EXPECT_OP_REFUSAL(gather(x, 1, index.view({2, 1})), "gather", "element 0", "[0, 2)");
      EXPECT_OP_REFUSAL(index_select(x, 0, index), "index_select", "element 0", "[0, 2)");
      EXPECT_OP_REFUSAL(index_add(x, 1, index, x), "index_add", "element 0", "[0, 2)");
    } else {
      EXPECT_VALUES(gather(x, 1, index.view({2, 1})), kNan, 4);
      EXPECT_VALUES(index_select(x, 0, index), kNan, kNan, 3, 4);
      EXPECT_VALUES(index_select(cast(x, DType::int32), 1, index), -1, 2, -1, 4);
      EXPECT_VALUES(index_add(x, 1, index, x), kNan, kNan, kNan, kNan);
    }
  }
}

TEST(SelectionRefusal, NamesTheOpAndWhatItGot) {
  const Variable x = Tensor::zeros({2, 3}), ids = arange(3), mask = eq(x, 0), none;
  const Variable wide = Tensor::zeros({3}, DType::int64);
  EXPECT_OP_REFUSAL(gather(x, 2, ids), "gather", "dimension 2", "[2, 3]");
  EXPECT_OP_REFUSAL(gather(x, 1, ids), "gather", "int32[3]", "[2, 3]");
  EXPECT_OP_REFUSAL(gather(x, 1, reshape(ids, {3, 1})), "gather", "[3, 1]", "[2, 3]");
  EXPECT_OP_REFUSAL(gather(x, 1, x), "gather", "int32", "fp32");
  EXPECT_OP_REFUSAL(index_select(x, 1, wide), "index_select", "int32", "int64");
  EXPECT_OP_REFUSAL(index_select(x, 1, reshape(ids, {1, 3})), "index_select", "one dimension", "[1, 3]");
  EXPECT_OP_REFUSAL(index_select(x, 1, none), "index_select", "undefined");
  EXPECT_OP_REFUSAL(index_add(x, 1, ids, transpose(x)), "index_add", "[3, 2]", "[2, 3]");
  EXPECT_OP_REFUSAL(index_add(ids, 0, ids, ids), "index_add", "int32");
  EXPECT_OP_REFUSAL(index_add(x, 1, ids, mask), "index_add", "uint8");
  EXPECT_OP_REFUSAL(topk(x, 4), "topk", "4 of the 3", "[2, 3]");
  EXPECT_OP_REFUSAL(topk(x, -1), "topk", "-1");
  EXPECT_OP_REFUSAL(topk(wide, 1), "topk", "int64");
  EXPECT_OP_REFUSAL(max(Tensor::zeros({0})), "max", "[0]");
  EXPECT_OP_REFUSAL(max(x, -3), "max", "dimension -3");
  EXPECT_OP_REFUSAL(argmax(none), "argmax", "undefined");
  EXPECT_OP_REFUSAL(argmax(Tensor::zeros({1}).expand({int64_t{1} << 31}), 0), "argmax", "int32");
  EXPECT_OP_REFUSAL(cumsum(x, 2), "cumsum", "dimension 2");
  EXPECT_OP_REFUSAL(cumsum(wide, 0), "cumsum", "int64");
  EXPECT_OP_REFUSAL(eq(x, transpose(x)), "eq", "[2, 3]", "[3, 2]");
  EXPECT_OP_REFUSAL(lt(wide, 1), "lt", "int64");
  EXPECT_OP_REFUSAL(ge(1, 2), "ge", "tensor");
  EXPECT_OP_REFUSAL(ne(x, none), "ne", "undefined");
  EXPECT_OP_REFUSAL(where(x, x, 0), "where", "uint8", "fp32");
  EXPECT_OP_REFUSAL(where(mask, x, ids), "where", "fp32", "int32");
  EXPECT_OP_REFUSAL(where(mask, ids, 0.5), "where", "int32", "0.5");
  EXPECT_OP_REFUSAL(where(mask, none, 0), "where", "undefined");
  EXPECT_OP_REFUSAL(clamp(x, {}), "clamp", "bound");
  EXPECT_OP_REFUSAL(clamp(ids, 0, 0x1p31), "clamp", "int32", "2147483648");
  EXPECT_OP_REFUSAL(log_sigmoid(ids), "int32");
  EXPECT_OP_REFUSAL(arange(-1), "arange", "-1");
  EXPECT_OP_REFUSAL(arange(257, DType::uint8), "arange", "uint8", "256");
  EXPECT_OP_REFUSAL(ids * 0.5F, "int32", "whole", "0.5");
  EXPECT_OP_REFUSAL(ids + 16777217, "int32", "2^24");
  EXPECT_OP_REFUSAL(ids / ids, "int32");
  EXPECT_OP_REFUSAL(x * mask, "uint8");
  EXPECT_OP_REFUSAL(mask + mask, "uint8");
}

TEST(SelectionRefusal, AnOperandWrittenBeforeTheBackwardPass) {
  const Variable w = Variable::parameter(Tensor::zeros({3}));
  const Tensor ids = arange(3);
  const Variable direct = sum(index_select(w, 0, ids));
  const Variable recomputed = sum(recompute([=] { return where(eq(ids, 1), w, 0); }));
  kernels::fill(ids, 1);
  EXPECT_OP_REFUSAL(direct.backward(), "index_select", "written");
  EXPECT_OP_REFUSAL(recomputed.backward(), "written");
}

}  // namespace
}  // namespace wg
