// Products with an add, an activation or its gradient after them, each held to the bounds of the kernels
// apart.
//
// The operands of the activations' products are small multiples of 1/4, so every sum is exact in bf16. It
// then makes no difference whether a kernel rounds the product before it goes on.
#include <cmath>
#include <optional>

#include <widegrad/apps/tools/check/activation.h>
#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/fused_matmul.h>
#include <widegrad/kernels/tuning.h>

namespace wg::check {
namespace {

struct FusedCase {
  int64_t m, n, k;
  Form form;
  bool bias = false;

  std::string name() const {
    return fmt::format("[{}, {}] @ [{}, {}] {}{}", m, k, k, n, form, bias ? " + bias" : "");
  }
};

std::vector<double> exact_product(const Operand& a, const Operand& b, const Operand& bias) {
  const int64_t k = b.tensor.size(0), n = b.tensor.size(1);
  std::vector<double> sums(a.tensor.size(0) * n);
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    sums[i] = bias.tensor.defined() ? bias[i % n] : 0;
    for (int64_t l = 0; l < k; ++l) sums[i] += a[i / n * k + l] * b[l * n + i % n];
  }
  return sums;
}

/// Of -step, 0 and step.
Operand coarse_input(Trial& trial, const Shape& shape, Form form, double step) {
  std::vector<double> values(shape.numel());
  for (double& value : values) value = step * double(trial.dice.between(-1, 1));
  return trial.input(shape, form, std::move(values));
}

void add_product_with_addend(Table& table, const FusedCase& c) {
  table.add(c.name() + " + addend", [c](Trial& trial) {
    const Operand a = trial.input({c.m, c.k}, c.form),
                  b = trial.input({c.k, c.n}, {c.form.dtype, transposed});
    const Operand bias = c.bias ? trial.input({c.n}, c.form) : Operand(),
                  addend = trial.input({c.m, c.n}, c.form);
    std::vector<double> want = exact_product(a, b, bias);
    for (size_t i = 0; i < want.size(); ++i) want[i] += addend.values[i];
    trial.expect("sum", kernels::matmul_add(a.tensor, b.tensor, bias.tensor, addend.tensor), {c.m, c.n},
                 c.form.dtype, want, product_noise(trial, double(c.k + 1), c.bias, c.form.dtype));
  });
}

/// n is the activation's width.
void add_product_with_activation(Table& table, kernels::Activation kind, const FusedCase& c) {
  table.add(fmt::format("{} of {}", activation_name(kind), c.name()), [kind, c](Trial& trial) {
    const kernels::detail::EveryFusion fused;
    const DType dtype = c.form.dtype;
    const Shape narrow = {c.m, c.n}, wide = {c.m, is_gated(kind) ? 2 * c.n : c.n};
    const Operand a = coarse_input(trial, {c.m, c.k}, c.form, 1);
    const Operand up = coarse_input(trial, {c.k, wide[1]}, {dtype, transposed}, 0.25);
    const Operand down = coarse_input(trial, {c.k, c.n}, c.form, 0.25);
    const Operand bias = c.bias ? coarse_input(trial, {wide[1]}, c.form, 0.25) : Operand();
    const std::vector<double> hidden = exact_product(a, up, bias);
    const ExactActivation exact = exact_activation(kind, c.n, hidden, exact_product(a, down, {}));
    // The real cuBLASLt's GELU may use the tanh instruction, which has 11 good bits.
    const bool in_cublas = trial.device().is_cuda() && !is_gated(kind) &&
                           !device_info(trial.device()).name.starts_with("Emulated");
    const Noise noise = {2, in_cublas ? 0x1p-10 : Noise().unit};

    const auto [product, y] = kernels::matmul_activate(kind, a.tensor, up.tensor, bias.tensor);
    trial.expect("product", product, wide, dtype, hidden);
    trial.expect("y", y, narrow, dtype, exact.y, noise);
    const Operand dbias = c.bias ? trial.output({wide[1]}, adding(fp32)) : Operand();
    const Tensor dx = kernels::matmul_activate_backward(kind, dbias.sink(), a.tensor, down.tensor, product);
    trial.expect("dx", dx, wide, dtype, exact.dx, noise);
    if (!c.bias) return;
    // A kernel apart sums dx before it rounds it, and an epilogue leaves it to be summed afterwards.
    std::vector<double> stored(wide[1]);
    const std::vector<double> values = dx.to_vector<double>(), got = dbias.tensor.to_vector<double>();
    for (size_t i = 0; i < values.size(); ++i) stored[i % stored.size()] += values[i];
    const auto distance = [&](const std::vector<double>& sums) {
      double total = 0;
      for (size_t i = 0; i < sums.size(); ++i) total += std::abs(got[i] - dbias.values[i] - sums[i]);
      return total;
    };
    trial.expect("dbias", dbias, distance(stored) < distance(exact.dbias) ? stored : exact.dbias,
                 {2 * std::sqrt(c.m)});
  });
}

void add_fixed_fusions(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    add_product_with_addend(table, {19, 40, 24, {dtype}});
    add_product_with_addend(table, {104, 16, 264, {dtype}, true});
    add_product_with_addend(table, {3, 13, 21, {dtype, ragged}, true});
    add_product_with_activation(table, kernels::Activation::gelu, {37, 72, 24, {dtype}, true});
    add_product_with_activation(table, kernels::Activation::gelu, {5, 16, 8, {dtype}});
    add_product_with_activation(table, kernels::Activation::gelu, {7, 13, 11, {dtype, shifted}, true});
  }
}

void add_fixed_gated(Table& table) {
  for (const auto kind : {kernels::Activation::swiglu, kernels::Activation::geglu}) {
    add_product_with_activation(table, kind, {1, 8, 8, {bf16}});
    add_product_with_activation(table, kind, {128, 128, 64, {bf16}});
    add_product_with_activation(table, kind, {139, 200, 72, {bf16}});
    add_product_with_activation(table, kind, {521, 16, 8, {bf16}});
    add_product_with_activation(table, kind, {20, 24, 16, {bf16}, true});
    add_product_with_activation(table, kind, {7, 12, 16, {bf16}});
    add_product_with_activation(table, kind, {7, 16, 16, {fp16}});
  }
}

FusedCase random_fused_case(Dice& dice, DType dtype) {
  return {dice.size(40), dice.size(70), dice.size(40), {dtype, dice.row_layout()}, dice.flip()};
}

void add_random_fusion(Table& table, Dice& dice) {
  const FusedCase c = random_fused_case(dice, dice.dtype());
  dice.flip() ? add_product_with_addend(table, c)
              : add_product_with_activation(table, kernels::Activation::gelu, c);
}

void add_random_gated(Table& table, Dice& dice) {
  const auto kind = dice.pick({kernels::Activation::swiglu, kernels::Activation::geglu});
  add_product_with_activation(table, kind, random_fused_case(dice, bf16));
}

}  // namespace

const Family kFusedMatmul = {"fused_matmul", add_fixed_fusions, add_random_fusion};
// A row of its own in `doctor`, since training takes these kernels only after autotuning.
const Family kGatedProduct = {"gated_product", add_fixed_gated, add_random_gated};

}  // namespace wg::check
