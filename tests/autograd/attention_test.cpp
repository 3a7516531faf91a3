#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/graph.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/rotary.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(Attention);

Variable random_leaf(const Shape& shape, DType dtype, Device device, uint64_t seed) {
  return Variable::parameter(random_tensor(shape, dtype, device, seed), dtype);
}

/// Sends `upstream` back through y.
void pull_back(const Variable& y, const Tensor& upstream) { sum(y * upstream).backward(); }

Tensor rotary_rows(int64_t length, Device device) {
  return kernels::rotary_table(std::vector{1.0, 0.3, 0.1, 0.03}, length, device);
}

TEST_P(Attention, PackedDocumentsGiveWhatEachGivesAlone) {
  constexpr int64_t kLength = 70;
  const HeadLayout layout = {4, 2};
  const std::vector<std::vector<int64_t>> edges = {{0, 9, 10, 61, kLength}, {0, kLength}, {0, 66, kLength}};
  std::vector<int32_t> ids;
  for (const auto& row : edges) {
    for (size_t i = 1; i < row.size(); ++i)
      ids.insert(ids.end(), row[i] - row[i - 1], static_cast<int32_t>(i % 2));
  }
  const Tensor table = rotary_rows(kLength, device());
  struct Case {
    DType dtype;
    bool causal;
    int64_t window, most;
  };
  for (const Case& c : {Case{DType::fp32, true, 0, 0},
                        {DType::fp32, false, 6, 7},
                        {DType::bf16, true, 0, 10},
                        {DType::bf16, false, 6, 0}}) {
    const Documents documents(Tensor::from_vector(ids, {3, kLength}, DType::int32, device()), c.most);
    const Tensor by_token = embedding(table.view({kLength, 8}), documents.positions()).value();
    const Variable qkv = random_leaf({3, kLength, 64}, c.dtype, device(), 1);
    const Tensor upstream = random_tensor({3, kLength, 32}, c.dtype, device(), 2);
    const Variable y = attention(rotary(qkv, layout, by_token.view({3, kLength, 2, 4})), layout,
                                 {c.causal, c.window, documents});
    pull_back(y, upstream);

    const double allowed = c.dtype == DType::fp32 ? 2e-6 : 0x1p-7;
    for (int64_t row = 0; row < 3; ++row) {
      for (size_t i = 1; i < edges[row].size(); ++i) {
        SCOPED_TRACE(fmt::format("{}, window {}, row {}, document {}", c.dtype, c.window, row, i));
        const auto part = [&](const Tensor& x) {
          return kernels::clone(x.slice(0, row, row + 1).slice(1, edges[row][i - 1], edges[row][i]));
        };
        const Variable own = Variable::parameter(part(qkv.value()), c.dtype);
        const Variable alone =
            attention(rotary(own, layout, table.slice(0, 0, own.size(1))), layout, {c.causal, c.window});
        pull_back(alone, part(upstream));
        EXPECT_LT(relative_error(part(y.value()), alone.value()), allowed);
        EXPECT_LT(relative_error(part(qkv.grad()), own.grad()), allowed);
      }
    }
  }
}

TEST_P(Attention, SlicesOfAProjectionGiveWhatThePackedFormGives) {
  const AttentionMask mask = {.window = 5};
  const Tensor table = rotary_rows(12, device());
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Variable packed = random_leaf({2, 12, 64}, dtype, device(), 1);
    const Tensor upstream = random_tensor({2, 12, 32}, dtype, device(), 2);
    const Variable expected = attention(rotary(packed, {4, 2}, table), {4, 2}, mask, 0.5F);
    pull_back(expected, upstream);

    const Variable qkv = random_leaf({2, 12, 8, 8}, dtype, device(), 1);
    const Variable y = attention(rotary(slice(qkv, 2, 0, 4), table), rotary(slice(qkv, 2, 4, 6), table),
                                 slice(qkv, 2, 6, 8), mask, 0.5F);
    EXPECT_EQ(y.shape(), (Shape{2, 12, 4, 8}));
    pull_back(y, upstream.view(y.shape()));
    EXPECT_EQ(y.value().to_vector(), expected.value().to_vector());
    EXPECT_EQ(qkv.grad().to_vector(), packed.grad().to_vector());
  }
}

