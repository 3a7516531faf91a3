#include <algorithm>
#include <cmath>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/elementwise.h>

namespace wg::check {
namespace {

using kernels::Binary;
using kernels::Unary;

template <class Op, class Function>
struct ElementwiseRule {
  const char* name;
  Op op;
  bool positive;  ///< Whether its arguments have to be.
  Function* f;
};
using UnaryRule = ElementwiseRule<Unary, double(double)>;
using BinaryRule = ElementwiseRule<Binary, double(double, double)>;

constexpr UnaryRule kUnaryRules[] = {
    {"exp", Unary::exp, false, [](double x) { return std::exp(x); }},
    {"log", Unary::log, true, [](double x) { return std::log(x); }},
    {"sqrt", Unary::sqrt, true, [](double x) { return std::sqrt(x); }},
    {"rsqrt", Unary::rsqrt, true, [](double x) { return 1 / std::sqrt(x); }},
    {"tanh", Unary::tanh, false, [](double x) { return std::tanh(x); }},
    {"sigmoid", Unary::sigmoid, false, [](double x) { return 1 / (1 + std::exp(-x)); }},
    {"relu", Unary::relu, false, [](double x) { return std::fmax(x, 0.0); }},
    {"silu", Unary::silu, false, [](double x) { return x / (1 + std::exp(-x)); }},
    {"abs", Unary::abs, false, [](double x) { return std::fabs(x); }},
    {"sin", Unary::sin, false, [](double x) { return std::sin(x); }},
    {"cos", Unary::cos, false, [](double x) { return std::cos(x); }},
    {"log_sigmoid", Unary::log_sigmoid, false, [](double x) { return std::log(1 / (1 + std::exp(-x))); }},
    {"softplus", Unary::softplus, false, [](double x) { return std::log(1 + std::exp(x)); }}};

constexpr BinaryRule kBinaryRules[] = {
    {"add", Binary::add, false, [](double a, double b) { return a + b; }},
    {"subtract", Binary::subtract, false, [](double a, double b) { return a - b; }},
    {"multiply", Binary::multiply, false, [](double a, double b) { return a * b; }},
    {"divide", Binary::divide, true, [](double a, double b) { return a / b; }},
    {"maximum", Binary::maximum, false, [](double a, double b) { return std::fmax(a, b); }},
    {"minimum", Binary::minimum, false, [](double a, double b) { return std::fmin(a, b); }},
    {"power", Binary::power, true, [](double a, double b) { return std::pow(a, b); }}};

Operand argument(Trial& trial, const Shape& shape, Form form, bool positive) {
  return trial.input(shape, form, trial.dice.values(shape.numel(), positive ? 0.25 : 1, positive ? 1.25 : 0));
}

struct UnaryCase {
  UnaryRule rule;
  Shape shape;
  Form x, dy, dx;
};

void add_unary(Table& table, const UnaryCase& c) {
  table.add(fmt::format("{} {} {}, dy {}, dx {}", c.rule.name, c.shape, c.x, c.dy, c.dx), [c](Trial& trial) {
    const Operand x = argument(trial, c.shape, c.x, c.rule.positive), dy = trial.input(c.shape, c.dy);
    const Operand dx = trial.output(c.shape, c.dx);
    std::vector<double> y, grad;
    for (int64_t i = 0; i < c.shape.numel(); ++i) {
      y.push_back(c.rule.f(x[i]));
      grad.push_back(dy[i] * slope(c.rule.f, x[i]));
    }
    trial.expect("y", kernels::unary(c.rule.op, x.tensor), c.shape, c.x.dtype, y);
    kernels::unary_backward(c.rule.op, dx.sink(), dy.tensor, x.tensor);
    trial.expect("dx", dx, grad);
  });
}

struct BinaryCase {
  BinaryRule rule;
  Shape a_shape, b_shape;
  Form a, b, out, da, db;
};

void add_binary(Table& table, const BinaryCase& c) {
  const std::string name = fmt::format("{} {} {} and {} {} to {}, da {}, db {}", c.rule.name, c.a_shape, c.a,
                                       c.b_shape, c.b, c.out, c.da, c.db);
  table.add(name, [c](Trial& trial) {
    const Shape shape = broadcast(c.a_shape, c.b_shape);
    const Operand a = argument(trial, c.a_shape, c.a, c.rule.positive);
    const Operand b = argument(trial, c.b_shape, c.b, c.rule.positive), dy = trial.input(shape, c.a);
    std::vector<double> y, a_grad(a.values.size()), b_grad(b.values.size());
    for (int64_t i = 0; i < shape.numel(); ++i) {
      const int64_t ia = broadcast_source(i, shape, c.a_shape), ib = broadcast_source(i, shape, c.b_shape);
      y.push_back(c.rule.f(a[ia], b[ib]));
      a_grad[ia] += dy[i] * slope([&](double x) { return c.rule.f(x, b[ib]); }, a[ia]);
      b_grad[ib] += dy[i] * slope([&](double x) { return c.rule.f(a[ia], x); }, b[ib]);
    }
    trial.expect("y", kernels::binary(c.rule.op, a.tensor, b.tensor), shape, promote(c.a.dtype, c.b.dtype),
                 y);
    const Operand out = trial.output(shape, c.out);
    kernels::binary_into(out.sink(), c.rule.op, a.tensor, b.tensor);
    trial.expect("out", out, y);
    const Operand da = trial.output(c.a_shape, c.da), db = trial.output(c.b_shape, c.db);
    kernels::binary_backward(c.rule.op, da.sink(), db.sink(), dy.tensor, a.tensor, b.tensor);
    trial.expect("da", da, a_grad, {std::sqrt(y.size() / a_grad.size())});
    trial.expect("db", db, b_grad, {std::sqrt(y.size() / b_grad.size())});
  });
}

void add_in_place_affine(Table& table, const Shape& shape, Form form) {
  table.add(fmt::format("affine in place {} {}", shape, form), [=](Trial& trial) {
    const Operand x = trial.input(shape, form);
    kernels::affine_into(x.sink(), x.tensor, 0.75F, -2);
    std::vector<double> want;
    for (const double value : x.values) want.push_back(0.75 * value - 2);
    trial.expect("x", x, want);
  });
}

void add_clamp(Table& table, const Shape& shape, Form form, Form sink) {
  table.add(fmt::format("clamp {} {}, dx {}", shape, form, sink), [=](Trial& trial) {
    constexpr double kLow = -0.5, kHigh = 0.75;
    std::vector<double> values = trial.dice.values(shape.numel()), y, grad;
    for (double& value : values) value = trial.dice.pick({value, value, kLow, kHigh});
    const Operand x = trial.input(shape, form, values), dy = trial.input(shape, form);
    for (int64_t i = 0; i < shape.numel(); ++i) {
      y.push_back(std::clamp(x[i], kLow, kHigh));
      grad.push_back(y[i] == x[i] ? dy[i] : 0);
    }
    trial.expect("y", kernels::clamp(x.tensor, kLow, kHigh), shape, form.dtype, y, {0, 0});
    const Operand dx = trial.output(shape, sink);
    kernels::clamp_backward(dx.sink(), dy.tensor, x.tensor, kLow, kHigh);
    trial.expect("dx", dx, grad);
  });
}

void add_where(Table& table, const Shape& shape, const Shape& mask_shape, const Shape& kept, Form form,
               Form sink) {
  table.add(
      fmt::format("where {} of {} {} to {} {}", mask_shape, shape, form, kept, sink), [=](Trial& trial) {
        const Operand mask =
            trial.input(mask_shape, {uint8, form.layout}, trial.dice.values(mask_shape.numel(), 0.25, 1));
        const Operand a = trial.input(shape, form), b = trial.input({}, {fp32}),
                      out = trial.output(kept, sink);
        std::vector<double> want(kept.numel());
        for (int64_t i = 0; i < shape.numel(); ++i) {
          want[broadcast_source(i, shape, kept)] +=
              mask[broadcast_source(i, shape, mask_shape)] != 0 ? a[i] : b[0];
        }
        kernels::where_into(out.sink(), mask.tensor, a.tensor, b.tensor);
        trial.expect("out", out, want, {std::sqrt(shape.numel() / kept.numel())});
      });
}

void add_non_finite_count(Table& table, DType dtype) {
  table.add(fmt::format("count_non_finite {}", dtype), [=](Trial& trial) {
    std::vector<double> values = trial.dice.values(1001);
    values[0] = HUGE_VAL;
    values[500] = -HUGE_VAL;
    values[1000] = std::nan("");
    const int64_t count = kernels::count_non_finite(trial.input({7, 143}, {dtype, ragged}, values).tensor);
    trial.expect("count", trial.input({}, {int64}, {static_cast<double>(count)}), {3}, {0, 0});
  });
}

void add_fixed_elementwise(Table& table) {
  for (const UnaryRule& rule : kUnaryRules) {
    add_unary(table, {rule, {7, 157}, {fp32}, {fp32}, {fp32}});
    add_unary(table, {rule, {104, 8}, {bf16}, {bf16}, adding(fp32)});
    add_unary(table, {rule, {3, 13}, {fp16, transposed}, {fp16, shifted}, adding(fp16, ragged)});
  }
  for (const BinaryRule& rule : kBinaryRules) {
    add_binary(table, {rule, {7, 157}, {7, 157}, {fp32}, {fp32}, {fp32}, {fp32}, {fp32}});
    add_binary(table, {rule, {100, 24}, {24}, {bf16}, {bf16}, adding(bf16), {bf16}, adding(fp32)});
    add_binary(table,
               {rule, {3, 1, 5}, {4, 1}, {fp16, spaced}, {bf16}, {fp16, ragged}, adding(fp16), {bf16}});
    add_binary(table,
               {rule, {}, {2, 33}, {fp32}, {bf16, shifted}, {bf16, shifted}, {fp32}, {bf16, transposed}});
  }
  add_in_place_affine(table, {3, 12000}, {bf16});
  add_in_place_affine(table, {7, 13}, adding(fp32, transposed));
  for (const DType dtype : {fp32, bf16, fp16}) {
    add_clamp(table, {7, 57}, {dtype}, {dtype});
    add_clamp(table, {3, 13}, {dtype, transposed}, adding(fp32, ragged));
    add_where(table, {7, 57}, {7, 57}, {7, 57}, {dtype, shifted}, {dtype});
    add_where(table, {40, 24}, {40, 1}, {24}, {dtype, ragged}, adding(fp32));
    add_non_finite_count(table, dtype);
  }
}

void add_random_elementwise(Table& table, Dice& dice) {
  const Shape shape = dice.shape(0, 4);
  if (dice.flip()) {
    const UnaryRule& rule = kUnaryRules[dice.between(0, std::ssize(kUnaryRules) - 1)];
    return add_unary(table, {rule, shape, dice.input(), dice.input(), dice.sink()});
  }
  const BinaryRule& rule = kBinaryRules[dice.between(0, std::ssize(kBinaryRules) - 1)];
  add_binary(table, {rule, dice.broadcastable_to(shape), dice.broadcastable_to(shape), dice.input(),
                     dice.input(), dice.sink(), dice.sink(), dice.sink()});
}

}  // namespace

const Family kElementwise = {"elementwise", add_fixed_elementwise, add_random_elementwise};

}  // namespace wg::check
