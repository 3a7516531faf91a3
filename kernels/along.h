// What the front ends of kernels that work along one dimension share. Internal.
#pragma once

#include <string_view>

#include <widegrad/kernels/copy.h>

namespace wg::kernels {

/// `dim` counted from the front. Refuses an undefined `x`, and a dimension that it lacks.
inline int check_dim(std::string_view op, const Tensor& x, int dim) {
  WG_REQUIRE(x.defined() && dim >= -x.rank() && dim < x.rank(), "{}: dimension {} is out of range for {}", op,
             dim, describe(x));
  return x.shape().wrap(dim);
}

/// The product of the sizes of dimensions [begin, end).
inline int64_t numel_between(const Shape& shape, int begin, int end) {
  return Shape(std::span(shape.begin() + begin, shape.begin() + end)).numel();
}

/// `x`, with a mask widened to int32. Refuses any other dtype that is not a float.
inline Tensor floats_or_int32(std::string_view op, const Tensor& x) {
  WG_REQUIRE(x.defined() && (is_float(x.dtype()) || x.dtype() == DType::int32 || x.dtype() == DType::uint8),
             "{}: needs fp32, bf16, fp16, int32 or a uint8 mask, got {}", op, describe(x));
  return is_float(x.dtype()) ? x : cast(x, DType::int32);
}

}  // namespace wg::kernels
