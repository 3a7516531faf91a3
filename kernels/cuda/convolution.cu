// A thread keeps to one pack of channels and walks down the tokens, so the cache serves its neighbours' rows.
#include <widegrad/kernels/convolution.h>
#include <widegrad/kernels/cuda/columns.cuh>

namespace wg::kernels::cuda {
namespace {

using kernels::detail::Neighbours;

Neighbours neighbours_in(const Tensor& x, const Tensor& positions) {
  return {input<int32_t>(positions), x.size(1), x.size(0) * x.size(1)};
}

/// sums + a * b, for the packs at those offsets.
__device__ __forceinline__ Pack plus_product(const Pack& sums, const Reader& a, int64_t a_offset,
                                             const Reader& b, int64_t b_offset, int64_t count) {
  const RawPack raw_a = a.fetch(a_offset, count), raw_b = b.fetch(b_offset, count);
  const Pack left = a.widen(raw_a), right = b.widen(raw_b);
  return make_pack([&](int i) { return sums[i] + left[i] * right[i]; });
}

__global__ void __launch_bounds__(kThreads)
    convolve_kernel(Writer out, Reader x, Reader taps, Neighbours tokens, Tiling tiling, int64_t width,
                    int64_t channels, bool reverse) {
  const int64_t column = tiling.column(), count = channels - column, end = tiling.end();
#pragma unroll 1
  for (int64_t row = tiling.begin() + threadIdx.y; row < end; row += blockDim.y) {
    Pack sums = {};
#pragma unroll 1
    for (int64_t d = 0; d < width && tokens.reaches_back(reverse ? row + d : row, d); ++d) {
      sums = plus_product(sums, taps, (width - 1 - d) * channels + column, x,
                          (reverse ? row + d : row - d) * channels + column, count);
    }
    out.store(row * channels + column, count, sums);
  }
}

// Each tap is one of the tiling's matrices.
__global__ void __launch_bounds__(kThreads)
    convolve_taps_kernel(Writer bands, Reader dy, Reader x, Neighbours tokens, Tiling tiling, int64_t width,
                         int64_t channels) {
  const int64_t column = tiling.column(), count = channels - column, end = tiling.end();
  const int64_t distance = width - 1 - tiling.matrix();
  Pack sums = {};
#pragma unroll 1
  for (int64_t row = tiling.begin() + threadIdx.y; row < end; row += blockDim.y) {
    if (!tokens.reaches_back(row, distance)) continue;
    sums = plus_product(sums, dy, row * channels + column, x, (row - distance) * channels + column, count);
  }
  store_column_sums(bands, tiling.band() * channels + column, count, sums);
}

}  // namespace

void convolve(const Sink& out, const Tensor& x, const Tensor& taps, const Tensor& positions, bool reverse) {
  const Tiling tiling(x.device(), x.size(0) * x.size(1), x.size(2));
  launch("convolve", convolve_kernel, tiling.grid(), Writer(out), Reader(x), Reader(taps),
         neighbours_in(x, positions), tiling, taps.size(0), x.size(2), reverse);
}

void convolve_taps(const Tensor& dtaps, const Tensor& dy, const Tensor& x, const Tensor& positions) {
  const int64_t width = dtaps.size(0), channels = dtaps.size(1);
  const Tiling tiling(x.device(), x.size(0) * x.size(1), channels, width);
  const Tensor bands = Tensor::empty({width, tiling.bands(), channels}, DType::fp32, x.device());
  launch("convolve_taps", convolve_taps_kernel, tiling.grid(), Writer(bands), Reader(dy, width * dy.numel()),
         Reader(x, width * x.numel()), neighbours_in(x, positions), tiling, width, channels);
  sum(dtaps, bands, 1);
}

}  // namespace wg::kernels::cuda
