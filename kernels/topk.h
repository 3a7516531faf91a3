// Finding the largest or smallest elements along a dimension.
#pragma once

#include <string_view>

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// The int32 indices of the `k` largest elements along `dim`, largest first, or likewise of the smallest.
/// Equal elements come in the order of their indices, and NaN is larger than everything else. `x` is a float,
/// int32 or a mask. `name` is for errors.
Tensor top_indices(std::string_view name, const Tensor& x, int64_t k, int dim, bool largest = true);

// x is contiguous [rows, n], float or int32, and indices is contiguous [rows, k], with k <= n < 2^31.
WG_BACKENDS(void top_indices(const Tensor& indices, const Tensor& x, bool largest))

namespace detail {

/// An element's value above its index, such that the larger key comes first in the result. No two keys of a
/// row are equal, so every way of selecting gives the same answer.
using RankKey = int64_t;
/// Below every key.
inline constexpr RankKey kNoRankKey = INT64_MIN;

/// An integer that orders floats. Both zeros are one value, and so are all NaNs.
WG_HOST_DEVICE inline int32_t float_order(float value) {
  const uint32_t bits = float_to_bits(value);
  const auto magnitude = static_cast<int32_t>(bits & 0x7fffffffU);
  if (magnitude > 0x7f800000) return INT32_MAX;
  return bits >> 31 != 0 ? -magnitude : magnitude;
}

WG_HOST_DEVICE inline RankKey rank_key(int32_t order, int64_t index, bool largest) {
  return (largest ? order : ~order) * (int64_t{1} << 32) + ~static_cast<uint32_t>(index);
}
WG_HOST_DEVICE inline int32_t ranked_index(RankKey key) { return static_cast<int32_t>(~key); }

}  // namespace detail
}  // namespace wg::kernels
