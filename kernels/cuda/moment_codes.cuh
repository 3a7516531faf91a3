// A moment in 8 bits, on a GPU. A thread has a pack of codes, and four neighbours have a group.
#pragma once

#include <widegrad/core/random.h>
#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/moment_codes.h>

namespace wg::kernels::cuda {

/// Eight bytes on an 8-byte boundary, in the first two words.
__device__ __forceinline__ RawPack fetch_bytes(const int8_t* from) {
  const uint2 words = *reinterpret_cast<const uint2*>(from);
  return {{words.x, words.y}};
}
__device__ __forceinline__ int8_t byte_of(const RawPack& raw, int i) {
  return static_cast<int8_t>(raw.word[i / 4] >> (i % 4 * 8));
}
/// Writes f(0) to f(7) there.
template <class F>
__device__ __forceinline__ void store_bytes(int8_t* to, F f) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) words[i / 4] |= (static_cast<uint32_t>(f(i)) & 0xffU) << (i % 4 * 8);
  *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
}

/// A tensor that a kernel reads and then writes.
template <class T>
T* in_place(const Tensor& x) {
  input<T>(x);
  return output<T>(x);
}

/// Offsets and counts are as for a Reader.
class CodedMoment {
 public:
  CodedMoment() = default;
  CodedMoment(const Tensor& codes, const Tensor& scales)
      : codes_(in_place<int8_t>(codes)), scales_(in_place<BFloat16>(scales)) {}

  /// The third word is the scale.
  __device__ __forceinline__ RawPack fetch(int64_t at, int64_t count) const {
    if (count <= 0) return {};
    RawPack raw = fetch_bytes(codes_ + at);
    raw.word[2] = uint32_t{scales_[at / kMomentGroup].bits} << 16;
    return raw;
  }

  __device__ __forceinline__ Pack widen(const RawPack& raw) const {
    const float scale = float_from_bits(raw.word[2]);
    return make_pack([&](int i) {
      return scale < 0 ? decode_moment(RootCodes{scale}, byte_of(raw, i))
                       : decode_moment(SignedCodes{scale}, byte_of(raw, i));
    });
  }

  /// The whole warp calls it. `noise` is the pack's first element's.
  __device__ __forceinline__ void overwrite(int64_t at, int64_t count, const Pack& pack,
                                            uint32_t noise) const {
    GroupRange range;
#pragma unroll
    for (int i = 0; i < kPack; ++i) range.add(i < count ? pack[i] : 0);
#pragma unroll
    for (int lanes = 1; lanes < kMomentGroup / kPack; lanes *= 2) {
      range.largest = std::max(range.largest, exchange(range.largest, lanes));
      range.negative |= exchange(range.negative, lanes);
    }
    __syncwarp();  // All have read the old scale.
    if (count <= 0) return;
    const float scale = range.scale();
    if (at % kMomentGroup == 0)
      scales_[at / kMomentGroup].bits = static_cast<uint16_t>(float_to_bits(scale) >> 16);
    store_bytes(codes_ + at, [&](int i) {
      const float own = unit_float(element_noise(noise, i));
      return scale < 0 ? encode_moment(RootCodes{scale}, pack[i], own)
                       : encode_moment(SignedCodes{scale}, pack[i], own);
    });
  }

 private:
  int8_t* codes_ = nullptr;
  BFloat16* scales_ = nullptr;
};

}  // namespace wg::kernels::cuda
