#include <cmath>
#include <numbers>
#include <optional>

#include <widegrad/apps/tools/check/activation.h>
#include <widegrad/apps/tools/check/trial.h>

namespace wg::check {
namespace {

using kernels::Activation;

double exact_gelu(double x) {
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double exact_silu(double x) { return x / (1 + std::exp(-x)); }

struct ActivationCase {
  Activation kind;
  int64_t rows, width;
  Form x, dx;
  std::optional<Form> dbias;
  double deviation = 2;
};

void add_activation(Table& table, const ActivationCase& c) {
  const bool gated = is_gated(c.kind);
  const std::string name =
      fmt::format("{} [{}, {}] {} of deviation {}, dx {}, dbias {}", activation_name(c.kind), c.rows, c.width,
                  c.x, c.deviation, c.dx, c.dbias ? to_string(*c.dbias) : "none");
  table.add(name, [c, gated](Trial& trial) {
    const int64_t in_width = gated ? 2 * c.width : c.width;
    const Operand x = trial.input({c.rows, in_width}, c.x, trial.dice.values(c.rows * in_width, c.deviation));
    const Operand dy = trial.input({c.rows, c.width}, c.x);
    const auto [y, grad, bias_grad] = exact_activation(c.kind, c.width, x.values, dy.values);

    const Noise noise = {c.deviation};
    trial.expect("y", kernels::activate(c.kind, x.tensor), {c.rows, c.width}, c.x.dtype, y, noise);
    const Operand dx = trial.output({c.rows, in_width}, c.dx);
    const Operand dbias = c.dbias ? trial.output({in_width}, *c.dbias) : Operand();
    kernels::activate_backward(c.kind, dx.sink(), dbias.sink(), dy.tensor, x.tensor);
    trial.expect("dx", dx, grad, noise);
    if (c.dbias) trial.expect("dbias", dbias, bias_grad, {c.deviation * std::sqrt(c.rows)});
    if (!gated) {
      kernels::activate_backward(c.kind, dy.tensor, {}, dy.tensor, x.tensor);
      trial.expect("dx in place", dy, grad, noise);
    }
  });
}

void add_fixed_activations(Table& table) {
  for (const Activation kind : {Activation::gelu, Activation::swiglu, Activation::geglu}) {
    for (const DType dtype : {fp32, bf16, fp16}) {
      add_activation(table, {kind, 1, 1, {dtype}, {dtype}, Form{dtype}});
      add_activation(table, {kind, 7, 13, {dtype}, adding(dtype), {}});
      add_activation(table, {kind, 100, 24, {dtype}, {dtype}, adding(fp32)});
      add_activation(table, {kind, 104, 20, {dtype, shifted}, {fp32, ragged}, adding(dtype, spaced)});
      // Far enough out that exp() overflows.
      add_activation(table, {kind, 3, 40, {dtype}, {dtype}, {}, 50});
    }
    add_activation(table, {kind, 40, 768, {bf16}, {bf16}, Form{fp32}});
    add_activation(table, {kind, 520, 264, {bf16}, {bf16}, adding(fp32)});
  }
}

void add_random_activation(Table& table, Dice& dice) {
  add_activation(table, {dice.pick({Activation::gelu, Activation::swiglu, Activation::geglu}), dice.size(40),
                         dice.size(70), dice.input(), dice.sink(),
                         dice.flip() ? std::optional(dice.sink()) : std::nullopt});
}

}  // namespace

ExactActivation exact_activation(Activation kind, int64_t width, const std::vector<double>& x,
                                 const std::vector<double>& dy) {
  const bool gated = is_gated(kind);
  const int64_t in_width = gated ? 2 * width : width;
  const auto f = kind == Activation::swiglu ? exact_silu : exact_gelu;
  ExactActivation exact = {{}, std::vector<double>(x.size()), std::vector<double>(in_width)};
  for (int64_t i = 0; i < std::ssize(dy); ++i) {
    const int64_t at = i / width * in_width + i % width;
    const double factor = gated ? x[at + width] : 1;
    exact.y.push_back(f(x[at]) * factor);
    exact.dx[at] = dy[i] * factor * slope(f, x[at]);
    if (gated) exact.dx[at + width] = dy[i] * f(x[at]);
  }
  for (int64_t i = 0; i < std::ssize(x); ++i) exact.dbias[i % in_width] += exact.dx[i];
  return exact;
}

const Family kActivation = {"activation", add_fixed_activations, add_random_activation};

}  // namespace wg::check
