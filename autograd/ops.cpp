// Arithmetic, reductions and matmul. view_ops.cpp has the ops that only move elements.
#include <mutex>

#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/kernels/softmax.h>

namespace wg {
namespace {

using kernels::Binary;
using kernels::Unary;

Variable unary_op(const char* name, Unary op, const Variable& x) {
  detail::require_defined(name, {{"x", x}});
  return record(name, kernels::unary(op, x.value()), {x}, [op, x = x.value()](const Tensor& dy, Sinks& grad) {
    kernels::unary_backward(op, grad[0], dy, x);
  });
}

Tensor binary_value(const char* name, Binary op, const Variable& a, const Variable& b,
                    std::optional<DType> dtype = {}) {
  detail::require_defined(name, {{"the first operand", a}, {"the second operand", b}});
  Tensor y = Tensor::empty(broadcast(a.shape(), b.shape(), name),
                           dtype.value_or(promote(a.dtype(), b.dtype())), a.device());
  kernels::binary_into(y, op, a.value(), b.value());
  return y;
}

Variable binary_op(const char* name, Binary op, const Variable& a, const Variable& b,
                   std::optional<DType> dtype = {}) {
  // A constant multiple's gradient does not depend on the value that is multiplied.
  if (detail::can_defer(a, b) && ((op == Binary::multiply && !needs_grad({a})) ||
                                  ((op == Binary::multiply || op == Binary::divide) && !needs_grad({b})))) {
    return detail::defer([=](const auto& x, const auto& y) { return binary_op(name, op, x, y, dtype); }, a,
                         b);
  }
  return record(name, binary_value(name, op, a, b, dtype), {a, b},
                [op, a = a.value(), b = b.value()](const Tensor& dy, Sinks& grad) {
                  kernels::binary_backward(op, grad[0], grad[1], dy, a, b);
                });
}

Variable scalar_beside(const Variable& x, float value) {
  Tensor scalar = Tensor::empty({}, DType::fp32, x.device());
  kernels::fill(scalar, value);
  return scalar;
}

Variable affine_op(const char* name, const Variable& x, float scale, float shift) {
  if (detail::can_defer(x)) {
    return detail::defer(
        [=](const auto& a, const auto& /*none*/) { return affine_op(name, a, scale, shift); }, x);
  }
  const Tensor y = Tensor::empty_like(x.value());
  kernels::affine_into(y, x.value(), scale, shift);
  return record(name, y, {x},
                [scale](const Tensor& dy, Sinks& grad) { kernels::affine_into(grad[0], dy, scale); });
}

/// scale * the sum of x down to `kept`, which has ones where dimensions are summed, seen as `shape`.
Variable sum_op(const char* name, const Variable& x, const Shape& kept, const Shape& shape, DType dtype,
                float scale) {
  const Tensor y = Tensor::empty(kept, dtype, x.device());
  kernels::sum_into(y, x.value(), scale);
  return record(name, y.view(shape), {x}, [kept, scale](const Tensor& dy, Sinks& grad) {
    kernels::affine_into(grad[0], dy.view(kept), scale);
  });
}

Variable sum_along(const char* name, const Variable& x, int dim, bool keep_dim, float scale) {
  const Shape kept = x.shape().with(dim, 1);
  return sum_op(name, x, kept, keep_dim ? kept : kept.without(dim), x.dtype(), scale);
}

float reciprocal(int64_t count) { return static_cast<float>(1.0 / static_cast<double>(count)); }

}  // namespace

Variable operator+(const Variable& a, const Variable& b) {
  if (detail::can_defer(a, b)) return detail::defer(std::plus(), a, b);
  return detail::record_add(binary_value("add", Binary::add, a, b), a, b);
}

Variable operator-(const Variable& a, const Variable& b) {
  if (detail::can_defer(a, b)) return detail::defer(std::minus(), a, b);
  return record("subtract", binary_value("subtract", Binary::subtract, a, b), {a, b},
                [](const Tensor& dy, Sinks& grad) {
                  grad.pass(0, dy);
                  if (grad[1]) kernels::sum_into(grad[1], dy, -1);
                });
}

Variable operator*(const Variable& a, const Variable& b) {
  return detail::as_mean(binary_op("multiply", Binary::multiply, a, b), false);
}
Variable operator/(const Variable& a, const Variable& b) {
  return detail::as_mean(binary_op("divide", Binary::divide, a, b), detail::holds_mean(a));
}
Variable maximum(const Variable& a, const Variable& b) { return binary_op("maximum", Binary::maximum, a, b); }
Variable minimum(const Variable& a, const Variable& b) { return binary_op("minimum", Binary::minimum, a, b); }

Variable operator-(const Variable& x) { return affine_op("negate", x, -1, 0); }
Variable operator+(const Variable& a, float b) { return affine_op("add", a, 1, b); }
Variable operator-(const Variable& a, float b) { return affine_op("subtract", a, 1, -b); }
Variable operator*(const Variable& a, float b) {
  return detail::as_mean(affine_op("multiply", a, b, 0), detail::holds_mean(a) && b != 0 && std::abs(b) < 1);
}
Variable operator+(float a, const Variable& b) { return b + a; }
Variable operator-(float a, const Variable& b) { return affine_op("subtract", b, -1, a); }
Variable operator*(float a, const Variable& b) { return b * a; }

Variable operator/(const Variable& a, float b) {
  return binary_op("divide", Binary::divide, a, scalar_beside(a, b), a.dtype());
}
Variable operator/(float a, const Variable& b) {
  return binary_op("divide", Binary::divide, scalar_beside(b, a), b, b.dtype());
}
Variable pow(const Variable& x, float exponent) {
  return binary_op("pow", Binary::power, x, scalar_beside(x, exponent), x.dtype());
}

Variable& detail::assign(Variable& a, Variable result) {
  if (!grad_enabled() && a.defined() && a.is_leaf() && a.requires_grad()) {
    static std::once_flag warned;
    std::call_once(warned, [] {
      logging::warning(
          "+= and its like leave a parameter as it was; to update one, use kernels::copy_into on its "
          "value()");
    });
  }
  return a = std::move(result);
}

Variable exp(const Variable& x) { return unary_op("exp", Unary::exp, x); }
Variable log(const Variable& x) { return unary_op("log", Unary::log, x); }
Variable sqrt(const Variable& x) { return unary_op("sqrt", Unary::sqrt, x); }
Variable rsqrt(const Variable& x) { return unary_op("rsqrt", Unary::rsqrt, x); }
Variable tanh(const Variable& x) { return unary_op("tanh", Unary::tanh, x); }
Variable sigmoid(const Variable& x) { return unary_op("sigmoid", Unary::sigmoid, x); }
Variable relu(const Variable& x) { return unary_op("relu", Unary::relu, x); }
Variable silu(const Variable& x) { return unary_op("silu", Unary::silu, x); }
Variable abs(const Variable& x) { return unary_op("abs", Unary::abs, x); }
Variable sin(const Variable& x) { return unary_op("sin", Unary::sin, x); }
Variable cos(const Variable& x) { return unary_op("cos", Unary::cos, x); }
Variable log_sigmoid(const Variable& x) { return unary_op("log_sigmoid", Unary::log_sigmoid, x); }
Variable detail::softplus(const Variable& x) { return unary_op("softplus", Unary::softplus, x); }

Variable sum(const Variable& x) { return sum_op("sum", x, {}, {}, DType::fp32, 1); }
Variable mean(const Variable& x) {
  return detail::as_mean(sum_op("mean", x, {}, {}, DType::fp32, reciprocal(x.numel())),
                         x.numel() > 1 || detail::holds_mean(x));
}
Variable sum(const Variable& x, int dim, bool keep_dim) { return sum_along("sum", x, dim, keep_dim, 1); }
Variable mean(const Variable& x, int dim, bool keep_dim) {
  // Along another dimension it is a mean within each example, even where there is only one.
  const bool over_batch = x.shape().wrap(dim) == 0 && x.size(dim) > 1;
  return detail::as_mean(sum_along("mean", x, dim, keep_dim, reciprocal(x.size(dim))),
                         over_batch || detail::holds_mean(x));
}

Variable softmax(const Variable& x, int dim) {
  if (x.shape().wrap(dim) != x.rank() - 1) return transpose(softmax(transpose(x, dim, -1)), dim, -1);
  const Tensor y = kernels::softmax(x.value());
  return record("softmax", y, {x},
                [y](const Tensor& dy, Sinks& grad) { kernels::softmax_backward(grad[0], dy, y); });
}

Variable cumsum(const Variable& x, int dim) {
  detail::require_defined("cumsum", {{"x", x}});
  const Tensor y = Tensor::empty(x.shape(), is_float(x.dtype()) ? x.dtype() : DType::int32, x.device());
  kernels::cumsum_into(y, x.value(), dim);
  return record("cumsum", y, {x},
                [dim](const Tensor& dy, Sinks& grad) { kernels::cumsum_into(grad[0], dy, dim, true); });
}

Variable matmul(const Variable& a, const Variable& b) {
  return record("matmul", kernels::matmul(a.value(), b.value()), {a, b},
                [a = a.value(), b = b.value()](const Tensor& dy, Sinks& grad) {
                  if (grad[0]) kernels::matmul_into(grad[0], dy, b.t());
                  if (grad[1]) kernels::matmul_into(grad[1], a.t(), dy);
                });
}

}  // namespace wg
