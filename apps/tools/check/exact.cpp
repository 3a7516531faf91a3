#include <cmath>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/exact.h>

namespace wg::check {
namespace {

using kernels::Exact;

struct ExactOp {
  const char* name;
  Exact op;
  bool compares;
  double (*f)(double, double, double);
};

/// a * b + c modulo 2^32, in unsigned arithmetic.
double wrapped_multiply_add(double a, double b, double c) {
  const auto word = [](double x) { return static_cast<uint32_t>(static_cast<int32_t>(x)); };
  return static_cast<int32_t>(word(a) * word(b) + word(c));
}

constexpr ExactOp kExactOps[] = {
    {"eq", Exact::eq, true, [](double a, double b, double) -> double { return a == b; }},
    {"ne", Exact::ne, true, [](double a, double b, double) -> double { return a != b; }},
    {"lt", Exact::lt, true, [](double a, double b, double) -> double { return a < b; }},
    {"le", Exact::le, true, [](double a, double b, double) -> double { return a <= b; }},
    {"gt", Exact::gt, true, [](double a, double b, double) -> double { return a > b; }},
    {"ge", Exact::ge, true, [](double a, double b, double) -> double { return a >= b; }},
    {"maximum", Exact::maximum, false, [](double a, double b, double) { return std::fmax(a, b); }},
    {"minimum", Exact::minimum, false, [](double a, double b, double) { return std::fmin(a, b); }},
    {"where", Exact::where, false, [](double a, double b, double c) { return a != 0 ? b : c; }},
    {"multiply_add", Exact::multiply_add, false, wrapped_multiply_add}};

/// Few values, so that many are equal, and among them integers that fp32 cannot tell apart.
Operand exact_operand(Trial& trial, const Shape& shape, Form form) {
  std::vector<double> values(shape.numel());
  for (double& value : values) {
    value = form.dtype == uint8 ? trial.dice.pick<double>({0, 1})
            : form.dtype == int32
                ? trial.dice.pick<double>({0, 1, -3, 0x1p24, 0x1p24 + 1, INT32_MIN, INT32_MAX})
                : trial.dice.pick<double>({0, -0.0, 1, 0.1, -3, 0x1p24, NAN, -HUGE_VAL});
  }
  return trial.input(shape, form, values);
}

struct ExactCase {
  ExactOp op;
  Shape a_shape, b_shape;
  Form a, b;
  Layout out = dense;
};

void add_exact(Table& table, const ExactCase& c) {
  table.add(fmt::format("{} {} {} and {} {}", c.op.name, c.a_shape, c.a, c.b_shape, c.b), [c](Trial& trial) {
    constexpr double kNumber = 0x1p24 + 3;
    const Shape shape = broadcast(c.a_shape, c.b_shape);
    const Operand a = exact_operand(trial, c.a_shape, c.a), b = exact_operand(trial, c.b_shape, c.b);
    const Operand out = trial.output(shape, {c.op.compares ? uint8 : int32, c.out});
    std::vector<double> want(shape.numel());
    for (int64_t i = 0; i < shape.numel(); ++i) {
      want[i] =
          c.op.f(a[broadcast_source(i, shape, c.a_shape)], b[broadcast_source(i, shape, c.b_shape)], kNumber);
    }
    kernels::exact_into(c.op.name, out.tensor, c.op.op, a.tensor, b.tensor, kNumber);
    trial.expect("out", out, want, {0, 0});
  });
}

void add_places(Table& table, int64_t count, DType dtype) {
  table.add(fmt::format("places [{}] {}", count, dtype), [=](Trial& trial) {
    const Operand out = trial.output({count}, {dtype});
    std::vector<double> want(count);
    for (int64_t i = 0; i < count; ++i) want[i] = round_to(dtype, static_cast<double>(i));
    kernels::exact_into("arange", out.tensor, Exact::place);
    trial.expect("out", out, want, {0, 0});
  });
}

void add_fixed_exact(Table& table) {
  for (const ExactOp& op : kExactOps) {
    add_exact(table, {op, {7, 57}, {7, 57}, {int32}, {int32}});
    add_exact(table, {op, {9, 1}, {13}, {uint8, spaced}, {int32, shifted}, transposed});
    if (!op.compares) continue;
    add_exact(table, {op, {7, 57}, {57}, {bf16, ragged}, {fp32}});
    add_exact(table, {op, {99}, {99}, {int32}, {fp32}});
    add_exact(table, {op, {}, {40}, {fp16}, {fp16}});
  }
  for (const DType dtype : {int32, fp32, bf16}) add_places(table, 777, dtype);
}

void add_random_exact(Table& table, Dice& dice) {
  const ExactOp& op = kExactOps[dice.between(0, std::ssize(kExactOps) - 1)];
  const Shape shape = dice.shape(0, 4);
  const auto form = [&]() -> Form {
    return {op.compares && dice.flip() ? dice.dtype() : dice.pick({int32, uint8}), dice.layout()};
  };
  add_exact(table,
            {op, dice.broadcastable_to(shape), dice.broadcastable_to(shape), form(), form(), dice.layout()});
}

}  // namespace

const Family kExact = {"exact", add_fixed_exact, add_random_exact};

}  // namespace wg::check
