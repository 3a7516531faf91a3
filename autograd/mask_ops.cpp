// Comparisons, and the ops that choose between values by a condition.
#include <cmath>

#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record_copy.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/exact.h>

namespace wg {
namespace {

using detail::VariableOrNumber;
using kernels::Exact;

/// Refuses undefined operands and ones on two devices. Returns an empty result of their common shape.
Tensor broadcast_result(const char* op, DType dtype, std::initializer_list<VariableOrNumber> operands) {
  Shape shape;
  std::optional<Device> device;
  for (const VariableOrNumber& x : operands) {
    if (x.number) continue;
    detail::require_defined(op, {{"an operand", x}});
    WG_REQUIRE(device.value_or(x.device()) == x.device(),
               "{}: needs its tensors on one device, got {} and {}", op, *device, x.device());
    shape = broadcast(shape, x.shape(), op);
    device = x.device();
  }
  WG_REQUIRE(device.has_value(), "{}: needs a tensor, got only numbers", op);
  return Tensor::empty(shape, dtype, *device);
}

Variable comparison(const char* op, Exact relation, const VariableOrNumber& a, const VariableOrNumber& b) {
  const Tensor mask = broadcast_result(op, DType::uint8, {a, b});
  const auto operand = [op](const VariableOrNumber& x, const Variable& other) -> kernels::ExactInput {
    if (!x.number) return x.value();
    return is_float(other.dtype()) ? kernels::number_as(op, other.dtype(), *x.number) : *x.number;
  };
  kernels::exact_into(op, mask, relation, operand(a, b), operand(b, a));
  return detail::record_constant(op, mask, {a, b});
}

Tensor scalar_tensor(double value, DType dtype, Device device) {
  Tensor scalar = Tensor::empty({}, dtype, device);
  kernels::fill(scalar, value);
  return scalar;
}

DType chosen_dtype(const Variable& a, const Variable& b) {
  if (!a.defined() || !b.defined()) return a.defined() ? a.dtype() : b.defined() ? b.dtype() : DType::fp32;
  WG_REQUIRE(a.dtype() == b.dtype() || (is_float(a.dtype()) && is_float(b.dtype())),
             "where: cannot mix {} and {}; cast one of them", a.dtype(), b.dtype());
  return promote(a.dtype(), b.dtype());
}

}  // namespace

Variable eq(const VariableOrNumber& a, const VariableOrNumber& b) {
  return comparison("eq", Exact::eq, a, b);
}
Variable ne(const VariableOrNumber& a, const VariableOrNumber& b) {
  return comparison("ne", Exact::ne, a, b);
}
Variable lt(const VariableOrNumber& a, const VariableOrNumber& b) {
  return comparison("lt", Exact::lt, a, b);
}
Variable le(const VariableOrNumber& a, const VariableOrNumber& b) {
  return comparison("le", Exact::le, a, b);
}
Variable gt(const VariableOrNumber& a, const VariableOrNumber& b) {
  return comparison("gt", Exact::gt, a, b);
}
Variable ge(const VariableOrNumber& a, const VariableOrNumber& b) {
  return comparison("ge", Exact::ge, a, b);
}

Variable where(const Variable& mask, const VariableOrNumber& a, const VariableOrNumber& b) {
  const DType dtype = chosen_dtype(a, b);
  const Tensor y = broadcast_result("where", dtype, {mask, a, b});
  WG_REQUIRE(mask.dtype() == DType::uint8, "where: the mask must be uint8, as a comparison gives, got {}",
             describe(mask.value()));
  const auto operand = [&](const VariableOrNumber& x) {
    return x.number ? scalar_tensor(kernels::number_as("where", dtype, *x.number), dtype, y.device())
                    : x.value();
  };
  if (!is_float(dtype)) {
    WG_REQUIRE(dtype != DType::fp64, "where: does not take fp64; cast it to fp32");
    kernels::exact_into("where", y, Exact::where, mask.value(), operand(a), operand(b));
    // Tokens of which some are masked stay in their documents.
    for (const VariableOrNumber* x : {&b, &a}) {
      if (!x->number && x->value().labels().defined()) y.set_labels(kernels::clone(x->value().labels()));
    }
  } else {
    kernels::where_into(y, mask.value(), operand(a), operand(b));
  }
  return detail::record_copy("where", y, {a, b, mask}, [mask = mask.value()](const Tensor& dy, Sinks& grad) {
    const Tensor zero = scalar_tensor(0, dy.dtype(), dy.device());
    if (grad[0]) kernels::where_into(grad[0], mask, dy, zero);
    if (grad[1]) kernels::where_into(grad[1], mask, zero, dy);
  });
}

Variable clamp(const Variable& x, std::optional<double> min, std::optional<double> max) {
  detail::require_defined("clamp", {{"x", x}});
  WG_REQUIRE(min || max, "clamp: needs a lower or an upper bound");
  WG_REQUIRE(x.dtype() != DType::fp64, "clamp: does not take fp64; cast it to fp32");
  const double low = min ? kernels::number_as("clamp", x.dtype(), *min) : -HUGE_VAL;
  const double high = max ? kernels::number_as("clamp", x.dtype(), *max) : HUGE_VAL;
  if (!is_float(x.dtype())) {
    const Tensor y = Tensor::empty_like(x.value());
    kernels::exact_into("clamp", y, Exact::maximum, x.value(), low);
    kernels::exact_into("clamp", y, Exact::minimum, y, high);
    return detail::record_constant("clamp", y, {x});
  }
  return detail::record_copy("clamp", kernels::clamp(x.value(), low, high), {x},
                             [x = x.value(), low, high](const Tensor& dy, Sinks& grad) {
                               kernels::clamp_backward(grad[0], dy, x, low, high);
                             });
}

}  // namespace wg
