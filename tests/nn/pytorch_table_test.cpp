// Every line of docs/library.md's table for PyTorch, spelled as it is there and doing what PyTorch's does.
#include <cmath>
#include <sstream>

#include <widegrad/widegrad.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

using Listed = std::vector<float>;

Listed listed(const Variable& x) { return x.value().to_vector(); }

void expect_about(const Variable& x, const std::vector<double>& expected) {
  EXPECT_LT(testing::relative_error(x.value(), expected), 1e-5) << x;
}

template <class Hook>
constexpr bool kIsHook = requires(Variable x, Hook f) {
  x.on_grad(f);
};
static_assert(kIsHook<void (*)(const Tensor&)> && !kIsHook<Tensor (*)(const Tensor&)> &&
              !kIsHook<Variable (*)(const Tensor&)>);

WG_DEVICE_SUITE(PytorchTableTensors);

TEST_P(PytorchTableTensors, AreMadeMovedAndRead) {
  const Tensor t = Tensor::from_vector({1, 2});
  EXPECT_EQ(t.dtype(), DType::fp32);
  EXPECT_EQ(t.to(device()).to_vector(), (Listed{1, 2}));
  EXPECT_EQ(t.slice(0, 1, 2).item(), 2);
  EXPECT_EQ((std::ostringstream() << t).str(), "[1, 2] fp32[2] on cpu");

  const Tensor zeros = Tensor::zeros({2, 3}, DType::bf16, device());
  EXPECT_EQ(kernels::cast(zeros, DType::fp32).dtype(), DType::fp32);
  EXPECT_EQ(zeros.to_vector(), Listed(6, 0));
  manual_seed(1);
  const Tensor u = randn({2, 3}), copy = kernels::clone(u);
  kernels::fill(u, 0);
  EXPECT_EQ(u.to_vector(), Listed(6, 0));
  kernels::copy_into(u, copy);
  manual_seed(1);
  EXPECT_EQ(u.to_vector(), randn({2, 3}).to_vector());
  EXPECT_GE(memory_stats(device()).peak_bytes, zeros.nbytes());
}

TEST(PytorchTable, Ops) {
  const Tensor x = Tensor::from_vector<float>({1, 2, 3, 4, 5, 6}, {2, 3}), ones = Tensor::full({3}, 1);
  EXPECT_EQ(listed(matmul(x, transpose(x))), (Listed{14, 32, 32, 77}));
  EXPECT_EQ(listed(linear(x, x)), (Listed{14, 32, 32, 77}));
  EXPECT_EQ(listed(sum(x, 1)), (Listed{6, 15}));
  EXPECT_EQ(reshape(transpose(x), {2, -1}).shape(), (Shape{2, 3}));
  EXPECT_EQ(listed(concat({slice(x, 1, 1, 3), slice(x, 1, 0, 1)}, 1)), (Listed{2, 3, 1, 5, 6, 4}));
  expect_about(softmax(log(x)), {1 / 6., 2 / 6., 3 / 6., 4 / 15., 5 / 15., 6 / 15.});
  const Tensor row = x.select(0, 0);
  expect_about(layer_norm(row, ones), {-1.224736, 0, 1.224736});
  expect_about(rms_norm(row, ones), {0.462910, 0.925820, 1.388730});
  expect_about(gelu(row), {0.841192, 1.954598, 2.996363});
  expect_about(cross_entropy(log(x), Tensor::from_vector<int32_t>({2, 1})), {std::log(6.0) / 2});
  expect_about(exp(log_softmax(log(row))), {1 / 6., 2 / 6., 3 / 6.});
  expect_about(logsumexp(log(x), 1), {std::log(6.0), std::log(15.0)});
  const Tensor targets = Tensor::from_vector<int32_t>({2, 1}),
               identity = Tensor::from_vector<float>({1, 0, 0, 0, 1, 0, 0, 0, 1}, {3, 3});
  expect_about(cross_entropy(log(x), targets, Reduction::none), {std::log(2.0), std::log(3.0)});
  expect_about(linear_log_probs(log(x), identity, targets), {-std::log(2.0), -std::log(3.0)});
  expect_about(cross_entropy(x, targets, Reduction::mean, {.soft_cap = 30}),
               {cross_entropy(30 * tanh(x / 30), targets).item()});

  // With q = k = 0, each position takes the mean of the values so far.
  const Tensor qkv = Tensor::from_vector<float>({0, 0, 0, 0, 2, 4, 0, 0, 0, 0, 6, 8}, {1, 2, 6});
  const int heads = 2, kv_heads = 2;
  expect_about(attention(qkv, {heads, kv_heads}), {2, 4, 4, 6});
  expect_about(attention(qkv, {heads}), {2, 4, 4, 6});
  expect_about(attention(qkv, HeadLayout{heads, kv_heads}), {2, 4, 4, 6});
  const Tensor q = Tensor::zeros({1, 3, 1, 1}), v = row.view(q.shape()),
               ids = Tensor::from_vector<int32_t>({0, 0, 1}, {1, 3});
  expect_about(attention(q, q, v), {1, 1.5, 2});
  expect_about(attention(q, q, v, {.causal = false, .window = 256, .documents = Documents(ids)}, 1),
               {1.5, 1.5, 3});
}

