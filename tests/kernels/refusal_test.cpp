// The front ends refuse bad arguments with a message that names the op and what it got.
#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cpu/tiles.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/norm.h>
#include <widegrad/kernels/random.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/kernels/rotary.h>
#include <widegrad/kernels/softmax.h>

#include "tests/support/testing.h"

namespace wg::kernels {
namespace {

using testing::refuses;

#define EXPECT_REFUSAL(call, ...) EXPECT_TRUE(refuses([&] { call; }, {__VA_ARGS__}))

Tensor blank(const Shape& shape, DType dtype = DType::fp32) { return Tensor::zeros(shape, dtype); }

Tensor indices(const std::vector<int32_t>& values) { return Tensor::from_vector(values); }

TEST(Refusal, CopiesAndSums) {
  EXPECT_REFUSAL(copy_into(blank({2, 3}), blank({4})), "copy", "[4]", "[2, 3]");
  EXPECT_REFUSAL(copy_into(Tensor(), blank({4})), "copy", "undefined");
  EXPECT_REFUSAL(copy_into(Sink(blank({4}, DType::int32), true), blank({4})), "copy", "int32");
  EXPECT_REFUSAL(fill(blank({1}).expand({4}), 1), "fill", "broadcast");
  EXPECT_REFUSAL(sum_into(blank({2}), blank({2, 3})), "sum", "[2, 3]", "[2]");
  EXPECT_REFUSAL(cumsum_into(blank({2}), blank({3}), 0), "cumsum", "[2]", "[3]");
  EXPECT_REFUSAL(cumsum_into(blank({2}), indices({0, 1}), 0), "cumsum", "int32", "fp32");
}

TEST(Refusal, Elementwise) {
  EXPECT_REFUSAL(binary(Binary::add, blank({2, 3}), blank({2})), "[2, 3]", "[2]");
  EXPECT_REFUSAL(unary(Unary::exp, blank({2}, DType::int64)), "int64");
  EXPECT_REFUSAL(unary(Unary::exp, Tensor()), "undefined");
  EXPECT_REFUSAL(activate(Activation::swiglu, blank({2, 3})), "swiglu", "even", "[2, 3]");
  EXPECT_REFUSAL(activate_backward(Activation::gelu, blank({2, 3}), blank({2}), blank({2, 3}), blank({2, 3})),
                 "gelu", "dbias", "[3]");
}

TEST(Refusal, Dropout) {
  const Tensor x = blank({4});
  EXPECT_REFUSAL(dropout_into(x, x, {1.0F}), "dropout", "[0, 1)");
  EXPECT_REFUSAL(dropout_into(blank({5}), x, {0.5F}), "dropout", "[5]", "[4]");
  EXPECT_REFUSAL(dropout_into(x, x, {0.5F, RandomKey(), -1}), "dropout", "-1");
  EXPECT_REFUSAL(dropout_into(x, x, {.step_offset = blank({})}), "dropout", "int64");
}

TEST(Refusal, Matmul) {
  EXPECT_REFUSAL(matmul(blank({2, 3}), blank({4, 5})), "matmul", "[2, 3]", "[4, 5]");
  EXPECT_REFUSAL(matmul(blank({3}), blank({3, 5})), "matmul", "[3]");
  EXPECT_REFUSAL(matmul(blank({2, 2, 3}), blank({3, 3, 5})), "matmul", "batch");
  EXPECT_REFUSAL(matmul(blank({2, 3}), blank({3, 5}), blank({2})), "matmul", "bias", "[5]");
  EXPECT_REFUSAL(matmul_into(blank({5, 2}), blank({2, 3}), blank({3, 5})), "matmul", "[2, 5]", "[5, 2]");
  EXPECT_REFUSAL(matmul(blank({2, 3}, DType::fp64), blank({3, 5})), "matmul", "fp64");
}

TEST(Refusal, Embedding) {
  const Tensor table = blank({5, 2});
  EXPECT_REFUSAL(embedding(table, indices({0, 5})), "embedding", "element 1", "[0, 5)");
  EXPECT_REFUSAL(embedding(table, indices({-1})), "embedding", "-1");
  EXPECT_REFUSAL(embedding(table, blank({2}, DType::int64)), "embedding", "int32");
  EXPECT_REFUSAL(embedding(table, indices({0, 1}), blank({3, 2})), "embedding", "positions", "[2, 2]");
  EXPECT_REFUSAL(embedding_backward(table, blank({3, 2}), indices({0, 1})), "embedding", "dy", "[3, 2]");
  EXPECT_REFUSAL(scatter_add(blank({5}), 0, indices({0, 1}), blank({3})), "scatter_add", "[3]", "[2]");
  EXPECT_REFUSAL(index_add(blank({1}).expand({5}), 0, indices({0}), blank({1})), "index_add", "broadcast");
}

TEST(Refusal, Norm) {
  const Tensor x = blank({2, 4}), gain = blank({4});
  EXPECT_REFUSAL(norm({.x = x, .gain = blank({2})}), "layer_norm", "gain", "[4]");
  EXPECT_REFUSAL(norm({.kind = NormKind::rms, .x = x, .branch = gain, .gain = gain}), "rms_norm", "branch");
  EXPECT_REFUSAL(norm({.x = blank({2, 0}), .gain = blank({0})}), "layer_norm", "[2, 0]");
  EXPECT_REFUSAL(norm_backward({.dy = x, .input = x, .gain = gain, .stats = blank({2})}), "stats", "[2, 2]");
}

TEST(Refusal, SoftmaxAndCrossEntropy) {
  const Tensor logits = blank({2, 5}), targets = indices({0, 4});
  EXPECT_REFUSAL(softmax_backward(logits, blank({2, 4}), logits), "softmax", "dy", "[2, 4]");
  EXPECT_REFUSAL(cross_entropy({logits, indices({0, 5})}), "cross_entropy", "element 1", "[0, 5)");
  EXPECT_REFUSAL(cross_entropy({logits, indices({0})}), "cross_entropy", "targets", "[2]");
  EXPECT_REFUSAL(cross_entropy({logits, targets, blank({2}, DType::bf16)}), "cross_entropy", "fp32");
  EXPECT_REFUSAL(cross_entropy({logits, targets, {}, logits}), "cross_entropy", "scale");
}

TEST(Refusal, Rotary) {
  const Tensor qkv = blank({1, 2, 3, 4}), table = blank({2, 2, 2});
  EXPECT_REFUSAL(rotary({qkv, 2, 1, table}), "rotary", "[1, 2, 3, 4]");
  EXPECT_REFUSAL(rotary({blank({1, 2, 3, 5}), 1, 1, table}), "rotary", "even");
  EXPECT_REFUSAL(rotary({qkv, 1, 1, blank({1, 2, 2})}), "rotary", "table", "[2, 2, 2]");
  EXPECT_REFUSAL(rotary({qkv, 1, 1, blank({2, 2, 2}, DType::bf16)}), "rotary", "fp32");
  EXPECT_REFUSAL(rotary({qkv, 1, 1, table, blank({4})}), "rotary", "both");
}

TEST(Refusal, Attention) {
  const Tensor q = blank({1, 2, 3, 4}), longer = blank({1, 5, 3, 4}), two_heads = blank({1, 2, 2, 4});
  EXPECT_REFUSAL(attention({longer, q, q}), "attention", "Tk >= Tq");
  EXPECT_REFUSAL(attention({q, two_heads, two_heads}), "attention", "3 heads", "2 KV heads");
  EXPECT_REFUSAL(attention({q, q, blank(q.shape(), DType::bf16)}), "attention", "one dtype");
  const AttentionInputs cached = {q, longer, longer};
  EXPECT_REFUSAL(attention_backward({q, longer, longer}, q, cached, attention(cached)),
                 "as many queries as keys");
}

TEST(Refusal, OperandsOnTwoDevices_cuda) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Tensor there = Tensor::zeros({2, 2}, DType::fp32, Device::cuda());
  EXPECT_REFUSAL(matmul(there, blank({2, 2})), "matmul", "one device", "cuda:0");
  EXPECT_REFUSAL(copy_into(there, blank({2, 2})), "copy", "Tensor::to");
  EXPECT_REFUSAL(embedding(there, indices({0})), "embedding", "cuda:0");
  EXPECT_REFUSAL(index_select(there, 0, indices({0})), "index_select", "cuda:0");
  EXPECT_REFUSAL(where_into(there, blank({2}, DType::uint8), there, there), "one device", "cuda:0");
}

TEST(Refusal, ADtypeThatASwitchDoesNotKnowBecomesNoOther) {
  const auto unknown = static_cast<DType>(99);
  EXPECT_REFUSAL(size_of(unknown), "dtype number 99");
  EXPECT_REFUSAL(Tensor::empty({2}, unknown), "dtype number 99");
  EXPECT_REFUSAL(cpu::Reader(blank({2}, DType::int16)), "Reader", "int16");
  EXPECT_REFUSAL(cpu::Writer(blank({2}, DType::int16)), "Writer", "int16");
}

}  // namespace
}  // namespace wg::kernels
