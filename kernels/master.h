// How a weight keeps more precision than its dtype has: the formats of a master weight, and their bit tricks.
#pragma once

#include <cstdint>

#include <widegrad/core/tensor.h>

namespace wg::kernels {

/// What is stored beside a 16-bit weight. The two together give its precise value.
enum class Master : uint8_t {
  none,   ///< Nothing: an update is rounded straight into the weight.
  fp32,   ///< The value in fp32, of which the weight is a rounded copy.
  split,  ///< The int16 that a bf16 weight lacks to be that same fp32 value, bit for bit.
  kahan,  ///< What rounding the weight left over, in bf16. The sum has about 16 significant bits.
  byte,   ///< The upper half of that int16: the next 8 bits of the value, for 16 significant ones.
};

/// How a new value becomes a weight that has no master, or only a byte.
enum class Rounding : uint8_t { nearest, stochastic };

/// The dtype of the stored part, for any format but none.
constexpr DType master_dtype(Master format) {
  if (format == Master::byte) return DType::int8;
  return format == Master::split ? DType::int16 : format == Master::kahan ? DType::bf16 : DType::fp32;
}

/// Adds `noise`, below 2^16, to the half of `value` that bf16 drops, and cuts that half off. Uniform noise
/// rounds away from zero with the probability that makes the result unbiased.
WG_HOST_DEVICE inline float round_to_bf16(float value, uint32_t noise) {
  const uint32_t bits = float_to_bits(value);
  // A carry out of a NaN's mantissa would make it a number.
  const bool nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return float_from_bits(nan ? 0x7fc00000U : (bits + noise) & 0xffff0000U);
}

/// The nearest bf16, with ties away from zero: ties to even would need a 17th bit in split_low().
WG_HOST_DEVICE inline float split_high(float value) { return round_to_bf16(value, 0x8000U); }
WG_HOST_DEVICE inline int16_t split_low(float value) { return static_cast<int16_t>(float_to_bits(value)); }
WG_HOST_DEVICE inline float join_split(float high, int16_t low) {
  return float_from_bits(float_to_bits(high) + static_cast<uint32_t>(int32_t{low}));
}

/// As round_to_bf16(), to the 24 bits that a weight and its byte hold. Only the top 8 bits of `noise` count.
WG_HOST_DEVICE inline float round_to_byte(float value, Rounding rounding = Rounding::nearest,
                                          uint32_t noise = 0) {
  const uint32_t bits = float_to_bits(value);
  const bool nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return float_from_bits(nan ? 0x7fc00000U
                             : (bits + (rounding == Rounding::nearest ? 0x80U : noise >> 24)) & 0xffffff00U);
}
WG_HOST_DEVICE inline int8_t split_byte(float value) {
  return static_cast<int8_t>(float_to_bits(value) >> 8);
}
WG_HOST_DEVICE inline float join_byte(float high, int8_t low) {
  return join_split(high, static_cast<int16_t>(low * 256));
}

// These two take flat tensors of one length on one device. `master` is undefined for Master::none. They serve
// set-up and export, and may wait for the device.

/// Stores the fp32 `values` as weights and their master.
void store_precise(const Tensor& weights, const Tensor& master, Master format, const Tensor& values);
/// The reverse: writes the precise values to the fp32 `values`.
void load_precise(const Tensor& weights, const Tensor& master, Master format, const Tensor& values);

}  // namespace wg::kernels
