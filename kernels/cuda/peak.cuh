// The largest magnitude among the values that a kernel handles, as one result for each of its warps.
#pragma once

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/fp8_format.h>

namespace wg::kernels::cuda {

/// Room for the peaks of a launch with a one-dimensional grid. Rounding keeps the order of magnitudes, so in
/// a result's dtype these are the peaks of that result as it is stored.
inline Tensor warp_peaks(const Grid& grid, DType dtype) {
  return Tensor::empty({int64_t{grid.blocks.x} * (grid.threads.x * grid.threads.y / kWarp)}, dtype,
                       grid.device);
}

struct Larger {
  __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return a > b ? a : b; }
};

struct Peak {
  __device__ __forceinline__ void add(const Pack& values) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) bits = Larger{}(bits, magnitude_bits(values[i]));
  }

  /// Every thread calls it.
  __device__ __forceinline__ void store(const Writer& peaks) const {
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / kWarp;
    const float peak = float_from_bits(warp_reduce(bits, Larger{}));
    if (thread % kWarp == 0) peaks.put(int64_t{blockIdx.x} * warps + thread / kWarp, peak);
  }

  uint32_t bits = 0;
};

}  // namespace wg::kernels::cuda
