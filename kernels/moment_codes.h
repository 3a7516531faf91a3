// Moments in 8 bits: a code for each element, and a bf16 scale for each group of a parameter's elements.
//
// A group with no negative value, as every group of a mean square is, stores square roots, and says so in its
// scale's sign. So a rule need not declare what its moments are. Codes are rounded stochastically: to
// nearest, a moving average would stop once its steps were below half a code.
#pragma once

#include <cmath>

#include <widegrad/core/tensor.h>

namespace wg::kernels {

inline constexpr int64_t kMomentGroup = 32;

/// What a group's scale follows from. Both are bits of magnitudes, which order as the magnitudes do.
struct GroupRange {
  int32_t largest = 0;   ///< Of the finite values.
  int32_t negative = 0;  ///< Not zero if one of those is below zero.

  WG_HOST_DEVICE static int32_t finite_magnitude(float x) {
    const auto bits = static_cast<int32_t>(float_to_bits(x) & 0x7fffffffU);
    return bits < 0x7f800000 ? bits : 0;
  }
  WG_HOST_DEVICE void add(float x) {
    const int32_t magnitude = finite_magnitude(x);
    largest = largest > magnitude ? largest : magnitude;
    negative |= magnitude & static_cast<int32_t>(float_to_bits(x)) >> 31;
  }

  /// A bf16 value. It is rounded up, and kept where its square and its reciprocal are finite.
  WG_HOST_DEVICE float scale() const {
    if (largest == 0) return 0;
    const bool roots = negative == 0;
    const float top = float_from_bits(largest), least = 0x1p-100F;
    const uint32_t bits = float_to_bits(roots ? sqrtf(top) : top < least ? least : top) + 0xffffU;
    const uint32_t most = roots ? 0x5f7f0000U : 0x7f7f0000U;
    return float_from_bits(((bits < most ? bits : most) & 0xffff0000U) | (roots ? 0x80000000U : 0));
  }
};

/// The code of any value that is not finite. It reads as NaN, and leaves the rest of its group as it is.
inline constexpr int32_t kNotFiniteCode = -128;

/// For a scale of s >= 0, the code is 127 * 2x / (s + |x|), which is finer near zero.
struct SignedCodes {
  float scale;

  /// `noise` is in [0, 1). At 0.5 it rounds to nearest.
  WG_HOST_DEVICE int32_t encode(float x, float noise) const {
    const float share = fabsf(x) * (scale > 0 ? 1 / scale : 0), level = 254 * share / (1 + share) + noise;
    const auto code = static_cast<int32_t>(level < 127 ? level : 127);
    return x < 0 ? -code : code;
  }
  WG_HOST_DEVICE float decode(int32_t code) const {
    const auto level = static_cast<float>(code);
    return level / (254 - fabsf(level)) * scale;
  }
};

/// For a scale of -s, it is 254 * sqrt(x) / s - 127. Only zero gets the lowest code, since a rule may divide
/// by the moment.
struct RootCodes {
  float scale;

  WG_HOST_DEVICE int32_t encode(float x, float noise) const {
    const float level = sqrtf(fabsf(x)) * (-254 / scale) + noise;
    const auto code = static_cast<int32_t>(level < 254 ? level : 254);
    return (code == 0 && x > 0 ? 1 : code) - 127;
  }
  WG_HOST_DEVICE float decode(int32_t code) const {
    const float root = static_cast<float>(code + 127) * (scale * (1.0F / 254));
    return root * root;
  }
};

template <class Codes>
WG_HOST_DEVICE int32_t encode_moment(const Codes& codes, float x, float noise) {
  const int32_t code = codes.encode(x, noise);
  return fabsf(x) < INFINITY ? code : kNotFiniteCode;
}

template <class Codes>
WG_HOST_DEVICE float decode_moment(const Codes& codes, int32_t code) {
  const float x = codes.decode(code);
  return code == kNotFiniteCode ? NAN : x;
}

/// Bits with which to round one element of a parameter. `seed` is random, and new for each step and array.
WG_HOST_DEVICE inline uint32_t element_noise(uint32_t seed, uint32_t element) {
  return seed + element * 0x9e3779b9U;
}

/// The fp32 values of flat int8 `codes`, which begin a group. All are on the CPU.
Tensor decode_moments(const Tensor& codes, const Tensor& scales);

}  // namespace wg::kernels
