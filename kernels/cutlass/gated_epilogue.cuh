// What a thread does with its sums of one tile of a GatedProduct. It has no CUTLASS in it, so that the
// emulator can run it.
//
// The sums are rounded to bf16 first, so the results are those of the product and the activation apart.
#pragma once

#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/gate.cuh>
#include <widegrad/kernels/cutlass/gated_product.h>

namespace wg::kernels::cuda {

/// Four warps work out a square of this side, and each thread holds as many of its sums.
inline constexpr int kGatedTile = 128;

/// Where in the tile a thread's sum lies, as Hopper's tensor cores deal them out.
WG_HOST_DEVICE constexpr int tile_row(int thread, int sum) {
  return sum / 64 * 64 + thread / kWarp * 16 + sum / 2 % 2 * 8 + thread % kWarp / 4;
}
WG_HOST_DEVICE constexpr int tile_column(int thread, int sum) {
  return sum % 64 / 4 * 8 + thread % 4 * 2 + sum % 2;
}

template <bool kBackward>
class GatedEpilogue {
 public:
  /// Of the activation, in a tile. Forward, the tile has these gates and then their values.
  static constexpr int kColumns = kBackward ? kGatedTile : kGatedTile / 2;

  GatedEpilogue() = default;
  explicit GatedEpilogue(const GatedProduct& p)
      : saved_(kBackward ? Reader(p.hidden) : Reader()),
        wide_(kBackward ? p.out : p.hidden),
        narrow_(kBackward ? Tensor() : p.out),
        rows_(p.a.size(0)),
        width_(p.width()),
        gelu_(p.kind == Activation::geglu) {}

  /// Whole warps call it. sums(i) is the thread's sum number i.
  template <class Sums>
  __device__ __forceinline__ void finish(const Sums& sums, int64_t down, int64_t across, int thread) const {
    constexpr int kPacks = kColumns / (4 * kPack);
    const Reader saved = saved_.specialized<true>();
    const Writer wide = wide_.specialized<true>(), narrow = narrow_.specialized<true>();
    const int64_t first_column = across * kColumns + thread % 4 * kPack;
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const int first = line / 2 * 64 + line % 2 * 2;
      const int64_t row = down * kGatedTile + tile_row(thread, first), at = row * 2 * width_;
      const auto column = [&](int j) { return first_column + j * 4 * kPack; };
      const auto count = [&](int j) { return row < rows_ ? width_ - column(j) : 0; };
      RawPack gates[kPacks], values[kPacks];
#pragma unroll
      for (int j = 0; j < kPacks; ++j) {
        gates[j] = kBackward ? saved.fetch(at + column(j), count(j)) : gather(sums, first, j, thread);
        values[j] = kBackward ? saved.fetch(at + width_ + column(j), count(j))
                              : gather(sums, first, kPacks + j, thread);
      }
#pragma unroll
      for (int j = 0; j < kPacks; ++j) {
        GatePacks x = {saved.widen(gates[j]), saved.widen(values[j])};
        if constexpr (kBackward) {
          const Pack dy = saved.widen(gather(sums, first, j, thread));
          x = gelu_ ? activation_gradient<Activation::geglu>(dy, x)
                    : activation_gradient<Activation::swiglu>(dy, x);
        } else {
          narrow.overwrite(row * width_ + column(j), count(j),
                           gelu_ ? activated<Activation::geglu>(x) : activated<Activation::swiglu>(x));
        }
        wide.overwrite(at + column(j), count(j), x.gates);
        wide.overwrite(at + width_ + column(j), count(j), x.values);
      }
    }
  }

 private:
  /// Four neighbouring threads hold two of every eight columns of a row. They swap those of the row's 32
  /// columns number `group`, so that each has a whole pack, and memory is accessed in whole sectors.
  template <class Sums>
  __device__ __forceinline__ static RawPack gather(const Sums& sums, int first, int group, int thread) {
    RawPack raw = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = first + 4 * (4 * group + j);
      raw.word[j] = round_pair<BFloat16>(sums(i), sums(i + 1));
    }
#pragma unroll
    for (int swap = 0; swap < 4; ++swap) {
      const int flip = swap < 2 ? 1 : 2, low = swap < 2 ? 2 * swap : swap - 2, high = low + flip;
      const bool upper = (thread & flip) != 0;
      const uint32_t got = exchange(upper ? raw.word[low] : raw.word[high], flip);
      raw.word[low] = upper ? got : raw.word[low];
      raw.word[high] = upper ? raw.word[high] : got;
    }
    return raw;
  }

  Reader saved_;
  Writer wide_, narrow_;
  int64_t rows_ = 0, width_ = 0;
  bool gelu_ = false;
};

}  // namespace wg::kernels::cuda
