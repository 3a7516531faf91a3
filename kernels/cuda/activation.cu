#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/cuda/columns.cuh>
#include <widegrad/kernels/cuda/gate.cuh>

namespace wg::kernels::cuda {
namespace {

// `width` is y's. A row of a gated activation's x is the gates, then the values that they multiply.
template <Activation kKind, bool kBf16Packs>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(Writer y, Reader x, Tiling tiling, int64_t width) {
  constexpr bool kGated = kKind != Activation::gelu;
  constexpr int kRows = kBf16Packs && !kGated ? 4 : kBf16Packs || !kGated ? 2 : 1;
  y = y.specialized<kBf16Packs>();
  x = x.specialized<kBf16Packs>();
  const int64_t column = tiling.column(), end = tiling.end(), pitch = kGated ? 2 * width : width;
  if (column >= width) return;
#pragma unroll 1
  for (int64_t first = tiling.begin() + threadIdx.y; first < end; first += kRows * blockDim.y) {
    RawPack gates[kRows], values[kRows];
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y, count = row < end ? width - column : 0;
      gates[j] = x.fetch(row * pitch + column, count);
      values[j] = x.fetch(row * pitch + width + column, kGated ? count : 0);
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y;
      y.overwrite(row * width + column, row < end ? width - column : 0,
                  activated<kKind>({x.widen(gates[j]), x.widen(values[j])}));
    }
  }
}

template <Activation kKind, bool kBf16Packs>
__global__ void __launch_bounds__(kThreads)
    activate_backward_kernel(Writer dx, Writer dbias, Reader dy, Reader x, Tiling tiling, int64_t width) {
  constexpr bool kGated = kKind != Activation::gelu;
  constexpr int kRows = kBf16Packs && !kGated ? 2 : 1;
  dx = dx.specialized<kBf16Packs>();
  dy = dy.specialized<kBf16Packs>();
  x = x.specialized<kBf16Packs>();
  const int64_t column = tiling.column(), end = tiling.end(), pitch = kGated ? 2 * width : width;
  Pack gate_sums = {}, value_sums = {};
#pragma unroll 1
  for (int64_t first = tiling.begin() + threadIdx.y; first < end; first += kRows * blockDim.y) {
    RawPack upstream[kRows], gates[kRows], values[kRows];
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y, count = row < end ? width - column : 0;
      upstream[j] = dy.fetch(row * width + column, count);
      gates[j] = x.fetch(row * pitch + column, count);
      values[j] = x.fetch(row * pitch + width + column, kGated ? count : 0);
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y, count = row < end ? width - column : 0;
      const GatePacks gradient =
          activation_gradient<kKind>(dy.widen(upstream[j]), {x.widen(gates[j]), x.widen(values[j])});
      gate_sums = make_pack([&](int i) { return gate_sums[i] + gradient.gates[i]; });
      value_sums = make_pack([&](int i) { return value_sums[i] + gradient.values[i]; });
      dx.store(row * pitch + column, count, gradient.gates);
      if (kGated) dx.store(row * pitch + width + column, count, gradient.values);
    }
  }
  store_column_sums(dbias, tiling.band() * pitch + column, width - column, gate_sums);
  if (kGated) store_column_sums(dbias, tiling.band() * pitch + width + column, width - column, value_sums);
}

}  // namespace

void activate(Activation kind, const Tensor& y, const Tensor& x) {
  const int64_t width = y.size(1);
  const Tiling tiling(y.device(), y.size(0), width);
  const auto kernel = with_activation(kind, [packs = all_bf16_packs(width, {y, x})](auto is) {
    return packs ? activate_kernel<decltype(is)::value, true> : activate_kernel<decltype(is)::value, false>;
  });
  launch("activate", kernel, tiling.grid(), Writer(y), Reader(x), tiling, width);
}

void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy,
                       const Tensor& x) {
  const int64_t width = dy.size(1);
  const Tiling tiling(dy.device(), dy.size(0), width);
  const BandSums bias_sums(dbias, tiling.bands());
  const auto kernel = with_activation(kind, [packs = all_bf16_packs(width, {dx.tensor, dy, x})](auto is) {
    return packs ? activate_backward_kernel<decltype(is)::value, true>
                 : activate_backward_kernel<decltype(is)::value, false>;
  });
  launch("activate_backward", kernel, tiling.grid(), Writer(dx), bias_sums.writer(), Reader(dy), Reader(x),
         tiling, width);
  bias_sums.finish();
}

}  // namespace wg::kernels::cuda
