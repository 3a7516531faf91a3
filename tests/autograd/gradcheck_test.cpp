// Every op's backward against finite differences, and random graphs of them.
#include <cmath>
#include <random>

#include <widegrad/autograd/gradcheck.h>
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/autograd/record.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/rotary.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

using In = const std::vector<Variable>&;

struct OpCase {
  const char* name;
  std::vector<Shape> shapes;
  GradcheckFunction f;
};

std::vector<OpCase> op_cases(Device device) {
  const Tensor ids = Tensor::from_vector<int32_t>({2, 0, 2, 1, 4, 2}, {2, 3}).to(device);
  const Tensor targets = Tensor::from_vector<int32_t>({2, kIgnoreTarget, 0, 10, 4, 2}, {2, 3}).to(device);
  const Tensor table = kernels::rotary_table(std::vector{1.0, 0.3}, 3, device);
  const Tensor picks = kernels::reshape(ids, {6});
  const Tensor mask = Tensor::from_vector<uint8_t>({1, 0, 1}).to(device);
  // Apart by more than any input, so that no step of the differences changes their order.
  const Tensor ranks = Tensor::from_vector<float>({10, 40, 0, 30, 50, 20}, {2, 3}).to(device);
  const auto positive = [](const Variable& x) { return x * x + 0.5F; };
  return {
      {"add and subtract", {{2, 1, 3}, {4, 1}}, [](In x) { return (x[0] + x[1]) * (x[1] - x[0]); }},
      {"divide", {{2, 3}, {3}}, [=](In x) { return x[0] / positive(x[1]); }},
      {"scalars", {{5}}, [=](In x) { return (1 - x[0]) / 3 + 2 / positive(-x[0]) * (x[0] - 1); }},
      {"maximum and minimum",
       {{2}, {2, 1}},
       [](In x) { return maximum(x[0], x[1]) * minimum(x[0], x[1] + 0.3F); }},
      {"powers", {{5}}, [=](In x) { return pow(x[0], 3) + sqrt(positive(x[0])) + rsqrt(positive(x[0])); }},
      {"exp and log", {{5}}, [=](In x) { return exp(x[0]) + log(positive(x[0])); }},
      {"sigmoids", {{5}}, [](In x) { return tanh(x[0]) + 2 * sigmoid(x[0]) + 3 * silu(x[0]); }},
      {"kinks", {{5}}, [](In x) { return relu(x[0]) + 3 * abs(x[0]); }},
      {"sin and cos", {{5}}, [](In x) { return sin(x[0]) + 2 * cos(x[0]); }},
      {"log_sigmoid", {{5}}, [](In x) { return log_sigmoid(3 * x[0]); }},
      {"clamp", {{2, 3}}, [=](In x) { return clamp(x[0] + ranks, 5, 35); }},
      {"where",
       {{2, 1}, {3}},
       [=](In x) { return where(mask, x[0], x[1]) * where(mask, 2, x[1]) + where(mask, x[1], x[1]); }},
      {"cumsum", {{3, 4}}, [](In x) { return cumsum(x[0], 0) * transpose(cumsum(transpose(x[0]), 0)); }},
      {"gather", {{5, 5}}, [=](In x) { return gather(x[0], 0, ids) * gather(x[0], -1, ids); }},
      {"index_select",
       {{5, 5}},
       [=](In x) { return matmul(index_select(x[0], 0, picks), index_select(x[0], 1, picks)); }},
      {"index_add",
       {{2, 6}, {2, 6}},
       [=](In x) { return index_add(x[0], 1, picks, x[1]) * index_add(x[0], 1, picks, x[0]); }},
      {"topk",
       {{2, 3}},
       [=](In x) { return topk(x[0] + ranks, 2).values + topk(x[0] + ranks, 2, -1, false).values; }},
      {"max", {{2, 3}}, [=](In x) { return max(x[0] + ranks, 0).values + max(transpose(x[0] + ranks)); }},
      {"reductions",
       {{2, 3, 4}},
       [](In x) { return sum(x[0], 1) * mean(mean(x[0], -1), 1, true) + mean(x[0]) * sum(x[0]); }},
      {"softmax", {{3, 4}}, [](In x) { return softmax(x[0]) + softmax(x[0], 0); }},
      {"matmul", {{2, 3, 4}, {4, 5}}, [](In x) { return matmul(x[0], x[1]); }},
      {"batched matmul", {{2, 1, 3, 4}, {3, 2, 4}}, [](In x) { return matmul(x[0], transpose(x[1])); }},
      {"matmul with itself", {{3, 3}}, [](In x) { return matmul(x[0], transpose(x[0])); }},
      {"views",
       {{2, 3, 4}},
       [](In x) {
         return reshape(slice(transpose(x[0], 0, 2), 0, 1, 3), {3, -1});
       }},
      {"concat",
       {{2, 1}, {2, 3}},
       [](In x) {
         return concat({x[0], x[1], expand(x[0], {2, 2})}, -1);
       }},
      {"linear", {{2, 3, 4}, {5, 4}, {5}}, [](In x) { return linear(x[0], x[1], x[2]); }},
      {"linear on a vector", {{4}, {5, 4}, {5}}, [](In x) { return linear(x[0], x[1], x[2]); }},
      {"linear on a strided input",
       {{3, 2, 4}, {5, 4}},
       [](In x) { return linear(transpose(x[0], 0, 1), x[1]); }},
      {"activations", {{3, 4}}, [](In x) { return swiglu(gelu(x[0])); }},
      {"linear and gelu",
       {{3, 4}, {6, 4}, {6}},
       [](In x) { return linear_activate(Activation::gelu, x[0], x[1], x[2]); }},
      {"linear and swiglu",
       {{3, 4}, {6, 4}, {6}},
       [](In x) { return linear_activate(Activation::swiglu, x[0], x[1], x[2]); }},
      {"embedding", {{5, 4}, {6, 4}}, [=](In x) { return embedding(x[0], ids, slice(x[1], 0, 1, 4)); }},
      {"layer_norm", {{6, 3}, {6}, {6}}, [](In x) { return layer_norm(transpose(x[0]), x[1], x[2]); }},
      {"add_norm",
       {{3, 6}, {3, 6}, {6}},
       [](In x) {
         const auto [total, normalized] = add_norm(NormKind::rms, exp(x[0]), tanh(x[1]), x[2], {}, 1e-6F);
         return total + normalized;
       }},
      {"dropout", {{3, 7}}, [](In x) { return dropout(x[0], 0.4F); }},
      {"attention",
       {{2, 3, 16}},
       [](In x) {
         return attention(x[0], {2, 1});
       }},
      {"rotary",
       {{2, 3, 16}},
       [=](In x) {
         return rotary(x[0], {2, 1}, table);
       }},
      {"rotary with gains",
       {{2, 3, 16}, {4}, {4}},
       [=](In x) {
         return rotary(x[0], {2, 1}, table, x[1], x[2]);
       }},
      {"cross_entropy", {{2, 3, 11}}, [=](In x) { return cross_entropy(x[0], targets, Reduction::sum); }},
      {"fused head", {{2, 3, 4}, {11, 4}}, [=](In x) { return linear_cross_entropy(x[0], x[1], targets); }},
  };
}

