#include <algorithm>
#include <cmath>
#include <numeric>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/topk.h>

namespace wg::check {
namespace {

struct TopCase {
  Shape shape;
  int dim;
  int64_t k;
  Form x;
  bool largest = true;
  bool awkward = false;  ///< Most values are the dtype's special ones, and so tie.
};

std::vector<double> values_to_rank(Dice& dice, const TopCase& c) {
  // Neighbouring integers of this size are equal in fp32.
  std::vector<double> values =
      c.x.dtype == int32 ? dice.values(c.shape.numel(), 50, 0x1p30) : dice.values(c.shape.numel());
  for (double& value : values) {
    if (c.x.dtype == uint8) {
      value = value > 0 ? 1 : 0;
    } else if (c.awkward && c.x.dtype == int32) {
      value = dice.pick<double>({INT32_MIN, INT32_MAX, -1, 0, value, -value});
    } else if (c.awkward) {
      value = dice.pick<double>({NAN, -NAN, HUGE_VAL, -HUGE_VAL, 0.0, -0.0, value, value * 0x1p-128});
    }
  }
  return values;
}

void add_top(Table& table, const TopCase& c) {
  const std::string name = fmt::format("{} {} along {} of {} {}{}", c.k, c.largest ? "largest" : "smallest",
                                       c.dim, c.shape, c.x, c.awkward ? ", awkward" : "");
  table.add(name, [c](Trial& trial) {
    const Operand x = trial.input(c.shape, c.x, values_to_rank(trial.dice, c));
    const int64_t n = c.shape[c.dim], inner = contiguous_strides(c.shape)[c.dim];
    const Shape shape = c.shape.with(c.dim, c.k);
    const auto below = [](double a, double b) { return a < b || (!std::isnan(a) && std::isnan(b)); };
    std::vector<double> want(shape.numel());
    std::vector<int64_t> order(n);
    for (int64_t line = 0; line < c.shape.without(c.dim).numel(); ++line) {
      const int64_t outer = line / inner, lane = line % inner;
      const auto at = [&](int64_t i) { return x[(outer * n + i) * inner + lane]; };
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](int64_t i, int64_t j) {
        return c.largest ? below(at(j), at(i)) : below(at(i), at(j));
      });
      for (int64_t i = 0; i < c.k; ++i)
        want[(outer * c.k + i) * inner + lane] = static_cast<double>(order[i]);
    }
    trial.expect("indices", kernels::top_indices("topk", x.tensor, c.k, c.dim, c.largest), shape, int32, want,
                 {0, 0});
  });
}

void add_fixed_tops(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16, int32, uint8}) {
    add_top(table, {{300, 8}, 1, 2, {dtype}});
    add_top(table, {{3, 45}, 1, 45, {dtype, shifted}, true, true});
    add_top(table, {{2, 21, 3}, 1, 20, {dtype, ragged}, false, true});
  }
  add_top(table, {{1, 150001}, 1, 1, {bf16}});
  // The last piece of a row is shorter than k, in the first merge and in the second.
  add_top(table, {{2, 4099}, 1, 7, {fp32}});
  add_top(table, {{2, 4099}, 1, 3, {int32}, false, true});
  // More than a piece holds, up to a whole sort.
  add_top(table, {{530}, 0, 530, {bf16}, false});
  add_top(table, {{4, 5}, 0, 0, {fp32}});
  add_top(table, {{0, 5}, 1, 2, {fp32}});
}

void add_random_top(Table& table, Dice& dice) {
  const Shape shape = dice.flip() ? dice.shape(1, 3) : Shape{dice.size(1200)};
  const auto dim = static_cast<int>(dice.between(-shape.rank(), shape.rank() - 1));
  add_top(table, {shape,
                  dim,
                  dice.between(1, std::min<int64_t>(shape[dim], 12)),
                  {dice.pick({fp32, bf16, fp16, int32, uint8}), dice.layout()},
                  dice.flip(),
                  dice.flip()});
}

}  // namespace

const Family kTopk = {"topk", add_fixed_tops, add_random_top};

}  // namespace wg::check
