#include <cmath>
#include <limits>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/copy.h>

namespace wg::check {
namespace {

constexpr Noise kBitExact = {0, 0};

struct CopyCase {
  Shape shape, source;
  Form in, out;
};

void add_copy(Table& table, const CopyCase& c) {
  table.add(fmt::format("copy {} {} to {} {}", c.source, c.in, c.shape, c.out), [c](Trial& trial) {
    // Between 30 and 170, which every dtype can hold.
    const bool floats = is_float(c.in.dtype) && is_float(c.out.dtype);
    const Operand x = trial.input(c.source, c.in, trial.dice.values(c.source.numel(), 20, floats ? 0 : 100));
    const Operand out = trial.output(c.shape, c.out);
    kernels::copy_into(out.sink(), x.tensor);
    std::vector<double> want(c.shape.numel());
    for (int64_t i = 0; i < std::ssize(want); ++i) {
      const double value = x[broadcast_source(i, c.shape, c.source)];
      want[i] = c.out.add ? value : round_to(c.out.dtype, value);
    }
    trial.expect("out", out, want, c.out.add ? Noise{} : kBitExact);
  });
}

void add_fill(Table& table, const Shape& shape, Form form) {
  table.add(fmt::format("fill {} {}", shape, form), [=](Trial& trial) {
    for (const double value : {0.0, 37.3}) {
      const Operand out = trial.output(shape, form);
      kernels::fill(out.tensor, value);
      trial.expect("out", out, std::vector(shape.numel(), round_to(form.dtype, value)), kBitExact);
    }
  });
}

void add_special_values(Table& table, DType from, DType to) {
  table.add(fmt::format("cast ties, subnormals, infinities and NaN from {} to {}", from, to),
            [=](Trial& trial) {
              std::vector<double> values;
              for (const double value : {0.0, 1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 0x1p-24,
                                         0x1p-25, 0x3p-25, 0x1p-14 - 0x1p-26, 65504.0, 65519.0, 65520.0,
                                         3.4e38, HUGE_VAL, std::numeric_limits<double>::quiet_NaN()}) {
                values.insert(values.end(), {value, -value});
              }
              const Operand x = trial.input({std::ssize(values)}, {from}, values);
              for (size_t i = 0; i < values.size(); ++i) values[i] = round_to(to, x.values[i]);
              trial.expect("y", kernels::cast(x.tensor, to), x.tensor.shape(), to, values, kBitExact);
            });
}

void add_fixed_copies(Table& table) {
  for (const DType from : {fp32, bf16, fp16}) {
    for (const DType to : {fp32, bf16, fp16}) {
      add_copy(table, {{7, 333}, {7, 333}, {from}, {to}});
      add_copy(table, {{3, 104}, {3, 104}, {from, shifted}, adding(to)});
      add_copy(table, {{2, 7, 13}, {2, 7, 13}, {from, transposed}, adding(to, ragged)});
      add_special_values(table, from, to);
    }
  }
  for (const DType other : {fp64, int64, int32, int16, uint8}) {
    add_copy(table, {{5, 21}, {5, 21}, {other, transposed}, {other}});
    add_copy(table, {{5, 21}, {5, 21}, {other}, {bf16}});
    add_copy(table, {{5, 21}, {21}, {fp32}, {other, padded}});
    add_fill(table, {5, 21}, {other, ragged});
  }
  add_copy(table, {{}, {}, {fp32}, {bf16}});
  add_copy(table, {{0, 5}, {5}, {fp32}, {bf16}});
  add_copy(table, {{4, 7, 16}, {}, {fp32}, adding(bf16)});
  add_copy(table, {{4, 7, 16}, {4, 1, 16}, {bf16, padded}, {bf16, padded}});
  add_copy(table, {{70, 300}, {70, 300}, {bf16, transposed}, {bf16}});
  add_copy(table, {{2, 2, 2, 2, 2, 2, 2, 3}, {2, 1, 2, 1, 2, 1, 2, 3}, {fp32, spaced}, {fp16, transposed}});
  add_copy(table, {{50257}, {50257}, {fp32}, {bf16, shifted}});
  for (const DType dtype : {fp32, bf16, fp16}) {
    for (const Layout layout : {dense, shifted, spaced}) add_fill(table, {7, 157}, {dtype, layout});
  }
}

void add_random_copy(Table& table, Dice& dice) {
  const Shape shape = dice.shape(0, 4);
  add_copy(table, {shape, dice.flip() ? shape : dice.broadcastable_to(shape), dice.input(), dice.sink()});
}

}  // namespace

const Family kCopy = {"copy", add_fixed_copies, add_random_copy};

}  // namespace wg::check
