// The two 8-bit float formats. Their values are kept as codes in uint8 tensors, since only products take
// them.
#pragma once

#include <widegrad/core/half.h>

namespace wg::kernels {

enum class Fp8 : uint8_t {
  e4m3,  ///< Up to 448, with no infinity. For weights and activations.
  e5m2,  ///< Up to 57,344. For gradients.
};

WG_HOST_DEVICE constexpr float fp8_max(Fp8 format) { return format == Fp8::e4m3 ? 448 : 57344; }

/// Rounds to nearest, ties to even. Larger values and infinities become the largest, and a NaN stays one.
WG_HOST_DEVICE inline uint8_t fp8_encode(Fp8 format, float value) {
  const int mantissa = format == Fp8::e4m3 ? 3 : 2, bias = format == Fp8::e4m3 ? 7 : 15, cut = 23 - mantissa;
  const uint32_t wide = float_to_bits(value), most = float_to_bits(fp8_max(format));
  uint32_t magnitude = wide & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return 0x7f;
  if (magnitude > most) magnitude = most;
  const uint32_t smallest_normal = static_cast<uint32_t>(128 - bias) << 23;
  // fp32 values next to this one are as far apart as the subnormals, so an addition does the rounding.
  const uint32_t anchor = smallest_normal + (static_cast<uint32_t>(cut) << 23);
  const uint32_t code =
      magnitude < smallest_normal
          ? float_to_bits(float_from_bits(magnitude) + float_from_bits(anchor)) - anchor
          : (magnitude - smallest_normal + (1U << 23) + (1U << (cut - 1)) - 1 + (magnitude >> cut & 1U)) >>
                cut;
  return static_cast<uint8_t>((wide >> 24 & 0x80U) | code);
}

WG_HOST_DEVICE inline float fp8_decode(Fp8 format, uint8_t code) {
  // e5m2 is the top half of an fp16, and so is e4m3 once its exponent has a fifth bit.
  Float16 half{};
  half.bits = static_cast<uint16_t>(code << 8);
  if (format == Fp8::e5m2 || (code & 0x7f) == 0x7f) return static_cast<float>(half);
  half.bits = static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7);
  return 256 * static_cast<float>(half);
}

/// What takes a tensor's largest magnitude to the format's, and what undoes that.
struct Fp8Scaling {
  /// Encoding would hide an infinity, so a peak that is not finite gives a scale of NaN, which spoils every
  /// product.
  WG_HOST_DEVICE Fp8Scaling(Fp8 format, float peak) {
    constexpr float kLeast = 1e-12F;  // keeps the product of two scales normal
    const float usable = peak < kLeast ? kLeast : peak;
    factor = fp8_max(format) / usable;
    scale = float_to_bits(usable) < 0x7f800000U ? usable / fp8_max(format) : float_from_bits(0x7fc00000U);
  }

  float factor, scale;
};

/// A finite peak stays finite.
WG_HOST_DEVICE inline float with_headroom(float peak, float headroom) {
  return peak < 1e36F ? peak * headroom : peak;
}

/// Ordered as magnitudes are, with NaNs above infinity.
WG_HOST_DEVICE inline uint32_t magnitude_bits(float value) { return float_to_bits(value) & 0x7fffffffU; }

}  // namespace wg::kernels