WG_DEVICE_SUITE(Gradcheck);

TEST_P(Gradcheck, EveryOp) {
  for (const OpCase& op : op_cases(device())) {
    std::vector<Tensor> inputs;
    inputs.reserve(op.shapes.size());
    for (const Shape& shape : op.shapes) {
      inputs.push_back(testing::random_tensor(shape, DType::fp32, device(), 11 + inputs.size()));
    }
    const GradcheckResult result = gradcheck(op.f, inputs, {.max_elements = device().is_cpu() ? 96 : 4});
    EXPECT_TRUE(result) << op.name << ": " << result.message;
  }
}

/// One more [4, 4] variable, from two earlier ones. Values stay bounded however deep the graph gets.
Variable random_step(uint32_t choice, const Variable& a, const Variable& b) {
  switch (choice % 10) {
    case 0:
      return a + b;
    case 1:
      return sin(a) * b;
    case 2:
      return tanh(matmul(a, b) * 0.25F);
    case 3:
      return transpose(a);
    case 4:
      return reshape(transpose(reshape(a, {2, 8})), {4, 4});
    case 5:
      return concat({slice(a, 1, 1, 4), slice(b, 1, 2, 3)}, 1);
    case 6:
      return a - mean(b, 0);
    case 7:
      return softmax(a, 0) + slice(b, 0, 3, 4);
    case 8:
      return recompute([=] { return transpose(cos(a) + b); });
    default:
      return linear(a, sigmoid(b), reshape(slice(a, 1, 0, 1), {4})) * 0.25F;
  }
}

