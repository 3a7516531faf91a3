// Elementwise work that must not round through fp32, as map.h does: comparisons, masks and index arithmetic.
// A mask is uint8, and holds 1 for true and 0 for false. Operands broadcast.
#pragma once

#include <array>
#include <string_view>

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// Of operands a, b and c.
enum class Exact {
  eq,
  ne,
  lt,
  le,
  gt,
  ge,
  maximum,
  minimum,
  where,         ///< a ? b : c
  multiply_add,  ///< a * b + c, which wraps round in int32
  place,         ///< The element's own number
};

/// A tensor of any dtype but int64, or a number.
struct ExactInput {
  ExactInput(Tensor values) : tensor(std::move(values)) {}
  ExactInput(double value = 0) : number(value) {}

  Tensor tensor;
  double number = 0;
};

/// out = op(a, b, c), converted to out's dtype. `name` is for errors.
void exact_into(std::string_view name, const Tensor& out, Exact op, const ExactInput& a = {},
                const ExactInput& b = {}, const ExactInput& c = {});

/// `number` as it would be beside elements of `dtype`: rounded to a float dtype, and refused if an integer
/// dtype cannot hold it.
double number_as(std::string_view name, DType dtype, double number);

// `out` is contiguous. Each tensor has as many elements and is contiguous, or is one element.
WG_BACKENDS(void exact(const Tensor& out, Exact op, const std::array<ExactInput, 3>& inputs))

namespace detail {

/// The work of one element, for both backends. fp64 holds every value of the dtypes involved.
struct ExactRule {
  struct Source {
    const std::byte* data;  ///< Null for a number.
    DType dtype;
    bool repeated;
    double number;

    WG_HOST_DEVICE double at(int64_t i) const {
      if (data == nullptr) return number;
      return visit_dtype(dtype, [&](auto element) {
        return convert<double>(reinterpret_cast<const decltype(element)*>(data)[repeated ? 0 : i]);
      });
    }
  };

  /// `memory_of` gives a tensor's address, so that a backend can take note of its operands.
  template <class F>
  static Source source(const ExactInput& x, F memory_of) {
    const bool defined = x.tensor.defined();
    return {defined ? memory_of(x.tensor) : nullptr, x.tensor.dtype(), x.tensor.numel() == 1, x.number};
  }

  WG_HOST_DEVICE double value(int64_t i) const {
    const double a = first.at(i), b = second.at(i), c = third.at(i);
    switch (op) {
      case Exact::eq:
        return a == b;
      case Exact::ne:
        return a != b;
      case Exact::lt:
        return a < b;
      case Exact::le:
        return a <= b;
      case Exact::gt:
        return a > b;
      case Exact::ge:
        return a >= b;
      case Exact::maximum:
        return a > b ? a : b;
      case Exact::minimum:
        return a < b ? a : b;
      case Exact::where:
        return a != 0 ? b : c;
      case Exact::multiply_add:
        return static_cast<int32_t>(convert<int64_t>(a) * convert<int64_t>(b) + convert<int64_t>(c));
      default:
        return static_cast<double>(i);
    }
  }

  WG_HOST_DEVICE void write(int64_t i) const {
    const double result = value(i);
    visit_dtype(dtype, [&](auto element) {
      reinterpret_cast<decltype(element)*>(out)[i] = convert<decltype(element)>(result);
    });
  }

  std::byte* out;
  DType dtype;
  Exact op;
  Source first, second, third;
};

}  // namespace detail
}  // namespace wg::kernels
