// One launch for a whole pass. A block takes a head through its chunks, in fp32, with its work in memory that
// stays in the second-level cache.
#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/delta_chunks.h>

namespace wg::kernels::cuda {
namespace {

using kernels::detail::Tile;

/// The team of DeltaHead that is one block of kThreads.
struct OneBlock {
  using In = Reader;
  using Out = Writer;

  /// A product goes in squares of kSide, of which a thread has kOwn by kOwn, and kDepth terms at a time.
  static constexpr int kSide = 64, kOwn = 4, kDepth = 16, kAcross = kSide / kOwn;
  static_assert(kAcross * kAcross == kThreads);
  using Panel = float[kDepth][kSide + kOwn];

  template <class F>
  static __device__ __forceinline__ void each(int rows, int columns, F f) {
#pragma unroll 1
    for (int at = static_cast<int>(threadIdx.x); at < rows * columns; at += kThreads)
      f(at / columns, at % columns);
    __syncthreads();
  }

  /// panel[l][i] = x[first + i][first_term + l], or 0 outside x. Neighbouring threads read neighbours.
  static __device__ __forceinline__ void stage(Panel& panel, const Tile& x, int first, int first_term) {
#pragma unroll
    for (int part = 0; part < kDepth * kSide / kThreads; ++part) {
      const int at = part * kThreads + static_cast<int>(threadIdx.x);
      const int i = x.turned ? at % kSide : at / kDepth, l = x.turned ? at / kSide : at % kDepth;
      const int row = x.turned ? first_term + l : first + i, column = x.turned ? first + i : first_term + l;
      panel[l][i] = row < x.rows && column < x.columns ? x(row, column) : 0;
    }
  }

  static __device__ __forceinline__ void multiply_square(const Tile& c, const Tile& a, const Tile& b,
                                                         bool add, int first_row, int first_column) {
    __shared__ Panel left, right;
    const int row = static_cast<int>(threadIdx.x) / kAcross * kOwn;
    const int column = static_cast<int>(threadIdx.x) % kAcross * kOwn;
    const int rows = c.rows - first_row - row, columns = c.columns - first_column - column;
    float sums[kOwn][kOwn] = {};
#pragma unroll 1
    for (int term = 0; term < (a.turned ? a.rows : a.columns); term += kDepth) {
      stage(left, a, first_row, term);
      stage(right, b.t(), first_column, term);
      __syncthreads();
      if (rows > 0 && columns > 0) {
#pragma unroll 4
        for (int l = 0; l < kDepth; ++l) {
#pragma unroll
          for (int at = 0; at < kOwn * kOwn; ++at)
            sums[at / kOwn][at % kOwn] += left[l][row + at / kOwn] * right[l][column + at % kOwn];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int at = 0; at < kOwn * kOwn; ++at) {
      const int i = at / kOwn, j = at % kOwn;
      if (i >= rows || j >= columns) continue;
      float& to = c(first_row + row + i, first_column + column + j);
      to = add ? to + sums[i][j] : sums[i][j];
    }
  }

  static __device__ __forceinline__ void multiply(const Tile& c, const Tile& a, const Tile& b, bool add) {
#pragma unroll 1
    for (int row = 0; row < c.rows; row += kSide) {
#pragma unroll 1
      for (int column = 0; column < c.columns; column += kSide) multiply_square(c, a, b, add, row, column);
    }
    __syncthreads();
  }

  static __device__ __forceinline__ void dots(float* out, const Tile& a, const Tile& b) {
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x) / kWarp; i < a.rows; i += kThreads / kWarp) {
      float sum = 0;
      for (int j = lane; j < a.columns; j += kWarp) sum += a(i, j) * b(i, j);
      sum = warp_reduce(sum, Add{});
      if (lane == 0) out[i] = sum;
    }
    __syncthreads();
  }

  /// The columns are independent, so each has a thread.
  static __device__ __forceinline__ void solve(const Tile& x, const Tile& a) {
    each(1, x.columns, [=](int /*row*/, int column) {
      for (int step = 1; step < x.rows; ++step) {
        const int i = a.turned ? x.rows - 1 - step : step, first = a.turned ? i + 1 : 0;
        float sum = x(i, column);
        for (int j = first; j < first + step; ++j) sum -= (a.turned ? a(j, i) : a(i, j)) * x(j, column);
        x(i, column) = sum;
      }
    });
  }

  static __device__ __forceinline__ void load(const Tile& x, const Reader& from, int64_t at, int64_t pitch) {
    each(x.rows, x.columns, [&](int i, int j) { x(i, j) = from.at(at + i * pitch + j); });
  }
  static __device__ __forceinline__ void store(const Tile& x, const Writer& to, int64_t at, int64_t pitch) {
    each(x.rows, x.columns, [&](int i, int j) { to.put(at + i * pitch + j, x(i, j)); });
  }
};

using BlockHead = kernels::detail::DeltaHead<OneBlock>;

template <bool kBackward>
__global__ void __launch_bounds__(kThreads, 1) delta_rule_kernel(BlockHead::Operands operands) {
  for (int64_t task = blockIdx.x; task < operands.tasks; task += operands.teams) {
    BlockHead head(operands, blockIdx.x, task);
    kBackward ? head.backward() : head.forward();
  }
}

}  // namespace

void delta_rule_pass(const DeltaPass& pass) {
  const BlockHead::Operands operands(pass, [](const Tensor& x, bool written) -> void* {
    if (!x.defined()) return nullptr;
    return written ? output_bytes(x, x.numel()) : const_cast<std::byte*>(input_bytes(x, x.numel()));
  });
  const bool backward = pass.dout.defined();
  launch(backward ? "delta_rule_backward" : "delta_rule",
         backward ? delta_rule_kernel<true> : delta_rule_kernel<false>,
         {pass.scratch.device(), blocks_for(operands.teams, 1), kThreads}, operands);
}

}  // namespace wg::kernels::cuda
