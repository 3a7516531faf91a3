// The gradient contract: a bf16 parameter's fp32 gradient is never rounded to bf16 on its way there.
#include <cmath>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/allocator.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

using testing::random_tensor;
using testing::relative_error;

/// sum (+)= dy^T x in fp64, for dy [rows, out] and x [rows, in].
void add_weight_gradient(std::vector<double>& sum, const Tensor& dy, const Tensor& x) {
  const auto left = dy.to_vector<double>(), right = x.to_vector<double>();
  const int64_t rows = x.size(0), out = dy.size(1), in = x.size(1);
  sum.resize(out * in);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t o = 0; o < out; ++o) {
      for (int64_t i = 0; i < in; ++i) sum[o * in + i] += left[r * out + o] * right[r * in + i];
    }
  }
}

WG_DEVICE_SUITE(WideGradient);

TEST_P(WideGradient, ALinearLayerStaysExactOver512Accumulations) {
  const auto error = [](DType grad_dtype) {
    const Variable w = Variable::parameter(random_tensor({12, 20}, DType::bf16, device(), 0), grad_dtype);
    const Variable b = Variable::parameter(random_tensor({12}, DType::bf16, device(), 1), grad_dtype);
    std::vector<double> dw, db;
    for (uint64_t i = 1; i <= 512; ++i) {
      const Tensor x = random_tensor({7, 20}, DType::bf16, device(), 2 * i);
      const Tensor dy = random_tensor({7, 12}, DType::bf16, device(), 2 * i + 1);
      linear(x, w, b).backward(dy);
      add_weight_gradient(dw, dy, x);
      add_weight_gradient(db, dy, Tensor::full({7, 1}, 1));
    }
    EXPECT_EQ(w.grad().dtype(), grad_dtype);
    return std::max(relative_error(w.grad(), dw), relative_error(b.grad(), db));
  };
  const double wide = error(DType::fp32);
  RecordProperty("error", fmt::format("{:.2g}", wide));
  EXPECT_LT(wide, 1e-5);
  EXPECT_GT(error(DType::bf16), 1e-2);
}

TEST_P(WideGradient, OnesAddUpTo1024WhereBf16StallsAt256) {
  for (const auto& [grad_dtype, expected] : {std::pair(DType::fp32, 1024), std::pair(DType::bf16, 256)}) {
    const Variable p = Variable::parameter(Tensor::full({1}, 1, DType::bf16, device()), grad_dtype);
    for (int i = 0; i < 1024; ++i) sum(p).backward();
    EXPECT_EQ(p.grad().item(), expected);
  }
  const Variable table = Variable::parameter(Tensor::zeros({3, 1}, DType::bf16, device()));
  sum(embedding(table, Tensor::full({1025}, 1, DType::int32, device()))).backward();
  EXPECT_EQ(table.grad().to_vector(), (std::vector<float>{0, 1025, 0}));
}

TEST_P(WideGradient, ViewsCastsAndCopiesOfAParameterPassItThrough) {
  const Tensor x = random_tensor({9, 6}, DType::bf16, device(), 1);
  const Tensor dy = random_tensor({9, 4}, DType::bf16, device(), 2);
  std::vector<double> expected;
  add_weight_gradient(expected, dy, x);
  const std::function<Variable(const Variable&)> routes[] = {
      [&](const Variable& w) { return matmul(x, transpose(w)); },
      [&](const Variable& w) {
        return linear(x, reshape(reshape(w, {24}), {4, 6}));
      },
      [&](const Variable& w) {
        return matmul(x, reshape(reshape(transpose(w), {24}), {6, 4}));
      },
      [&](const Variable& w) { return linear(x, cast(cast(w, DType::fp32), DType::bf16)); },
      [&](const Variable& w) {
        return matmul(x, reshape(cast(cast(transpose(w), DType::fp32), DType::bf16), {6, 4}));
      },
      [&](const Variable& w) {
        return linear(x, concat({slice(w, 1, 0, 1), slice(w, 1, 1, 6)}, 1));
      },
      [&](const Variable& w) {
        return concat({linear(x, slice(w, 0, 0, 3)), linear(x, slice(w, 0, 3, 4))}, 1);
      },
      [&](const Variable& w) {
        return sum(reshape(x, {9, 1, 6}) * w, -1);
      },
      [&](const Variable& w) {
        return sum(reshape(x, {9, 1, 6}) * expand(w, {9, 4, 6}), -1);
      },
  };
  for (const auto& route : routes) {
    const Variable w = Variable::parameter(random_tensor({4, 6}, DType::bf16, device(), 3));
    const Variable y = route(w);
    EXPECT_EQ(y.dtype(), DType::bf16);
    y.backward(dy);
    EXPECT_LT(relative_error(w.grad(), expected), 1e-6) << "route " << &route - routes;
  }
}

