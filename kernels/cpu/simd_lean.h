// The loops over moments in 8 bits, and over weights with a byte for a master. Most are plain, for the
// compiler to vectorise. Only simd.cpp includes this, once per instruction set, so it has no include guard.
#include <hwy/highway.h>

#include <widegrad/core/random.h>
#include <widegrad/kernels/master.h>
#include <widegrad/kernels/moment_codes.h>

HWY_BEFORE_NAMESPACE();
namespace wg::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class Codes>
HWY_INLINE void decode_group(float* __restrict x, const int8_t* __restrict codes, const Codes kind) {
  for (int i = 0; i < kMomentGroup; ++i) x[i] = decode_moment(kind, codes[i]);
}

template <class Codes>
HWY_INLINE void encode_group(int32_t* __restrict codes, const float* __restrict x, const Codes kind,
                             uint32_t noise) {
  for (int i = 0; i < kMomentGroup; ++i)
    codes[i] = encode_moment(kind, x[i], unit_float(element_noise(noise, i)));
}

void decode_groups(float* x, const int8_t* codes, const BFloat16* scales, int64_t groups) {
  for (int64_t g = 0; g < groups; ++g, x += kMomentGroup, codes += kMomentGroup) {
    const auto scale = static_cast<float>(scales[g]);
    scale < 0 ? decode_group(x, codes, RootCodes{scale}) : decode_group(x, codes, SignedCodes{scale});
  }
}

void encode_groups(int8_t* codes, BFloat16* scales, const float* x, int64_t groups, uint32_t noise) {
  GroupRange ranges[kMostGroups];
  for (int64_t g = 0; g < groups; ++g) {
    Words largest = all_bits(0), negative = largest;
    for (int64_t i = 0; i < kMomentGroup; i += kLanes) {
      const Words bits = to_bits(load(x + g * kMomentGroup + i, kLanes)),
                  magnitude = bits & all_bits(0x7fffffff);
      const Words finite = hn::IfThenElseZero(magnitude < all_bits(kInfinityBits), magnitude);
      largest = hn::Max(largest, finite);
      negative = negative | (finite & hn::BroadcastSignBit(bits));
    }
    ranges[g] = {hn::GetLane(hn::MaxOfLanes(kWords, largest)),
                 hn::AllTrue(kWords, negative == all_bits(0)) ? 0 : 1};
  }
  for (int64_t g = 0; g < groups; ++g)
    scales[g].bits = static_cast<uint16_t>(float_to_bits(ranges[g].scale()) >> 16);
  // A group's bytes would not fill a vector, so they are narrowed afterwards.
  int32_t wide[kMostGroups * kMomentGroup];
  for (int64_t at = 0; at < groups * kMomentGroup; at += kMomentGroup) {
    const auto scale = static_cast<float>(scales[at / kMomentGroup]);
    const uint32_t own = element_noise(noise, static_cast<uint32_t>(at));
    scale < 0 ? encode_group(wide + at, x + at, RootCodes{scale}, own)
              : encode_group(wide + at, x + at, SignedCodes{scale}, own);
  }
  for (int64_t i = 0; i < groups * kMomentGroup; ++i) codes[i] = static_cast<int8_t>(wide[i]);
}

void join_bytes(float* __restrict x, const BFloat16* __restrict weights, const int8_t* __restrict bytes,
                int64_t n) {
  for (int64_t i = 0; i < n; ++i) x[i] = join_byte(static_cast<float>(weights[i]), bytes[i]);
}

void split_bytes(BFloat16* __restrict weights, int8_t* __restrict bytes, const float* __restrict x, int64_t n,
                 Rounding rounding, uint32_t noise) {
  for (int64_t i = 0; i < n; ++i, noise = element_noise(noise, 1)) {
    const float precise = round_to_byte(x[i], rounding, noise);
    bytes[i] = split_byte(precise);
    weights[i].bits = static_cast<uint16_t>(float_to_bits(split_high(precise)) >> 16);
  }
}

}  // namespace
}  // namespace wg::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