TEST(PytorchTable, MasksAndIndices) {
  const Tensor x = Tensor::from_vector<float>({1, 6, 3, 4, 2, 5}, {2, 3});
  EXPECT_EQ(listed(arange(3)), (Listed{0, 1, 2}));
  EXPECT_EQ(listed(cumsum(x, 1)), (Listed{1, 7, 10, 4, 6, 11}));
  expect_about(log_sigmoid(log(x.select(0, 0))), {std::log(1 / 2.), std::log(6 / 7.), std::log(3 / 4.)});

  const Variable m = gt(x, 2), n = eq(x, Tensor::from_vector({1, 6, 5}));
  EXPECT_EQ(listed(cast(m, DType::fp32) * x), (Listed{0, 6, 3, 4, 0, 5}));
  EXPECT_EQ(listed(m * n), (Listed{0, 1, 0, 0, 0, 1}));
  EXPECT_EQ(listed(maximum(m, n)), (Listed{1, 1, 1, 1, 0, 1}));
  EXPECT_EQ(listed(eq(m, 0)), (Listed{1, 0, 0, 0, 1, 0}));
  EXPECT_EQ(listed(where(m, x, 0)), (Listed{0, 6, 3, 4, 0, 5}));
  EXPECT_EQ(listed(clamp(x, 2, 5)), (Listed{2, 5, 3, 4, 2, 5}));
  EXPECT_EQ(listed(clamp(x, {}, 5)), (Listed{1, 5, 3, 4, 2, 5}));

  const Tensor ids = Tensor::from_vector<int32_t>({2, 0, 2});
  EXPECT_EQ(listed(gather(x, 1, Tensor::from_vector<int32_t>({2, 1}, {2, 1}))), (Listed{3, 2}));
  EXPECT_EQ(listed(index_select(x, 1, ids)), (Listed{3, 1, 3, 5, 4, 5}));
  EXPECT_EQ(listed(index_add(x, 1, ids, x)), (Listed{7, 6, 7, 6, 2, 14}));
  const auto [values, indices] = topk(x, 2);
  EXPECT_EQ(listed(values), (Listed{6, 3, 5, 4}));
  EXPECT_EQ(listed(indices), (Listed{1, 2, 2, 0}));
  EXPECT_EQ(max(x).item(), 6);
  EXPECT_EQ(listed(max(x, 1).values), (Listed{6, 5}));
  EXPECT_EQ(listed(argmax(x, 1)), (Listed{1, 2}));
  EXPECT_EQ(listed(min(x)), Listed{1});
  EXPECT_EQ(listed(min(x, 1).values), (Listed{1, 2}));
  EXPECT_EQ(listed(argmin(x, 1)), (Listed{0, 1}));
  EXPECT_EQ(listed(argsort(x)), (Listed{0, 2, 1, 1, 0, 2}));
  EXPECT_EQ(listed(bincount(argmax(x, 1), 3)), (Listed{0, 1, 1}));
  expect_about(softplus(min(x)), {std::log1p(std::exp(1.0))});
  EXPECT_EQ(listed(eq(reshape(ids, {-1, 1}), arange(3))), (Listed{0, 0, 1, 1, 0, 0, 0, 0, 1}));
}

TEST(PytorchTable, Gradients) {
  const Variable p = Variable::parameter(Tensor::full({1}, 3, DType::bf16));
  EXPECT_EQ(p.grad_dtype(), DType::fp32);
  p.set_grad_dtype(DType::fp32);
  const Variable x = p * p.detach();
  x.on_grad([](const Tensor& g) { kernels::copy_into(g, (g * 2).value()); });
  x.backward();
  EXPECT_EQ(p.grad().item(), 6);
  p.zero_grad();
  EXPECT_FALSE(p.grad().defined());
  {
    const NoGrad scope;
    EXPECT_FALSE((p * 2).requires_grad());
  }
  {
    const DetectAnomalies scope;
    EXPECT_THROW(log(-p), Error);
  }
  p.set_requires_grad(false);
  EXPECT_FALSE((p * 2).requires_grad());

  const auto copy = [](const std::vector<Variable>& in) {
    return record("copy", kernels::clone(in[0].value()), in,
                  [](const Tensor& dy, Sinks& grad) { grad.pass(0, dy); });
  };
  EXPECT_TRUE(gradcheck(copy, {Tensor::from_vector({1, 2})}));
}

TEST(PytorchTable, Training) {
  const testing::ScratchDir folder;
  nn::Linear saved(2, 1, {.bias = false, .init = nn::Init::constant(1)}), f(2, 1, {.bias = false});
  nn::save_weights(saved, folder / "weights.safetensors");
  nn::load_weights(f, folder / "weights.safetensors");
  f.eval();
  EXPECT_FALSE(f.is_training());
  const auto params = f.parameters();
  EXPECT_EQ(params.at(0).name, "weight");

  const data::TensorDataset rows(Tensor::from_vector<float>({3, -4}, {1, 2}), Tensor::zeros({1}));
  const data::Dataset& dataset = rows;
  const Variable x = data::read_batch(dataset, data::EpochOrder(dataset.size(), 1).indices(0, 1)).inputs;
  EXPECT_EQ(optim::Optimizer(saved.parameters(), optim::adamw()).recipe().param_dtype, DType::bf16);
  optim::Optimizer optimizer(params, optim::adamw(), {.recipe = optim::parse_recipe("fp32"), .clip = 1},
                             dist::join({.device = "cpu"}));
  optimizer.backward(recompute([&f, x] { return f(x); }));
  EXPECT_EQ(optimizer.step(0.25).get().grad_norm, 5);
  expect_about(f.weight(), {0.75, 1.25});
  expect_about(optimizer.moment("weight", "m"), {0.06, -0.08});
  EXPECT_FALSE(f.weight().grad().defined());
}

}  // namespace
}  // namespace wg
