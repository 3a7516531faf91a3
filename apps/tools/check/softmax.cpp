#include <algorithm>
#include <cmath>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/softmax.h>

namespace wg::check {
namespace {

double log_sum_exp(const double* x, int64_t n) {
  const double most = *std::max_element(x, x + n);
  double total = 0;
  for (int64_t i = 0; i < n; ++i) total += std::exp(x[i] - most);
  return most + std::log(total);
}

struct SoftmaxCase {
  int64_t rows, n;
  Form x, dx;
  bool extreme = false;  ///< Logits whose exp() overflows, with -infinity among them.
  // For cross-entropy.
  LogitOptions options = {};
  bool scale_per_row = false;
};

Operand make_logits(Trial& trial, const SoftmaxCase& c) {
  std::vector<double> values = trial.dice.values(c.rows * c.n, 2, c.extreme ? 200 : 0);
  for (int64_t i = 0; c.extreme && i < std::ssize(values); ++i) {
    if (i % c.n < c.n / 2) values[i] = -HUGE_VAL;
  }
  return trial.input({c.rows, c.n}, c.x, values);
}

std::string softmax_name(const char* op, const SoftmaxCase& c) {
  std::string name =
      fmt::format("{} [{}, {}] {}{}, gradient {}", op, c.rows, c.n, c.x, c.extreme ? " extreme" : "", c.dx);
  if (c.options.soft_cap > 0) name += fmt::format(", cap {}", c.options.soft_cap);
  if (c.options.z_loss > 0) name += fmt::format(", z-loss {}", c.options.z_loss);
  return c.scale_per_row ? name + ", a scale per row" : name;
}

void add_softmax(Table& table, const SoftmaxCase& c) {
  table.add(softmax_name("softmax", c), [c](Trial& trial) {
    const Shape shape = {c.rows, c.n};
    const Operand x = make_logits(trial, c);
    std::vector<double> p;
    for (int64_t row = 0; row < c.rows; ++row) {
      const double shift = log_sum_exp(&x.values[row * c.n], c.n);
      for (int64_t i = 0; i < c.n; ++i) p.push_back(std::exp(x[row * c.n + i] - shift));
    }
    trial.expect("y", kernels::softmax(x.tensor), shape, c.x.dtype, p, {0});

    const Operand y = trial.input(shape, c.x, p), dy = trial.input(shape, c.x),
                  dx = trial.output(shape, c.dx);
    std::vector<double> grad;
    for (int64_t first = 0; first < c.rows * c.n; first += c.n) {
      double expected = 0;
      for (int64_t i = first; i < first + c.n; ++i) expected += y[i] * dy[i];
      for (int64_t i = first; i < first + c.n; ++i) grad.push_back(y[i] * (dy[i] - expected));
    }
    kernels::softmax_backward(dx.sink(), dy.tensor, y.tensor);
    trial.expect("dx", dx, grad, {1 / std::sqrt(c.n)});
  });
}

void add_log_softmax(Table& table, const SoftmaxCase& c) {
  table.add(softmax_name("log_softmax and logsumexp", c), [c](Trial& trial) {
    const Shape shape = {c.rows, c.n};
    const Operand x = make_logits(trial, c), dy = trial.input(shape, c.x),
                  dsums = trial.input({c.rows, 1}, c.x);
    std::vector<double> sums, y, from_y, from_sums;
    for (int64_t row = 0; row < c.rows; ++row) {
      const int64_t first = row * c.n;
      sums.push_back(log_sum_exp(&x.values[first], c.n));
      double total = 0;
      for (int64_t i = first; i < first + c.n; ++i) total += dy[i];
      for (int64_t i = first; i < first + c.n; ++i) {
        y.push_back(x[i] - sums[row]);
        from_y.push_back(dy[i] - std::exp(y[i]) * total);
        from_sums.push_back(dsums[row] * std::exp(y[i]));
      }
    }
    trial.expect("log_softmax", kernels::log_softmax(x.tensor), shape, c.x.dtype, y);
    trial.expect("logsumexp", kernels::logsumexp(x.tensor), {c.rows, 1}, c.x.dtype, sums);
    const Operand dx = trial.output(shape, c.dx), dx_of_sums = trial.output(shape, c.dx);
    kernels::log_softmax_backward(dx.sink(), dy.tensor, x.tensor);
    trial.expect("dx of log_softmax", dx, from_y);
    kernels::logsumexp_backward(dx_of_sums.sink(), dsums.tensor, x.tensor);
    trial.expect("dx of logsumexp", dx_of_sums, from_sums, {0});
  });
}

/// One row's loss. `grad` gets `scale` times its gradient.
double row_cross_entropy(const double* logits, int64_t n, int64_t target, const LogitOptions& options,
                         double scale, double* grad) {
  const double cap = options.soft_cap, z = options.z_loss;
  std::vector<double> x(logits, logits + n);
  for (double& value : x) value = cap > 0 ? cap * std::tanh(value / cap) : value;
  const double shift = log_sum_exp(x.data(), n);
  for (int64_t i = 0; i < n; ++i) {
    grad[i] = scale * ((1 + 2 * z * shift) * std::exp(x[i] - shift) - (i == target));
    if (cap > 0) grad[i] /= std::pow(std::cosh(logits[i] / cap), 2);
  }
  return shift - x[target] + z * shift * shift;
}

void add_cross_entropy(Table& table, const SoftmaxCase& c) {
  table.add(softmax_name("cross_entropy", c), [c](Trial& trial) {
    constexpr double kScale = 0.375;
    const Operand logits = make_logits(trial, c);
    const Operand scales = c.scale_per_row
                               ? trial.input({c.rows}, {fp32, spaced}, trial.dice.values(c.rows, kScale / 2))
                               : trial.input({}, {fp32}, {kScale});
    std::vector<double> chosen, loss(c.rows), grad(c.rows * c.n);
    for (int64_t row = 0; row < c.rows; ++row) {
      int64_t target = row == 0 ? c.n - 1 : trial.dice.between(c.extreme ? c.n / 2 : 0, c.n - 1);
      if (row % 3 == 1) target = row == 1 ? kernels::kIgnoreTarget : -1;
      chosen.push_back(static_cast<double>(target));
      if (target < 0) continue;
      loss[row] = row_cross_entropy(&logits.values[row * c.n], c.n, target, c.options,
                                    scales[c.scale_per_row ? row : 0], &grad[row * c.n]);
    }
    const Tensor targets = trial.input({c.rows}, {int32}, chosen).tensor;
    const Tensor scale = scales.tensor;
    Noise loss_noise = {c.extreme ? 4.0 : 1.0}, grad_noise = {kScale / static_cast<double>(c.n)};
    if (c.options.soft_cap > 0) {
      // A capped logit is a few ulps off, which is a relative error in its probability, and its slope is
      // 1 - tanh^2, whose terms cancel.
      const double largest = std::min<double>(c.options.soft_cap, c.extreme ? 208 : 8);
      loss_noise.terms += largest / 8;
      grad_noise = {grad_noise.terms + kScale / 16, grad_noise.unit + largest * 0x1p-21};
    }

    const Operand losses = trial.output({c.rows}, {fp32});
    kernels::cross_entropy({logits.tensor, targets, losses.tensor, {}, {}, c.options});
    trial.expect("losses alone", losses, loss, loss_noise);
    const Operand dlogits = trial.output({c.rows, c.n}, c.dx);
    kernels::cross_entropy({logits.tensor, targets, {}, dlogits.sink(), scale, c.options});
    trial.expect("dlogits", dlogits, grad, grad_noise);
    const Operand both = trial.output({c.rows}, {fp32});
    kernels::cross_entropy({logits.tensor, targets, both.tensor, logits.tensor, scale, c.options});
    trial.expect("losses", both, loss, loss_noise);
    trial.expect("dlogits in place", logits, grad, grad_noise);
  });
}

void add_fixed_softmaxes(Table& table) {
  for (const auto add : {add_softmax, add_log_softmax, add_cross_entropy}) {
    for (const DType dtype : {fp32, bf16, fp16}) {
      add(table, {1, 1, {dtype}, {dtype}});
      add(table, {7, 65, {dtype, padded}, {dtype, padded}});
      add(table, {7, 768, {dtype, shifted}, adding(dtype, ragged)});
      add(table, {5, 300, {dtype}, adding(fp32), true});
    }
    add(table, {100, 13, {bf16}, {fp32}});
    add(table, {104, 256, {bf16}, {bf16}});
    add(table, {3, 50257, {bf16, padded}, {bf16, padded}});
    add(table, {2, 50257, {fp32}, {fp32}});
  }
  for (const auto add : {add_softmax, add_log_softmax})
    add(table, {7, 13, {bf16, transposed}, adding(fp32, spaced)});
  // With these logits a cap of 3 takes tanh through its whole range, and one of 1000 keeps it near 0.
  for (const LogitOptions options : {LogitOptions{}, {3, 0}, {0, 0.01F}, {30, 0.01F}, {1000, 0}}) {
    add_cross_entropy(table, {7, 67, {bf16, padded}, {bf16, padded}, false, options, true});
    add_cross_entropy(table, {5, 300, {fp32}, adding(fp32, ragged), true, options, true});
  }
  add_cross_entropy(table, {7, 768, {fp32}, {fp32}, false, {3, 0.01F}});
  add_cross_entropy(table, {7, 65, {fp16, shifted}, adding(fp16), false, {3, 0.01F}});
  add_cross_entropy(table, {3, 50257, {bf16, padded}, {bf16, padded}, false, {15, 1e-4F}});
  // A GPU keeps all of a row in shared memory for the first of these, and a part of it for the second.
  for (const int64_t classes : {65541, 151939})
    add_cross_entropy(table, {3, classes, {bf16, padded}, {bf16, padded}});
}

void add_random_softmax(Table& table, Dice& dice) {
  if (dice.flip()) {
    const auto add = dice.pick({add_softmax, add_log_softmax});
    return add(table, {dice.size(8), dice.size(300), dice.input(), dice.sink(), dice.flip()});
  }
  add_cross_entropy(table, {dice.size(8),
                            dice.size(300),
                            {dice.dtype(), dice.row_layout()},
                            {dice.dtype(), dice.row_layout(), dice.flip()},
                            dice.flip(),
                            {dice.pick({0.0F, 0.0F, 2.0F, 30.0F}), dice.pick({0.0F, 0.01F})},
                            dice.flip()});
}

}  // namespace

const Family kSoftmax = {"softmax", add_fixed_softmaxes, add_random_softmax};

}  // namespace wg::check