TEST_P(Gradcheck, RandomGraphs) {
  for (uint32_t seed = 0; seed < (device().is_cpu() ? 150U : 6U); ++seed) {
    const auto graph = [seed](In inputs) {
      std::mt19937 random(seed);
      std::vector<Variable> all = inputs;
      for (int i = 0; i < 10; ++i) {
        const size_t a = all.size() - 1 - random() % 2, b = random() % all.size();
        all.push_back(random_step(random(), all[a], all[b]));
      }
      return all.back() + all[all.size() / 2];
    };
    const GradcheckResult result =
        gradcheck(graph,
                  {testing::random_tensor({4, 4}, DType::fp32, device(), seed),
                   testing::random_tensor({4, 4}, DType::fp32, device(), seed + 1000)},
                  {.max_elements = device().is_cpu() ? 16 : 3});
    EXPECT_TRUE(result) << "seed " << seed << ": " << result.message;
  }
}

TEST_P(Gradcheck, ElementwiseValuesMatchTheStandardLibrary) {
  const std::vector<double> values = {0.25, 0.75, 3};
  const Variable x = Tensor::from_vector(values, {3}, DType::fp32, device());
  const auto matches = [&](const Variable& y, double (*f)(double)) {
    return testing::relative_error(y.value(), {f(values[0]), f(values[1]), f(values[2])}) < 1e-6;
  };
  EXPECT_TRUE(
      matches(exp(x) + log(x) - sqrt(x), [](double v) { return std::exp(v) + std::log(v) - std::sqrt(v); }));
  EXPECT_TRUE(
      matches(sin(x) * cos(x) / tanh(x), [](double v) { return std::sin(v) * std::cos(v) / std::tanh(v); }));
  EXPECT_TRUE(matches(silu(x) - 2 * sigmoid(x), [](double v) { return (v - 2) / (1 + std::exp(-v)); }));
  EXPECT_TRUE(matches(pow(x, 1.5F) / 4 + 3 / x + rsqrt(x),
                      [](double v) { return std::pow(v, 1.5) / 4 + 3 / v + 1 / std::sqrt(v); }));
  EXPECT_TRUE(matches(relu(1 - x) + abs(x - 2) + mean(x),
                      [](double v) { return std::max(1 - v, 0.0) + std::abs(v - 2) + 4.0 / 3; }));
  EXPECT_TRUE(matches(maximum(x, 1 - x) - 2 * minimum(x, x * x),
                      [](double v) { return std::max(v, 1 - v) - 2 * std::min(v, v * v); }));
}

TEST(GradcheckItself, CatchesAWrongANonAccumulatingAndANanBackward) {
  const auto check = [](const Backward& backward) {
    return gradcheck([&](In x) { return record("double", (x[0].detach() * 2).value(), {x[0]}, backward); },
                     {testing::random_tensor({3}, DType::fp32, {}, 1)});
  };
  const auto scaled = [](float by) {
    return [by](const Tensor& dy, Sinks& grad) { kernels::affine_into(grad[0], dy, by); };
  };
  EXPECT_TRUE(check(scaled(2)));
  EXPECT_NE(check(scaled(2.02F)).message.find("finite differences"), std::string::npos);
  EXPECT_FALSE(check(scaled(NAN)));
  const auto overwrites = [](const Tensor& dy, Sinks& grad) { kernels::affine_into(grad[0].tensor, dy, 2); };
  EXPECT_NE(check(overwrites).message.find("two passes"), std::string::npos);
}

}  // namespace
}  // namespace wg
