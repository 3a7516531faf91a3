// Highway compiles this file once per instruction set.
#include <algorithm>
#include <cstdlib>

#include <widegrad/kernels/cpu/simd.h>

// What remains is AVX-512, AVX2, NEON and the portable fallback.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "widegrad/kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <widegrad/kernels/cpu/simd_lanes.h>
#include <widegrad/kernels/cpu/simd_lean.h>
#include <widegrad/kernels/cpu/simd_product.h>

HWY_BEFORE_NAMESPACE();
namespace wg::kernels::cpu::HWY_NAMESPACE {
namespace {

void widen(float* y, const std::byte* bytes, DType dtype, int64_t n) {
  visit_float(dtype, [=](auto element) WG_LANES {
    const auto* x = reinterpret_cast<const decltype(element)*>(bytes);
    each(n, [=](int64_t i, int64_t c) WG_LANES { store(y + i, c, load(x + i, c)); });
  });
}

void narrow(std::byte* bytes, DType dtype, bool accumulate, const float* x, int64_t n) {
  visit_float(dtype, [=](auto element) WG_LANES {
    auto* y = reinterpret_cast<decltype(element)*>(bytes);
    each(n, [=](int64_t i, int64_t c)
                WG_LANES { store(y + i, c, accumulate ? load(x + i, c) + load(y + i, c) : load(x + i, c)); });
  });
}

/// The sum of term(i, count) over [0, n), in four chains so that the additions overlap.
template <class Term>
HWY_INLINE float sum_terms(int64_t n, const Term& term) {
  Floats s0 = all(0), s1 = s0, s2 = s0, s3 = s0;
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    s0 = s0 + term(i, kLanes);
    s1 = s1 + term(i + kLanes, kLanes);
    s2 = s2 + term(i + 2 * kLanes, kLanes);
    s3 = s3 + term(i + 3 * kLanes, kLanes);
  }
  each(n - i, [&](int64_t j, int64_t c) WG_LANES { s0 = s0 + term(i + j, c); });
  return total((s0 + s1) + (s2 + s3));
}

float sum(const float* x, int64_t n) {
  return sum_terms(n, [=](int64_t i, int64_t c) WG_LANES { return load(x + i, c); });
}

float dot(const float* a, const float* b, int64_t n) {
  return sum_terms(n, [=](int64_t i, int64_t c) WG_LANES { return load(a + i, c) * load(b + i, c); });
}

float max(const float* x, int64_t n) {
  if (n < kLanes) return *std::max_element(x, x + n);
  // The last vector may overlap the one before it.
  Floats most = load(x + n - kLanes, kLanes);
  for (int64_t i = 0; i + kLanes < n; i += kLanes) most = hn::Max(most, load(x + i, kLanes));
  return hn::GetLane(hn::MaxOfLanes(kFloats, most));
}

void shift_scale(float* y, const float* x, float shift, float scale, int64_t n) {
  each(n,
       [=](int64_t i, int64_t c) WG_LANES { store(y + i, c, (load(x + i, c) - all(shift)) * all(scale)); });
}

void add_scaled(float* y, const float* x, float scale, int64_t n) {
  each(n, [=](int64_t i, int64_t c)
              WG_LANES { store(y + i, c, hn::MulAdd(load(x + i, c), all(scale), load(y + i, c))); });
}

void multiply(float* y, const float* a, const float* b, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES { store(y + i, c, load(a + i, c) * load(b + i, c)); });
}

void add_product(float* y, const float* a, const float* b, int64_t n) {
  each(n, [=](int64_t i, int64_t c)
              WG_LANES { store(y + i, c, hn::MulAdd(load(a + i, c), load(b + i, c), load(y + i, c))); });
}

/// exp(x) = 2^k exp(r) with |r| <= ln(2) / 2, to about 2e-7. It is 0 below -87, so it is never subnormal.
HWY_INLINE Floats exp_lanes(Floats x) {
  x = hn::IfThenElse(x > all(89), all(89), x);
  // Floats next to 1.5 * 2^23 are whole numbers, so the sum's low bits are k plus the exponent's bias.
  const Floats rounder = all(0x1.8p23F + 127), biased = hn::MulAdd(x, all(1.44269504F), rounder);
  const Floats k = biased - rounder;
  // ln(2) in two parts, of which the first times k is exact.
  const Floats r = hn::MulAdd(k, all(-1.42860682e-6F), hn::MulAdd(k, all(-0x1.62e4p-1F), x));
  Floats series = all(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, all(term));
  }
  return hn::IfThenZeroElse(x < all(-87), series * from_bits(hn::ShiftLeft<23>(to_bits(biased))));
}

HWY_INLINE Floats sigmoid(Floats x) { return all(1) / (all(1) + exp_lanes(hn::Neg(x))); }

double exp(float* y, const float* x, float shift, int64_t n) {
  // Short fp32 sums, added up in fp64, keep a vocabulary-sized sum accurate.
  constexpr int64_t kRun = 64 * kLanes;
  double result = 0;
  for (int64_t first = 0; first < n; first += kRun) {
    Floats partial = all(0);
    each(std::min(kRun, n - first), [&](int64_t i, int64_t c) WG_LANES {
      const Floats value = exp_lanes(load(x + first + i, c) - all(shift));
      store(y + first + i, c, value);
      partial = partial + (c == kLanes ? value : hn::IfThenElseZero(hn::FirstN(kFloats, c), value));
    });
    result += total(partial);
  }
  return result;
}

