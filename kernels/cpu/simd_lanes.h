// Vectors of floats, and loading and storing them in each dtype. Only simd.cpp includes this, once per
// instruction set, so it has no include guard.
#include <cstring>

#include <hwy/highway.h>

#include <widegrad/core/dtype.h>

// Marks a lambda that uses vectors.
#undef WG_LANES
#define WG_LANES HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace wg::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kWords;
constexpr hn::RebindToUnsigned<decltype(kFloats)> kUnsigned;
constexpr hn::Rebind<uint16_t, decltype(kFloats)> kHalves;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE Floats all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Words all_bits(int32_t value) { return hn::Set(kWords, value); }
HWY_INLINE Words to_bits(Floats x) { return hn::BitCast(kWords, x); }
HWY_INLINE Floats from_bits(Words x) { return hn::BitCast(kFloats, x); }
HWY_INLINE float total(Floats x) { return hn::GetLane(hn::SumOfLanes(kFloats, x)); }

/// Calls body(i, count) for each vector's worth of [0, n). Only the last count is below kLanes.
template <class Body>
HWY_INLINE void each(int64_t n, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

/// Touches `count` elements only. The other lanes are 0.
template <class D>
HWY_INLINE hn::Vec<D> load_lanes(D d, const hn::TFromD<D>* x, int64_t count) {
  if (count == kLanes) return hn::LoadU(d, x);
  hn::TFromD<D> lanes[kLanes] = {};
  std::memcpy(lanes, x, count * sizeof *x);
  return hn::LoadU(d, lanes);
}

template <class D>
HWY_INLINE void store_lanes(D d, hn::TFromD<D>* y, int64_t count, hn::Vec<D> value) {
  if (count == kLanes) return hn::StoreU(value, d, y);
  hn::TFromD<D> lanes[kLanes];
  hn::StoreU(value, d, lanes);
  std::memcpy(y, lanes, count * sizeof *y);
}

// Highway's own 16-bit float conversions differ between targets in rounding and in NaN, so these use
// integers.

constexpr int32_t kInfinityBits = 0x7f800000, kFp16Rebias = (127 - 15) << 23;

HWY_INLINE Floats load(const float* x, int64_t count) { return load_lanes(kFloats, x, count); }

HWY_INLINE Floats load(const BFloat16* x, int64_t count) {
  return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(kWords, load_lanes(kHalves, &x->bits, count))));
}

HWY_INLINE Floats load(const Float16* x, int64_t count) {
  const Words bits = hn::PromoteTo(kWords, load_lanes(kHalves, &x->bits, count));
  const Words magnitude = bits & all_bits(0x7fff), shifted = hn::ShiftLeft<13>(magnitude);
  Words wide = hn::IfThenElse(magnitude > all_bits(0x3ff), shifted + all_bits(kFp16Rebias),
                              to_bits(hn::ConvertTo(kFloats, magnitude) * all(0x1p-24F)));
  wide = hn::IfThenElse(magnitude > all_bits(0x7bff), shifted | all_bits(kInfinityBits), wide);
  return from_bits(wide | hn::ShiftLeft<16>(bits & all_bits(0x8000)));
}

HWY_INLINE void store(float* y, int64_t count, Floats value) { store_lanes(kFloats, y, count, value); }

HWY_INLINE void store(BFloat16* y, int64_t count, Floats value) {
  const Words wide = to_bits(value);
  const Words rounded = wide + all_bits(0x7fff) + (hn::ShiftRight<16>(wide) & all_bits(1));
  const Words kept =
      hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(value)), wide | all_bits(0x400000), rounded);
  store_lanes(kHalves, &y->bits, count,
              hn::TruncateTo(kHalves, hn::BitCast(kUnsigned, hn::ShiftRight<16>(kept))));
}

HWY_INLINE void store(Float16* y, int64_t count, Floats value) {
  const Words magnitude = to_bits(hn::Abs(value));
  const Words odd = hn::ShiftRight<13>(magnitude) & all_bits(1);
  Words bits = hn::IfThenElse(magnitude < to_bits(all(0x1p-14F)),
                              to_bits(hn::Abs(value) + all(0.5F)) - to_bits(all(0.5F)),
                              hn::ShiftRight<13>(magnitude + all_bits(0xfff - kFp16Rebias) + odd));
  bits = hn::IfThenElse(magnitude < to_bits(all(65520.0F)), bits, all_bits(0x7c00));
  bits = hn::IfThenElse(magnitude > all_bits(kInfinityBits), all_bits(0x7e00), bits);
  bits = bits | (hn::ShiftRight<16>(to_bits(value)) & all_bits(0x8000));
  store_lanes(kHalves, &y->bits, count, hn::DemoteTo(kHalves, bits));
}

/// Calls `body` with a value of the type that a float dtype names.
template <class Body>
HWY_INLINE void visit_float(DType dtype, const Body& body) {
  if (dtype == DType::fp32) return body(float{});
  if (dtype == DType::bf16) return body(BFloat16{});
  if (dtype == DType::fp16) return body(Float16{});
  wg::detail::refuse_dtype("a vector loop", dtype);
}

}  // namespace
}  // namespace wg::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
