// The general differentiable ops, from which new layers are made. Operands broadcast as in NumPy, dimensions
// may count back from the end, and mixing two float dtypes gives fp32.
#pragma once

#include <vector>

#include <widegrad/autograd/variable.h>

namespace wg {

// Arithmetic. A float operand keeps fp32 precision and does not change the result's dtype.

Variable operator+(const Variable& a, const Variable& b);
Variable operator-(const Variable& a, const Variable& b);
Variable operator*(const Variable& a, const Variable& b);
Variable operator/(const Variable& a, const Variable& b);
Variable operator-(const Variable& x);
Variable operator+(const Variable& a, float b);
Variable operator-(const Variable& a, float b);
Variable operator*(const Variable& a, float b);
Variable operator/(const Variable& a, float b);
Variable operator+(float a, const Variable& b);
Variable operator-(float a, const Variable& b);
Variable operator*(float a, const Variable& b);
Variable operator/(float a, const Variable& b);

namespace detail {
/// The left side of += and its like. It takes a conversion, so a program's own operators win over these.
struct Assignee {
  Assignee(Variable& variable) : a(variable) {}
  Variable& assign(Variable result) const;
  Variable& a;
};
}  // namespace detail
// `a += b` is `a = a + b`. Nothing is written in place, so other handles to `a` keep the old value.
inline Variable& operator+=(detail::Assignee to, const Variable& b) { return to.assign(to.a + b); }
inline Variable& operator-=(detail::Assignee to, const Variable& b) { return to.assign(to.a - b); }
inline Variable& operator*=(detail::Assignee to, const Variable& b) { return to.assign(to.a * b); }
inline Variable& operator/=(detail::Assignee to, const Variable& b) { return to.assign(to.a / b); }
inline Variable& operator+=(detail::Assignee to, float b) { return to.assign(to.a + b); }
inline Variable& operator-=(detail::Assignee to, float b) { return to.assign(to.a - b); }
inline Variable& operator*=(detail::Assignee to, float b) { return to.assign(to.a * b); }
inline Variable& operator/=(detail::Assignee to, float b) { return to.assign(to.a / b); }

/// Where the operands tie, each gets half of the gradient.
Variable maximum(const Variable& a, const Variable& b);
Variable minimum(const Variable& a, const Variable& b);
Variable pow(const Variable& x, float exponent);

Variable exp(const Variable& x);
Variable log(const Variable& x);
Variable sqrt(const Variable& x);
Variable rsqrt(const Variable& x);
Variable tanh(const Variable& x);
Variable sigmoid(const Variable& x);
Variable relu(const Variable& x);
Variable silu(const Variable& x);
Variable abs(const Variable& x);
Variable sin(const Variable& x);
Variable cos(const Variable& x);

// Reductions. Over all elements the result is an fp32 scalar, as a loss should be; over one dimension it
// keeps the input's dtype.

Variable sum(const Variable& x);
Variable mean(const Variable& x);
Variable sum(const Variable& x, int dim, bool keep_dim = false);
Variable mean(const Variable& x, int dim, bool keep_dim = false);
Variable softmax(const Variable& x, int dim = -1);

/// [..., m, k] @ [..., k, n]; the leading dimensions broadcast.
Variable matmul(const Variable& a, const Variable& b);

// Views, casts and copies. A parameter's gradient passes through all of them in its own grad_dtype.

/// One size may be -1.
Variable reshape(const Variable& x, const Shape& shape);
Variable transpose(const Variable& x, int dim0 = -2, int dim1 = -1);
/// Indices [begin, end) of one dimension.
Variable slice(const Variable& x, int dim, int64_t begin, int64_t end);
Variable cast(const Variable& x, DType dtype);
Variable contiguous(const Variable& x);
/// Broadcasts to `shape`.
Variable expand(const Variable& x, const Shape& shape);
Variable concat(const std::vector<Variable>& parts, int dim);

}  // namespace wg