void tanh(float* y, const float* x, float scale, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES {
    const Floats u = load(x + i, c) * all(scale), size = hn::Abs(u), square = u * u;
    const Floats e = exp_lanes(size * all(-2));
    // Near 0, 1 - e cancels. Five terms of Lambert's continued fraction are within 1e-8 there.
    const auto small = size < all(0.75F);
    const Floats above = size * hn::MulAdd(square + all(105), square, all(945));
    const Floats below = hn::MulAdd(hn::MulAdd(square, all(15), all(420)), square, all(945));
    const Floats ratio = hn::IfThenElse(small, above, all(1) - e) / hn::IfThenElse(small, below, all(1) + e);
    store(y + i, c, hn::CopySign(ratio, u));
  });
}

// The tanh form of GELU equals x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
constexpr float kGeluLinear = 2 * 0.7978845608F, kGeluCubic = kGeluLinear * 0.044715F;

HWY_INLINE Floats gelu_gate(Floats x) {
  return sigmoid(x * hn::MulAdd(x * x, all(kGeluCubic), all(kGeluLinear)));
}

void gelu(float* y, const float* x, int64_t n) {
  each(n,
       [=](int64_t i, int64_t c) WG_LANES { store(y + i, c, load(x + i, c) * gelu_gate(load(x + i, c))); });
}

/// `s` is gelu_gate(x).
HWY_INLINE Floats gelu_slope(Floats x, Floats s) {
  return hn::MulAdd(x * s * (all(1) - s), hn::MulAdd(x * x, all(3 * kGeluCubic), all(kGeluLinear)), s);
}

void gelu_backward(float* dx, const float* dy, const float* x, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES {
    const Floats v = load(x + i, c);
    store(dx + i, c, load(dy + i, c) * gelu_slope(v, gelu_gate(v)));
  });
}

void geglu(float* y, const float* x, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES {
    const Floats gate = load(x + i, c);
    store(y + i, c, gate * gelu_gate(gate) * load(x + n + i, c));
  });
}

void geglu_backward(float* dx, const float* dy, const float* x, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES {
    const Floats gate = load(x + i, c), up = load(x + n + i, c), s = gelu_gate(gate), g = load(dy + i, c);
    store(dx + i, c, g * up * gelu_slope(gate, s));
    store(dx + n + i, c, g * gate * s);
  });
}

void swiglu(float* y, const float* x, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES {
    const Floats gate = load(x + i, c);
    store(y + i, c, gate * sigmoid(gate) * load(x + n + i, c));
  });
}

void swiglu_backward(float* dx, const float* dy, const float* x, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES {
    const Floats gate = load(x + i, c), up = load(x + n + i, c), s = sigmoid(gate), g = load(dy + i, c) * s;
    store(dx + i, c, g * up * hn::MulAdd(gate, all(1) - s, all(1)));
    store(dx + n + i, c, g * gate);
  });
}

void rotate(float* y, const float* x, const float* table, float direction, int64_t n) {
  each(n, [=](int64_t i, int64_t c) WG_LANES {
    const Floats a = load(x + i, c), b = load(x + n + i, c);
    const Floats cosine = load(table + i, c), sine = load(table + n + i, c) * all(direction);
    store(y + i, c, a * cosine - b * sine);
    store(y + n + i, c, b * cosine + a * sine);
  });
}

const Simd& simd_for_target() {
  static constexpr Simd kLoops = {.panel_width = kPanelWidth,
                                  .is_avx512 = kLanes == 16,
                                  .widen = widen,
                                  .narrow = narrow,
                                  .sum = sum,
                                  .max = max,
                                  .dot = dot,
                                  .shift_scale = shift_scale,
                                  .add_scaled = add_scaled,
                                  .multiply = multiply,
                                  .add_product = add_product,
                                  .exp = exp,
                                  .tanh = tanh,
                                  .gelu = gelu,
                                  .gelu_backward = gelu_backward,
                                  .geglu = geglu,
                                  .geglu_backward = geglu_backward,
                                  .swiglu = swiglu,
                                  .swiglu_backward = swiglu_backward,
                                  .rotate = rotate,
                                  .decode_groups = decode_groups,
                                  .encode_groups = encode_groups,
                                  .join_bytes = join_bytes,
                                  .split_bytes = split_bytes,
                                  .packed_loops = packed_loops,
                                  .deliver = deliver};
  return kLoops;
}

}  // namespace
}  // namespace wg::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wg::kernels::cpu {

HWY_EXPORT(simd_for_target);

const Simd& simd() {
  // Lower bits are the better targets.
  [[maybe_unused]] static const bool limited = [] {
    if (std::getenv("WIDEGRAD_NO_AVX512") == nullptr) return false;
    hwy::DisableTargets(HWY_AVX2 - 1);
    return true;
  }();
  return HWY_DYNAMIC_DISPATCH(simd_for_target)();
}

}  // namespace wg::kernels::cpu
#endif
