#include <cmath>
#include <optional>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/norm.h>

namespace wg::check {
namespace {

using kernels::NormKind;

constexpr float kNormEpsilon = 1e-3F;

struct NormCase {
  NormKind kind;
  int64_t rows, width;
  Form x, gain;
  bool branch, bias;
  std::optional<Form> dx, dgain, dbias;
  double mean = 0.5;
  bool no_gain = false;
  std::optional<Form> dx_sums = {};
};

struct ExactNorm {
  std::vector<double> y, stats, dx, dgain, dbias;
  /// How much normalising magnifies a rounding error of the input.
  double magnification = 1;
};

ExactNorm exact_norm(const NormCase& c, const std::vector<double>& x, const std::vector<double>& gain,
                     const Operand& bias, const Operand& dy) {
  ExactNorm exact = {.dgain = std::vector<double>(c.width), .dbias = std::vector<double>(c.width)};
  const auto n = static_cast<double>(c.width);
  const double centring = c.kind == NormKind::layer ? 1 : 0;
  for (int64_t first = 0; first < c.rows * c.width; first += c.width) {
    double mean = 0, variance = 0, grad_mean = 0, grad_moment = 0;
    for (int64_t i = 0; i < c.width; ++i) mean += centring * x[first + i] / n;
    for (int64_t i = 0; i < c.width; ++i) variance += std::pow(x[first + i] - mean, 2) / n;
    const double rstd = 1 / std::sqrt(variance + kNormEpsilon);
    exact.stats.insert(exact.stats.end(), {mean, rstd});
    exact.magnification = std::max(exact.magnification, rstd * (1 + std::abs(mean)));
    for (int64_t i = 0; i < c.width; ++i) {
      const double unit = (x[first + i] - mean) * rstd, grad = dy[first + i];
      exact.y.push_back(unit * gain[i] + (c.bias ? bias[i] : 0));
      exact.dgain[i] += grad * unit;
      exact.dbias[i] += grad;
      grad_mean += centring * grad * gain[i] / n;
      grad_moment += grad * gain[i] * unit / n;
    }
    for (int64_t i = 0; i < c.width; ++i) {
      exact.dx.push_back(rstd *
                         (dy[first + i] * gain[i] - grad_mean - (x[first + i] - mean) * rstd * grad_moment));
    }
  }
  return exact;
}

void add_norm(Table& table, const NormCase& c) {
  const auto text = [](const std::optional<Form>& form) { return form ? to_string(*form) : "none"; };
  const std::string name =
      fmt::format("{} norm [{}, {}] {} of mean {}{}, gain {}{}, dx {}, dgain {}, dbias {}, sums of dx {}",
                  c.kind == NormKind::layer ? "layer" : "rms", c.rows, c.width, c.x, c.mean,
                  c.branch ? " + branch" : "", c.no_gain ? "none" : to_string(c.gain),
                  c.bias ? " and bias" : "", text(c.dx), text(c.dgain), text(c.dbias), text(c.dx_sums));
  table.add(name, [c](Trial& trial) {
    const Shape shape = {c.rows, c.width};
    const Operand x = trial.input(shape, c.x, trial.dice.values(shape.numel(), 1, c.mean));
    const Operand branch = trial.input(shape, c.x), dy = trial.input(shape, c.x);
    const Operand gain = trial.input({c.width}, c.gain), bias = trial.input({c.width}, c.gain);
    std::vector<double> input = x.values;
    for (int64_t i = 0; c.branch && i < shape.numel(); ++i) input[i] = round_to(c.x.dtype, x[i] + branch[i]);
    const ExactNorm exact =
        exact_norm(c, input, c.no_gain ? std::vector<double>(c.width, 1) : gain.values, bias, dy);
    const Tensor gains = c.no_gain ? Tensor() : gain.tensor;

    const kernels::NormResult result =
        kernels::norm({c.kind, kNormEpsilon, x.tensor, c.branch ? branch.tensor : Tensor(), gains,
                       c.bias ? bias.tensor : Tensor()});
    const Noise noise = {exact.magnification};
    trial.expect("y", result.y, shape, c.x.dtype, exact.y, noise);
    trial.expect("input", result.input, shape, c.x.dtype, input);
    trial.expect("stats", result.stats, {c.rows, 2}, fp32, exact.stats, noise);

    const Operand dx = c.dx ? trial.output(shape, *c.dx) : Operand();
    const Operand dgain = c.dgain ? trial.output({c.width}, *c.dgain) : Operand();
    const Operand dbias = c.dbias ? trial.output({c.width}, *c.dbias) : Operand();
    const Operand dx_sums = c.dx_sums ? trial.output({c.width}, *c.dx_sums) : Operand();
    kernels::norm_backward({c.kind, dy.tensor, result.input, gains, result.stats, dx.sink(), dgain.sink(),
                            dbias.sink(), dx_sums.sink()});
    if (c.dx) trial.expect("dx", dx, exact.dx, noise);
    if (c.dgain) trial.expect("dgain", dgain, exact.dgain, {exact.magnification * std::sqrt(c.rows)});
    if (c.dbias) trial.expect("dbias", dbias, exact.dbias, {std::sqrt(c.rows)});
    if (!c.dx_sums) return;
    const std::vector<double> stored = dx.tensor.to_vector<double>();
    std::vector<double> sums(c.width);
    for (size_t i = 0; i < stored.size(); ++i) sums[i % c.width] += stored[i];
    trial.expect("sums of dx", dx_sums, sums, {std::sqrt(c.rows)});
  });
}

void add_fixed_norms(Table& table) {
  for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
    for (const DType dtype : {fp32, bf16, fp16}) {
      const Form plain = {dtype};
      add_norm(table, {kind, 1, 1, plain, plain, false, true, plain, plain, plain});
      add_norm(table, {kind, 7, 13, plain, plain, true, false, adding(dtype), adding(fp32), {}});
      add_norm(table, {kind, 7, 768, plain, plain, true, true, adding(dtype), Form{fp32}, adding(fp32)});
      add_norm(table,
               {kind, 5, 40, {dtype, shifted}, {fp32, spaced}, true, true, Form{fp32, ragged}, {}, plain});
    }
    add_norm(table, {kind, 100, 20, {bf16, transposed}, {bf16}, false, true, {}, adding(bf16), adding(bf16)});
    add_norm(table, {kind, 104, 256, {bf16}, {bf16}, true, true, Form{bf16}, adding(fp32), adding(fp32)});
    add_norm(table, {kind, 3, 16, {fp32}, {fp32}, false, false, Form{fp32}, {}, {}});
    add_norm(table, {kind, 2, 9001, {bf16}, {bf16}, true, true, Form{bf16}, Form{fp32}, Form{fp32}});
    add_norm(table, {kind, 3, 2056, {bf16}, {bf16}, true, true, adding(bf16), Form{fp32}, Form{fp32}});
    add_norm(table, {kind, 3, 8192, {bf16}, {bf16}, false, false, Form{bf16}, Form{fp32}, {}});
    for (const int64_t width : {13, 768, 9001})
      add_norm(table, {kind, 3, width, {bf16}, {bf16}, true, false, Form{bf16}, {}, {}, 0.5, true});
    const auto with_sums = [&](int64_t rows, int64_t width, Form dx, std::optional<Form> dbias, Form sums) {
      add_norm(
          table,
          {kind, rows, width, {dx.dtype}, {dx.dtype}, true, true, dx, Form{fp32}, dbias, 0.5, false, sums});
    };
    with_sums(104, 256, adding(bf16), adding(fp32), adding(fp32));
    with_sums(37, 768, {bf16}, {}, {bf16, spaced});
    with_sums(1, 13, adding(fp16), Form{fp32}, {fp32});
    with_sums(5, 9001, adding(fp32), Form{bf16}, adding(fp32));
    // A variance taken as E[x^2] - E[x]^2 cancels here.
    add_norm(table, {kind, 7, 96, {fp32}, {fp32}, false, true, Form{fp32}, Form{fp32}, Form{fp32}, 1000});
  }
}

void add_random_norm(Table& table, Dice& dice) {
  const auto maybe = [&] { return dice.between(0, 3) > 0 ? std::optional(dice.sink()) : std::nullopt; };
  add_norm(table, {dice.pick({NormKind::layer, NormKind::rms}), dice.size(40), dice.size(100), dice.input(),
                   dice.input(), dice.flip(), dice.flip(), maybe(), maybe(), maybe()});
}

}  // namespace

const Family kNorm = {"norm", add_fixed_norms, add_random_norm};

}  // namespace wg::check
