#include <cmath>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/reduce.h>

namespace wg::check {
namespace {

struct SumCase {
  Shape shape, kept;
  Form in, out;
  double mean = 0;
};

void add_sum(Table& table, const SumCase& c) {
  table.add(fmt::format("sum {} {} to {} {}", c.shape, c.in, c.kept, c.out), [c](Trial& trial) {
    const Operand x = trial.input(c.shape, c.in, trial.dice.values(c.shape.numel(), 1, c.mean));
    const Operand out = trial.output(c.kept, c.out);
    kernels::sum_into(out.sink(), x.tensor, 0.75F);
    std::vector<double> want(c.kept.numel());
    for (int64_t i = 0; i < c.shape.numel(); ++i) want[broadcast_source(i, c.shape, c.kept)] += 0.75 * x[i];
    trial.expect("out", out, want, {std::sqrt(x.values.size() / want.size())});
  });
}

struct CumsumCase {
  Shape shape;
  int dim;
  bool reverse;
  Form in, out;
};

void add_cumsum(Table& table, const CumsumCase& c) {
  const std::string name =
      fmt::format("cumsum {} {} along {}{} to {}", c.shape, c.in, c.dim, c.reverse ? " reversed" : "", c.out);
  table.add(name, [c](Trial& trial) {
    const int64_t count = c.shape.numel(), n = c.shape[c.dim], inner = contiguous_strides(c.shape)[c.dim];
    // int32 sums soon pass 2^24, and the other terms have one sign, so a serial fp32 sum would drift.
    const Operand x =
        trial.input(c.shape, c.in, trial.dice.values(count, c.in.dtype == int32 ? 1e6 : 0.25, 1));
    const Operand out = trial.output(c.shape, c.out);
    kernels::cumsum_into(out.sink(), x.tensor, c.dim, c.reverse);
    std::vector<double> want = x.values;
    for (int64_t step = 0; step < count; ++step) {
      const int64_t i = c.reverse ? count - 1 - step : step;
      if (step / inner % n > 0) want[i] += want[c.reverse ? i + inner : i - inner];
    }
    trial.expect("out", out, want, is_float(c.in.dtype) ? Noise() : Noise{0, 0});
  });
}

void add_fixed_cumsums(Table& table) {
  for (const bool reverse : {false, true}) {
    for (const DType dtype : {fp32, bf16, fp16, int32, uint8}) {
      const bool floats = is_float(dtype);
      add_cumsum(table, {{1100, 8}, 0, reverse, {dtype}, {floats ? dtype : int32}});
      add_cumsum(table,
                 {{3, 33, 5}, 1, reverse, {dtype, transposed}, {floats ? fp32 : int32, ragged, floats}});
    }
    add_cumsum(table, {{2, 40001}, 1, reverse, {bf16, shifted}, adding(fp32)});
    add_cumsum(table, {{3, 1030}, 0, reverse, {fp32}, {bf16}});
  }
  add_cumsum(table, {{0, 5}, 0, false, {fp32}, {fp32}});
}

void add_fixed_sums(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    for (const int64_t rows : {1, 7, 100, 104}) {
      add_sum(table, {{rows, 24}, {24}, {dtype}, adding(fp32)});
      add_sum(table, {{rows, 13}, {rows, 1}, {dtype}, {dtype}});
    }
    add_sum(table, {{3, 37, 21}, {3, 1, 21}, {dtype, shifted}, adding(dtype, ragged)});
    add_sum(table, {{3, 5, 4, 9}, {5, 1, 9}, {dtype, transposed}, {bf16}});
    add_sum(table, {{7, 143}, {}, {dtype}, {fp32}});
  }
  add_sum(table, {{104, 768}, {768}, {bf16}, {fp32}});
  add_sum(table, {{2, 50257}, {2, 1}, {bf16}, {fp32}});
  add_sum(table, {{3, 9001}, {9001}, {fp32}, adding(bf16)});
  add_sum(table, {{20000, 3}, {3}, {bf16}, {fp32}, 1});
  add_sum(table, {{200001}, {}, {fp32}, {fp32}, 1});
  add_sum(table, {{0, 5}, {5}, {fp32}, {fp32}});
  add_sum(table, {{0, 5}, {5}, {bf16}, adding(fp32)});
  add_fixed_cumsums(table);
}

void add_random_sum(Table& table, Dice& dice) {
  const Shape shape = dice.shape(0, 5);
  if (shape.rank() > 0 && dice.between(0, 2) == 0) {
    const auto dim = static_cast<int>(dice.between(-shape.rank(), shape.rank() - 1));
    if (dice.flip()) return add_cumsum(table, {shape, dim, dice.flip(), dice.input(), dice.sink()});
    return add_cumsum(
        table, {shape, dim, dice.flip(), {dice.pick({int32, uint8}), dice.layout()}, {int32, dice.layout()}});
  }
  add_sum(table, {shape, dice.broadcastable_to(shape), dice.input(), dice.sink()});
}

}  // namespace

const Family kReduce = {"reduce", add_fixed_sums, add_random_sum};

}  // namespace wg::check