TEST_P(WideGradient, SelectionsOfAParameterPassItThrough) {
  // In w = {1, 2}, each route picks the 2, once or several times.
  const Tensor second = Tensor::full({1}, 1, DType::int32, device()), many = second.expand({301});
  const Tensor zero = Tensor::zeros({2}, DType::bf16, device());
  const std::function<Variable(const Variable&)> routes[] = {
      [&](const Variable& w) { return gather(w, 0, many); },
      [&](const Variable& w) { return index_select(w, 0, many); },
      [&](const Variable& w) { return slice(index_add(w, 0, second, zero.slice(0, 0, 1)), 0, 1, 2); },
      [&](const Variable& w) {
        return slice(index_add(zero, 0, arange(2, DType::int32, device()), w), 0, 1, 2);
      },
      [&](const Variable& w) { return where(eq(many, 1), slice(w, 0, 1, 2), 0); },
      [&](const Variable& w) { return slice(clamp(w, 0, 3), 0, 1, 2); },
      [&](const Variable& w) { return max(w); },
      [&](const Variable& w) { return max(w, 0).values; },
      [&](const Variable& w) { return topk(w, 1).values; },
      [&](const Variable& w) {
        return index_select(topk(clamp(where(gt(w, 0), w, 0), 0), 2, 0, false).values, 0, many);
      },
  };
  // What follows a route gives each of its elements the gradient 257, which bf16 cannot hold.
  const Tensor ones = Tensor::full({257, 1}, 1, DType::bf16, device());
  for (const auto& route : routes) {
    const Variable w = Variable::parameter(Tensor::from_vector<float>({1, 2}, {2}, DType::bf16, device()));
    const Variable y = route(w);
    EXPECT_EQ(y.dtype(), DType::bf16);
    sum(y * ones).backward();
    EXPECT_EQ(w.grad().to_vector(), (std::vector<float>{0, 257.0F * y.numel()}))
        << "route " << &route - routes;
  }
  const Variable hidden = linear(zero.view({1, 2}), Variable::parameter(zero.view({1, 2})));
  EXPECT_EQ(index_select(hidden, 0, Variable(many) - 1).grad_dtype(), DType::bf16);
}

TEST_P(WideGradient, CumsumAndLogSigmoidWriteToTheWideSink) {
  const Variable w = Variable::parameter(Tensor::full({301}, 1, DType::bf16, device()));
  sum(cumsum(w, 0)).backward();
  EXPECT_EQ(w.grad().to_vector()[0], 301);
  w.zero_grad();
  sum(log_sigmoid(w)).backward();
  EXPECT_LT(relative_error(w.grad(), std::vector(301, 1 / (1 + std::exp(1.0)))), 1e-6);
}

TEST_P(WideGradient, NeedsNoTemporaryEvenThroughATranspose) {
  const Variable w = Variable::parameter(random_tensor({64, 64}, DType::bf16, device(), 1));
  const Tensor x = random_tensor({1, 64}, DType::bf16, device(), 2);
  // One pass that overwrites and one that adds: a GPU checks each new kind of product on scratch memory.
  for (int pass = 0; pass < 2; ++pass) matmul(x, transpose(w)).backward(x);
  reset_peak_memory(device());
  const int64_t before = memory_stats(device()).live_bytes;
  matmul(x, transpose(w)).backward(x);
  EXPECT_LT(memory_stats(device()).peak_bytes - before, w.value().nbytes() / 4);
}

TEST_P(WideGradient, AValueOfParametersAndConstantsPassesItOnUnrounded) {
  const Tensor x = random_tensor({33, 8}, DType::bf16, device(), 1),
               dy = random_tensor({33, 8}, DType::bf16, device(), 2);
  const Tensor values = random_tensor({8}, DType::bf16, device(), 3),
               ones = Tensor::full({8}, 1, DType::bf16, device());
  const auto inputs = x.to_vector<double>(), upstream = dy.to_vector<double>(),
             at = values.to_vector<double>();
  std::vector<double> sums(8), of_softplus(8), of_norm(8);
  for (size_t row = 0; row < inputs.size(); row += 8) {
    double squares = 0;
    for (size_t i = 0; i < 8; ++i) squares += inputs[row + i] * inputs[row + i];
    for (size_t i = 0; i < 8; ++i) {
      const double product = inputs[row + i] * upstream[row + i];
      sums[i] += product;
      of_softplus[i] -= product / (1 + std::exp(-at[i]));
      of_norm[i] += product / std::sqrt(squares / 8 + 1e-6);
    }
  }
  const auto gradient = [&](const std::function<Variable(const Variable&)>& f) {
    const Variable w = Variable::parameter(values);
    f(w).backward(dy);
    return w.grad();
  };
  EXPECT_LT(relative_error(gradient([&](const Variable& w) { return x * (w + ones); }), sums), 1e-6);
  EXPECT_LT(relative_error(gradient([&](const Variable& w) { return x * -softplus(w); }), of_softplus), 1e-6);
  EXPECT_LT(relative_error(gradient([&](const Variable& w) { return rms_norm(x, 1 + w, 1e-6F); }), of_norm),
            1e-6);
}

TEST_P(WideGradient, ActivationGradientsKeepTheActivationsDtype) {
  const Variable table = Variable::parameter(random_tensor({4, 4}, DType::bf16, device(), 1));
  for (const Variable& first : {embedding(table, Tensor::zeros({3}, DType::int32, device())),
                                linear(random_tensor({3, 4}, DType::bf16, device(), 2), table)}) {
    const Variable hidden = tanh(first);
    DType seen = DType::fp32;
    hidden.on_grad([&](const Tensor& gradient) { seen = gradient.dtype(); });
    sum(hidden).backward();
    EXPECT_EQ(seen, DType::bf16);
  }
}

}  // namespace
}  // namespace wg
