#include <cmath>
#include <optional>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/matmul.h>

namespace wg::check {
namespace {

struct MatmulCase {
  int64_t m, n, k;
  Form a, b, out;
  std::optional<Form> bias;
  Shape a_batch, b_batch, out_batch;
};

void add_matmul(Table& table, const MatmulCase& c) {
  const Shape a_shape = c.a_batch.inserted(-1, c.m).inserted(-1, c.k);
  const Shape b_shape = c.b_batch.inserted(-1, c.k).inserted(-1, c.n);
  const Shape out_shape = c.out_batch.inserted(-1, c.m).inserted(-1, c.n);
  const std::string name = fmt::format("{} {} @ {} {}{} to {} {}", a_shape, c.a, b_shape, c.b,
                                       c.bias ? " + bias " + to_string(*c.bias) : "", out_shape, c.out);
  table.add(name, [=](Trial& trial) {
    const Operand a = trial.input(a_shape, c.a), b = trial.input(b_shape, c.b);
    const Operand bias = c.bias ? trial.input({c.n}, *c.bias) : Operand();
    const Shape batch = broadcast(c.a_batch, c.b_batch);
    std::vector<double> want(out_shape.numel());
    for (int64_t index = 0; index < batch.numel(); ++index) {
      const double* left = a.values.data() + broadcast_source(index, batch, c.a_batch) * c.m * c.k;
      const double* right = b.values.data() + broadcast_source(index, batch, c.b_batch) * c.k * c.n;
      double* result = want.data() + broadcast_source(index, batch, c.out_batch) * c.m * c.n;
      for (int64_t i = 0; i < c.m; ++i) {
        for (int64_t l = 0; l < c.k; ++l) {
          for (int64_t j = 0; j < c.n; ++j) result[i * c.n + j] += left[i * c.k + l] * right[l * c.n + j];
        }
      }
    }
    for (int64_t i = 0; c.bias && i < std::ssize(want); ++i) want[i] += bias[i % c.n];

    const Operand out = trial.output(out_shape, c.out);
    kernels::matmul_into(out.sink(), a.tensor, b.tensor, bias.tensor);
    const auto depth = static_cast<double>(c.k * batch.numel()) / static_cast<double>(c.out_batch.numel());
    trial.expect("out", out, want, product_noise(trial, depth, c.bias.has_value(), c.out.dtype));
  });
}

void add_fixed_matmuls(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    const Form plain = {dtype}, turned = {dtype, transposed};
    for (const Form& a : {plain, turned}) {
      for (const Form& b : {plain, turned}) {
        add_matmul(table, {104, 40, 24, a, b, plain});
        add_matmul(table, {100, 13, 21, a, b, adding(fp32)});
        add_matmul(table, {7, 33, 300, a, b, adding(dtype), plain});
        add_matmul(table, {1, 37, 70, a, b, {fp32}, plain});
        add_matmul(table, {3, 1, 19, a, b, plain});
        add_matmul(table, {9, 8, 16, a, b, plain, {}, {2, 3}, {2, 3}, {2, 3}});
      }
    }
    add_matmul(table, {1, 1, 1, plain, plain, plain});
    add_matmul(table, {13, 7, 1, plain, plain, adding(fp32)});
    add_matmul(table, {16, 24, 32, plain, turned, plain, plain});
    add_matmul(table,
               {16, 24, 32, {dtype, shifted}, {dtype, ragged}, {dtype, shifted}, Form{dtype, shifted}});
    add_matmul(table, {16, 21, 30, {dtype, padded}, {dtype, padded}, adding(dtype, padded), Form{fp32}});
    add_matmul(table, {7, 9, 11, {dtype, spaced}, {dtype, spaced}, adding(fp32, spaced)});
    add_matmul(table, {16, 24, 8, turned, plain, adding(fp32, transposed)});
    // A linear layer on a batch of sequences, and gradients that sum over a batch.
    add_matmul(table, {7, 16, 24, plain, turned, plain, plain, {3}, {}, {3}});
    add_matmul(table, {16, 24, 7, turned, plain, adding(fp32), {}, {3}, {3}, {}});
    add_matmul(table, {5, 6, 7, plain, plain, plain, {}, {2, 1}, {3}, {1, 3}});
    add_matmul(table, {5, 6, 7, plain, plain, plain, plain, {}, {4}, {4}});
  }
  add_matmul(table, {7, 9, 11, {bf16}, {fp32}, {fp32}});
  add_matmul(table, {7, 9, 11, {fp32}, {fp32}, adding(bf16)});
  add_matmul(table, {7, 9, 11, {bf16}, {bf16}, {fp16}});
  add_matmul(table, {7, 9, 0, {bf16}, {bf16}, {bf16}, Form{bf16}});
  add_matmul(table, {7, 9, 0, {bf16}, {bf16}, adding(fp32)});
  add_matmul(table, {0, 9, 5, {bf16}, {bf16}, {bf16}});
  // Real widths: a layer's three products, then the head's, with its padded rows of logits.
  add_matmul(table, {7, 768, 768, {bf16}, {bf16, transposed}, {bf16}, Form{bf16}});
  add_matmul(table, {7, 264, 768, {bf16}, {bf16}, {bf16}});
  add_matmul(table, {768, 104, 100, {bf16, transposed}, {bf16}, adding(fp32)});
  add_matmul(table, {3, 50257, 8, {bf16}, {bf16, transposed}, {bf16, padded}});
  add_matmul(table, {5, 8, 50257, {bf16, padded}, {bf16}, {bf16}});
  add_matmul(table, {50257, 8, 3, {bf16, transposed}, {bf16}, adding(fp32)});
}

void add_random_matmul(Table& table, Dice& dice) {
  const DType dtype = dice.dtype();
  MatmulCase c = {dice.size(40),          dice.size(40),          dice.size(40),
                  {dtype, dice.layout()}, {dtype, dice.layout()}, dice.sink()};
  const Shape batch = dice.pick<Shape>({{}, {}, {3}, {2, 3}});
  c.a_batch = dice.broadcastable_to(batch);
  c.b_batch = dice.broadcastable_to(batch);
  c.out_batch = broadcast(c.a_batch, c.b_batch);
  if (dice.flip()) {
    c.bias = dice.input();
  } else {
    c.out_batch = dice.broadcastable_to(c.out_batch);
  }
  add_matmul(table, c);
}

}  // namespace

Noise product_noise(const Trial& trial, double depth, bool has_bias, DType dtype) {
  // Tensor cores truncate their running sum, so past some depth the error grows in step with it.
  const Noise noise = {std::sqrt(depth + 1) * std::max(1.0, depth / 1024)};
  if (!trial.device().is_cuda() || !has_bias || dtype == fp32) return noise;
  // cuBLASLt may round the product and add the bias, which is at most 3.5, in a second kernel.
  const double unit = noise.unit + rounding_error(dtype);
  return {3.5 + noise.terms * noise.unit / unit, unit};
}

const Family kMatmul = {"matmul", add_fixed_matmuls, add_random_matmul};

}  // namespace wg::check