TEST_P(Attention, AnySubsetOfItsInputsMayNeedGradients) {
  const Shape shape = {2, 6, 2, 8};
  const Tensor upstream = random_tensor(shape, DType::bf16, device(), 9);
  const auto run = [&](int wanted) {
    std::vector<Variable> in;
    for (int i = 0; i < 3; ++i) {
      const Variable x = random_leaf(shape, DType::bf16, device(), i);
      in.push_back((wanted >> i & 1) != 0 ? x : Variable(x.value()));
    }
    pull_back(attention(in[0], in[1], in[2]), upstream);
    return in;
  };
  const std::vector<Variable> all = run(7);
  for (int wanted = 1; wanted < 7; ++wanted) {
    const std::vector<Variable> some = run(wanted);
    for (int i = 0; i < 3; ++i) {
      if (!some[i].requires_grad()) continue;
      EXPECT_LT(relative_error(some[i].grad(), all[i].grad()), 0x1p-8) << wanted;
    }
  }
}

TEST_P(Attention, InputsMayShareAVariableInAnyLayout) {
  const Tensor upstream = random_tensor({2, 10, 2, 8}, DType::fp32, device(), 2);
  const auto gradient = [&](const std::function<Variable(const Variable&)>& prepare) {
    const Variable x = random_leaf({2, 10, 8, 3}, DType::fp32, device(), 1), heads = transpose(x, 2, 3);
    const Variable q = slice(heads, 2, 0, 2), k = slice(heads, 2, 1, 3);
    pull_back(attention(prepare(q), prepare(k), prepare(q), {.causal = false}), upstream);
    const Variable z = random_leaf({2, 10, 3, 8}, DType::fp32, device(), 3);
    pull_back(attention(prepare(slice(z, 2, 0, 2)), prepare(slice(z, 2, 1, 3)), prepare(slice(z, 2, 1, 3))),
              upstream);
    return concat({reshape(x.grad(), {-1}), reshape(z.grad(), {-1})}, 0).value();
  };
  EXPECT_LT(relative_error(gradient([](const Variable& x) { return x; }),
                           gradient([](const Variable& x) { return x * 1; })),
            1e-6);
}

TEST_P(Attention, ACacheIsReadOnlyInsideTheWindow) {
  const AttentionMask mask = {.window = 6};
  const Tensor q = random_tensor({2, 40, 4, 8}, DType::fp32, device(), 1);
  const Tensor cache = random_tensor({2, 64, 4, 8}, DType::fp32, device(), 2);
  const Tensor k = cache.slice(1, 0, 40).slice(2, 0, 2), v = cache.slice(1, 0, 40).slice(2, 2, 4);
  const Tensor whole = attention(q, k, v, mask).value();
  for (const int64_t queries : {9, 1}) {
    kernels::fill(cache.slice(1, 0, 40 - queries - mask.window + 1), NAN);
    const Variable y = attention(q.slice(1, 40 - queries, 40), k, v, mask);
    EXPECT_LT(relative_error(y.value(), kernels::clone(whole.slice(1, 40 - queries, 40))), 1e-6);
  }
}

TEST_P(Attention, AGraphFollowsDocumentsThatChange) {
  if (device().is_cpu()) GTEST_SKIP() << "graphs need a GPU";
  constexpr int64_t kLength = 128;
  const auto ids_of = [](int32_t document_length) {
    std::vector<int32_t> ids(2 * kLength);
    for (int32_t i = 0; i < 2 * kLength; ++i) ids[i] = i / document_length;
    return Tensor::from_vector(ids, {2, kLength});
  };
  for (const auto& [dtype, most] : {std::pair{DType::bf16, 8}, {DType::bf16, 0}, {DType::fp32, 8}}) {
    const auto pass = [bound = most](const Variable& qkv, const Tensor& ids) {
      qkv.zero_grad();
      const Variable y = attention(qkv, {1}, {.window = 20, .documents = Documents(ids, bound)});
      y.backward(y.value());
      return y.value();
    };
    const Variable qkv = random_leaf({2, kLength, 24}, dtype, device(), 1);
    const Variable on_cpu = random_leaf({2, kLength, 24}, dtype, Device::cpu(), 1);
    const Tensor ids = ids_of(50).to(device());
    Tensor y = pass(qkv, ids);
    const Graph graph(device(), [&] { y = pass(qkv, ids); });
    for (const int32_t document_length : {37, 1000}) {
      ids.copy_from(ids_of(document_length));
      graph.launch();
      EXPECT_LT(relative_error(y, pass(on_cpu, ids_of(document_length))), 0.01);
      EXPECT_LT(relative_error(qkv.grad(), on_cpu.grad()), 0.01);
    }
  }
}

