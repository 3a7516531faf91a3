// Kernels in which a thread keeps to one pack of columns and walks down the rows, so that it can also sum
// them. Each block sums its own band of rows, and a second kernel adds up the bands.
#pragma once

#include <vector>

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels::cuda {

/// Cuts each of a stack of [rows, width] matrices into bands of rows and strips of columns, one block for
/// each.
class Tiling {
 public:
  Tiling(Device device, int64_t rows, int64_t width, int64_t matrices = 1) : rows_(rows) {
    // Narrow strips have tall bands. That suits small inputs, whose sums then need no second kernel.
    const int64_t packs = ceil_div(width, kPack);
    const bool small = matrices * rows * packs < resident_blocks(device, 2) * kThreads * kRowsPerThread;
    unsigned across = small ? 4 : kWarp;
    while (across / 2 >= packs && across > 1) across /= 2;
    const unsigned down = threads_for(rows * across) / across;
    band_rows_ = int64_t{down} * kRowsPerThread;
    strips_ = blocks_for(packs, across);
    bands_ = blocks_for(rows, band_rows_);
    grid_ = {device, blocks_for(matrices * bands_ * strips_, 1), {across, down}};
  }

  const Grid& grid() const { return grid_; }
  int64_t bands() const { return bands_; }

  /// The first of this thread's columns. It may lie past the width.
  __device__ int64_t column() const {
    return (int64_t{blockIdx.x % strips_} * blockDim.x + threadIdx.x) * kPack;
  }
  /// This block's band, counted through all the matrices.
  __device__ int64_t band() const { return blockIdx.x / strips_; }
  __device__ int64_t matrix() const { return blockIdx.x / strips_ / bands_; }
  /// The band's rows within its matrix. A thread takes those at threadIdx.y, modulo blockDim.y.
  __device__ int64_t begin() const { return blockIdx.x / strips_ % bands_ * band_rows_; }
  __device__ int64_t end() const { return std::min(begin() + band_rows_, int64_t{rows_}); }

 private:
  /// Also the longest serial sum.
  static constexpr int kRowsPerThread = 16;

  Grid grid_;
  int64_t rows_, band_rows_;
  unsigned strips_, bands_;
};

/// Adds up the packs of the threads that share threadIdx.x, and stores the total. The whole block calls it,
/// and has at most kThreads threads unless blockDim.y is 1.
__device__ inline void store_column_sums(const Writer& out, int64_t offset, int64_t count, Pack sums) {
  __shared__ float shared[kPack][kThreads];
  if (!out) return;
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned rows = blockDim.y; rows > 1; rows = (rows + 1) / 2) {
    const unsigned kept = (rows + 1) / 2;
    if (threadIdx.y >= kept && threadIdx.y < rows) {
      for (int i = 0; i < kPack; ++i) shared[i][thread] = sums[i];
    }
    __syncthreads();
    if (threadIdx.y + kept < rows) {
      for (int i = 0; i < kPack; ++i) sums[i] += shared[i][thread + kept * blockDim.x];
    }
  }
  if (threadIdx.y == 0) out.store(offset, count, sums);
  __syncthreads();  // The next call writes `shared` again.
}

/// Where a kernel puts one row of sums per band, for up to three sinks [width] that may be empty. One launch
/// then adds up the bands of all of them.
class BandSums {
 public:
  static constexpr size_t kMostSinks = 3;

  BandSums(const Sink& out, int64_t bands) : BandSums(std::vector{out}, bands) {}
  BandSums(std::vector<Sink> outs, int64_t bands);

  Writer writer(size_t sink = 0) const;
  /// Call after the launch.
  void finish() const;

 private:
  std::vector<Sink> outs_;
  Tensor partial_;  // [sinks that are not empty, bands, width], unless there is only one band
};

}  // namespace wg::kernels::cuda
