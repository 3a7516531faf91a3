// The general differentiable ops, from which new layers are made. Operands broadcast as in NumPy, dimensions
// may count back from the end, and mixing two float dtypes gives fp32.
#pragma once

#include <optional>
#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/kernels/backend.h>

namespace wg {

// Arithmetic. A float operand keeps fp32 precision and does not change the result's dtype. int32 takes
// +, -, *, maximum and minimum with int32, and +, - and * with a whole number. Two masks take *, which is
// "and", and maximum, which is "or".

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
struct VariableOrNumber : Variable {
  VariableOrNumber(const Variable& variable) : Variable(variable) {}
  VariableOrNumber(const Tensor& tensor) : Variable(tensor) {}
  VariableOrNumber(double value) : number(value) {}
  std::optional<double> number;
};

/// a = result, with a warning where that looks like the update of a parameter.
Variable& assign(Variable& a, Variable result);
}  // namespace detail

// `a += b` is `a = a + b`. Nothing is written in place, so other handles to `a` keep the old value.
inline Variable& operator+=(Variable& a, const Variable& b) { return detail::assign(a, a + b); }
inline Variable& operator-=(Variable& a, const Variable& b) { return detail::assign(a, a - b); }
inline Variable& operator*=(Variable& a, const Variable& b) { return detail::assign(a, a * b); }
inline Variable& operator/=(Variable& a, const Variable& b) { return detail::assign(a, a / b); }
inline Variable& operator+=(Variable& a, float b) { return detail::assign(a, a + b); }
inline Variable& operator-=(Variable& a, float b) { return detail::assign(a, a - b); }
inline Variable& operator*=(Variable& a, float b) { return detail::assign(a, a * b); }
inline Variable& operator/=(Variable& a, float b) { return detail::assign(a, a / b); }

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
Variable log_sigmoid(const Variable& x);

namespace detail {
Variable softplus(const Variable& x);
}
/// log(1 + exp(x)). As a template it yields to a program's own function of this name.
template <class = void>
Variable softplus(const Variable& x) {
  return detail::softplus(x);
}

// Reductions. Over all elements the result is an fp32 scalar, as a loss should be; over one dimension it
// keeps the input's dtype.

Variable sum(const Variable& x);
Variable mean(const Variable& x);
Variable sum(const Variable& x, int dim, bool keep_dim = false);
Variable mean(const Variable& x, int dim, bool keep_dim = false);
Variable softmax(const Variable& x, int dim = -1);
/// Running sums. Those of int32 or of a mask are int32, and exact.
Variable cumsum(const Variable& x, int dim);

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

// Comparisons, which give a mask: uint8, with 1 for true and 0 for false. A number beside a float is rounded
// to that dtype first. Nothing else is rounded, so int32 compares exactly.

Variable eq(const detail::VariableOrNumber& a, const detail::VariableOrNumber& b);
Variable ne(const detail::VariableOrNumber& a, const detail::VariableOrNumber& b);
Variable lt(const detail::VariableOrNumber& a, const detail::VariableOrNumber& b);
Variable le(const detail::VariableOrNumber& a, const detail::VariableOrNumber& b);
Variable gt(const detail::VariableOrNumber& a, const detail::VariableOrNumber& b);
Variable ge(const detail::VariableOrNumber& a, const detail::VariableOrNumber& b);

// Selections, of floats, int32 or masks. A parameter's gradient passes through them in its own grad_dtype
// too.

/// `a` where the mask is true, and `b` elsewhere. A number takes the other's dtype, and two numbers give
/// fp32.
Variable where(const Variable& mask, const detail::VariableOrNumber& a, const detail::VariableOrNumber& b);
/// `{}` leaves a bound out. An element that equals a bound keeps its gradient.
Variable clamp(const Variable& x, std::optional<double> min, std::optional<double> max = {});

// Indices are int32. One that is out of range is refused on the CPU. On a GPU, where the host cannot see it
// without waiting, it selects NaN (in an integer, every bit set), and makes all of index_add's result NaN.

/// 0 to count - 1.
Tensor arange(int64_t count, DType dtype = DType::int32, Device device = {});
/// y[i][j][k] = x[i][index[i][j][k]][k] for `dim` 1, and so on. In other dimensions `index` may be shorter.
Variable gather(const Variable& x, int dim, const Variable& index);
/// y[i][j][k] = x[i][index[j]][k]
Variable index_select(const Variable& x, int dim, const Variable& index);
/// A copy of the floats `x`, with source[i][j][k] added to [i][index[j]][k]. Each element is summed in fp32,
/// in a fixed order, and rounded once.
Variable index_add(const Variable& x, int dim, const Variable& index, const Variable& source);

/// int32 [count]: how often each number below `count` occurs. One out of range makes all of them -1 on a GPU.
Variable bincount(const Variable& index, int64_t count);

// Order. NaN is larger than everything else, and of equal elements the first wins.

struct ValuesAndIndices {
  Variable values, indices;
};

/// The `k` largest along `dim`, largest first, or likewise the smallest.
ValuesAndIndices topk(const Variable& x, int64_t k, int dim = -1, bool largest = true);
ValuesAndIndices max(const Variable& x, int dim, bool keep_dim = false);
/// Over all elements, in x's dtype. Elements that tie share the gradient equally.
Variable max(const Variable& x);
Variable argmax(const Variable& x, int dim, bool keep_dim = false);
/// Counted in row-major order.
Variable argmax(const Variable& x);
// The same for the smallest. A NaN is the result of these too.
ValuesAndIndices min(const Variable& x, int dim, bool keep_dim = false);
Variable min(const Variable& x);
Variable argmin(const Variable& x, int dim, bool keep_dim = false);
Variable argmin(const Variable& x);
/// The indices that sort `dim`.
Variable argsort(const Variable& x, int dim = -1, bool descending = false);

#if WG_CUDA_SOURCE
using ::max, ::min;  // CUDA's own, which kernels inside this namespace would no longer find
#endif

}  // namespace wg