TEST_P(Attention, DocumentsAreFoundInALargeBatch) {
  // Longer and shorter than the stretch that one of a GPU's threads takes.
  std::vector<int32_t> ids, positions, ends, starts;
  constexpr int32_t kLength = 1500;
  for (int32_t document = 0, token = 0; token < 3 * kLength; ++document) {
    const int32_t length = std::min(document % 7 == 0 ? 333 : document % 7, kLength - token % kLength);
    starts.push_back(token);
    for (int32_t i = 0; i < length; ++i) positions.push_back(i);
    ids.insert(ids.end(), length, document);
    ends.insert(ends.end(), length, token % kLength + length);
    token += length;
  }
  starts.insert(starts.end(), 3, 3 * kLength);
  const Tensor by_column = kernels::clone(Tensor::from_vector(ids, {3, kLength}, DType::int32, device()).t());
  const Documents documents(by_column.t(), std::ssize(starts) - 1);
  EXPECT_EQ(documents.positions().to_vector<int32_t>(), positions);
  EXPECT_EQ(documents.ends().to_vector<int32_t>(), ends);
  EXPECT_EQ(documents.starts().to_vector<int32_t>(), starts);
}

TEST(AttentionCost, CountsWhatTheMaskLeaves) {
  const auto keys_per_query = [](bool causal, int64_t window) {
    const ShapesOnly shapes;
    const Variable x = Variable::parameter(Tensor::empty({2, 4096, 3, 64}));
    const Variable y =
        attention(x, x, x, {causal, window, Documents(Tensor::empty({2, 4096}, DType::int32), 9)});
    y.backward(y.value());
    return shapes.counts().flops / 12 / double(x.numel());
  };
  EXPECT_EQ(keys_per_query(false, 0), 4096);
  EXPECT_EQ(keys_per_query(true, 0), 2048);
  // The first 256 queries see half a window on average.
  EXPECT_EQ(keys_per_query(true, 256), (256 * 128 + 3840 * 256) / 4096);
}

TEST_P(Attention, BadMasksAndShapesAreRefused) {
  const auto zeros = [&](const Shape& shape, DType dtype = DType::fp32) {
    return Tensor::zeros(shape, dtype, device());
  };
  const Tensor x = zeros({2, 4, 1, 8}), ids = zeros({2, 5}, DType::int32);
  EXPECT_TRUE(refuses([&] { attention(x, x, x, {.window = -1}); }, {"attention", "window is -1"}));
  EXPECT_TRUE(refuses([&] { attention(x, x, x, {.documents = Documents(ids)}); },
                      {"attention", "[2, 5]", "[2, 4, 1, 8]"}));
  EXPECT_TRUE(refuses([&] { attention(x, Variable(), x); }, {"attention", "k is undefined"}));
  EXPECT_TRUE(refuses(
      [&] {
        attention(Variable::parameter(zeros({2, 1, 1, 8})), x, x);
      },
      {"attention", "NoGrad"}));
  EXPECT_TRUE(refuses([&] { const Documents floats(zeros({2, 5})); }, {"Documents", "int32", "fp32[2, 5]"}));
  EXPECT_TRUE(refuses([&] { const Documents few(ids, 1); }, {"Documents", "bound of 1", "2 rows"}));
  EXPECT_TRUE(refuses([&] { rotary(x, zeros({1, 4, 2, 4})); }, {"rotary", "[1, 4, 2, 4]", "[2, 4, 2, 4]"}));
  EXPECT_TRUE(refuses([&] { rotary(zeros({2, 4, 8}), zeros({4, 2, 4})); }, {"rotary", "[2, 4, 8]"}));
  if (device().is_cuda()) return;
  EXPECT_TRUE(refuses(
      [] {
        const Documents many(Tensor::from_vector<int32_t>({1, 1, 2, 3}, {1, 4}), 2);
      },
      {"3 documents", "bound is 2"}));
}

}  // namespace
}  // namespace wg::testing
