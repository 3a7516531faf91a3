#include <cmath>
#include <optional>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/rotary.h>

namespace wg::check {
namespace {

constexpr float kHeadEpsilon = 1e-3F;

struct RotaryCase {
  int64_t batch, length, heads, kv_heads, dim;
  Form qkv, dqkv;
  std::optional<Form> dgain;  ///< Given when the heads are normalised.
  int64_t first_position = 0;
  bool per_token = false;   ///< The table has a row for each token, and positions restart.
  int64_t pairs = dim / 2;  ///< That turn.

  int64_t position(int64_t token) const { return first_position + (per_token ? token % 5 : token % length); }
};

Tensor case_table(const RotaryCase& c, const std::vector<double>& frequencies, Device device) {
  const int64_t end = c.first_position + (c.per_token ? 5 : c.length);
  const Tensor rows = kernels::rotary_table(frequencies, end, device);
  if (!c.per_token) return rows.slice(0, c.first_position, end);
  const Tensor table = Tensor::empty({c.batch * c.length, 2, c.pairs}, fp32, device);
  for (int64_t token = 0; token < table.size(0); ++token) {
    table.select(0, token).copy_from(rows.select(0, c.position(token)));
  }
  return table.view({c.batch, c.length, 2, c.pairs});
}

struct ExactRotary {
  std::vector<double> y, dx, dgain[2];
  double largest_rstd = 1;
};

ExactRotary exact_rotary(const RotaryCase& c, const std::vector<double>& frequencies, const Operand& x,
                         const Operand* gains, const Operand& dy) {
  const int64_t all_heads = c.heads + 2 * c.kv_heads, half = c.pairs;
  const auto n = static_cast<double>(c.dim);
  ExactRotary exact = {x.values, dy.values, {std::vector<double>(c.dim), std::vector<double>(c.dim)}};
  for (int64_t row = 0; row < c.batch * c.length * all_heads; ++row) {
    const int64_t head = row % all_heads, position = c.position(row / all_heads);
    if (head >= c.heads + c.kv_heads) continue;
    const int which = head < c.heads ? 0 : 1;
    const double* in = &x.values[row * c.dim];
    double *y = &exact.y[row * c.dim], *dx = &exact.dx[row * c.dim];
    double square = 0, moment = 0;
    for (int64_t i = 0; i < c.dim; ++i) square += in[i] * in[i] / n;
    const double rstd = 1 / std::sqrt(square + kHeadEpsilon);
    for (int64_t i = 0; c.dgain && i < c.dim; ++i) y[i] *= rstd * gains[which][i];
    for (int64_t i = 0; i < half; ++i) {
      const double angle = static_cast<double>(position) * frequencies[i], cos = std::cos(angle),
                   sin = std::sin(angle);
      const double a = y[i], b = y[half + i], da = dx[i], db = dx[half + i];
      y[i] = a * cos - b * sin;
      y[half + i] = a * sin + b * cos;
      dx[i] = da * cos + db * sin;
      dx[half + i] = db * cos - da * sin;
    }
    if (!c.dgain) continue;
    exact.largest_rstd = std::max(exact.largest_rstd, rstd);
    for (int64_t i = 0; i < c.dim; ++i) {
      exact.dgain[which][i] += dx[i] * in[i] * rstd;
      moment += dx[i] * gains[which][i] * in[i] / n;
    }
    for (int64_t i = 0; i < c.dim; ++i)
      dx[i] = rstd * dx[i] * gains[which][i] - in[i] * std::pow(rstd, 3) * moment;
  }
  return exact;
}

void add_rotary(Table& table, const RotaryCase& c) {
  const std::string name =
      fmt::format("rotary [{}, {}, {} + 2 x {}, {}] {}, {} pairs from position {}{}, dqkv {}, dgain {}",
                  c.batch, c.length, c.heads, c.kv_heads, c.dim, c.qkv, c.pairs, c.first_position,
                  c.per_token ? " by token" : "", c.dqkv, c.dgain ? to_string(*c.dgain) : "none");
  table.add(name, [c](Trial& trial) {
    const Shape shape = {c.batch, c.length, c.heads + 2 * c.kv_heads, c.dim};
    const Operand x = trial.input(shape, c.qkv), dy = trial.input(shape, c.qkv);
    const Operand gains[] = {trial.input({c.dim}, c.qkv), trial.input({c.dim}, c.qkv)};
    std::vector<double> frequencies;
    for (int64_t i = 0; i < 2 * c.pairs; i += 2) {
      frequencies.push_back(std::pow(10000.0, -static_cast<double>(i) / static_cast<double>(c.dim)));
    }
    const ExactRotary exact = exact_rotary(c, frequencies, x, gains, dy);

    const kernels::Rotary args = {x.tensor,
                                  c.heads,
                                  c.kv_heads,
                                  case_table(c, frequencies, trial.device()),
                                  c.dgain ? gains[0].tensor : Tensor(),
                                  c.dgain ? gains[1].tensor : Tensor(),
                                  kHeadEpsilon};
    trial.expect("y", kernels::rotary(args), shape, c.qkv.dtype, exact.y);
    const Operand dx = trial.output(shape, c.dqkv);
    const Operand dq_gain = c.dgain ? trial.output({c.dim}, *c.dgain) : Operand();
    const Operand dk_gain = c.dgain ? trial.output({c.dim}, *c.dgain) : Operand();
    kernels::rotary_backward({dx.sink(), dq_gain.sink(), dk_gain.sink()}, dy.tensor, args);
    trial.expect("dqkv", dx, exact.dx, {exact.largest_rstd});
    if (!c.dgain) return;
    const Noise noise = {std::sqrt(c.batch * c.length * c.heads)};
    trial.expect("dq_gain", dq_gain, exact.dgain[0], noise);
    trial.expect("dk_gain", dk_gain, exact.dgain[1], noise);
  });
}

void add_fixed_rotaries(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    for (const std::optional<Form>& dgain : {std::optional<Form>(), std::optional(adding(fp32))}) {
      add_rotary(table, {1, 1, 1, 1, 2, {dtype}, {dtype}, dgain, 257});
      add_rotary(table, {2, 7, 4, 2, 16, {dtype}, {dtype}, dgain});
      add_rotary(table, {1, 5, 3, 1, 10, {dtype, shifted}, adding(dtype, ragged), dgain, 3});
      add_rotary(table, {3, 7, 2, 1, 16, {dtype}, {dtype}, dgain, 0, true});
      // Only the start of a head turns.
      add_rotary(table, {2, 5, 2, 1, 64, {dtype}, {dtype}, dgain, 0, true, 8});
      add_rotary(table, {1, 4, 2, 1, 28, {dtype, ragged}, adding(fp32), dgain, 5, false, 3});
    }
    // A q or a k alone.
    add_rotary(table, {2, 6, 3, 0, 16, {dtype}, {dtype}});
    add_rotary(table, {2, 6, 2, 0, 10, {dtype, padded}, adding(fp32, ragged), {}, 2, true});
  }
  add_rotary(table, {2, 52, 2, 1, 64, {bf16}, {bf16}, Form{fp32}});
  add_rotary(table, {3, 90, 4, 1, 64, {bf16}, {bf16}, adding(fp32)});
  add_rotary(table, {1, 3, 2, 1, 600, {fp32}, {fp32}, Form{fp32}});
  add_rotary(table, {1, 3, 2, 1, 600, {bf16}, {bf16}, Form{fp32}, 0, false, 75});
  add_rotary(table, {1, 3, 2, 2, 128, {bf16}, {fp32}, adding(bf16), 4093});
  add_rotary(table, {1, 2, 1, 1, 24, {fp32}, {fp32}, {}, 8190});
}

void add_random_rotary(Table& table, Dice& dice) {
  const int64_t kv_heads = dice.between(1, 2), half = dice.size(20);
  add_rotary(table, {dice.between(1, 3), dice.size(8), kv_heads * dice.between(1, 3), kv_heads, 2 * half,
                     dice.input(), dice.sink(), dice.flip() ? std::optional(dice.sink()) : std::nullopt,
                     dice.between(0, 50), dice.flip(), dice.flip() ? half : dice.between(1, half)});
}

}  // namespace

const Family kRotary = {"rotary", add_fixed_rotaries, add_random_rotary};

}  // namespace wg::check
