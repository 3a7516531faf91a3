#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/columns.cuh>
#include <widegrad/kernels/rotary.h>

namespace wg::kernels::cuda {
namespace {

/// A pack from the first half of a head's vector, and the pack of the second half that it pairs with.
struct Pairs {
  Pack low, high;
};

/// Neighbouring heads of a packed projection that share a gain. To the Tiling each head's vector is a row, of
/// `half` columns; a block has at most a warp across, so a row's sums need only shuffles.
struct HeadGroup {
  Reader table, gain;
  int64_t heads, half, table_rows, token_pitch;
  float epsilon;

  __device__ int64_t offset(int64_t row) const { return row / heads * token_pitch + row % heads * 2 * half; }

  __device__ __forceinline__ Pairs load(const Reader& x, int64_t at, int64_t count) const {
    const RawPack low = x.fetch(at, count), high = x.fetch(at + half, count);
    return {x.widen(low), x.widen(high)};
  }

  /// `direction` is 1, or -1 to undo the rotation.
  __device__ __forceinline__ Pairs rotate(const Pairs& x, int64_t row, int64_t column, int64_t count,
                                          float direction) const {
    const Pairs angle = load(table, row / heads % table_rows * 2 * half + column, count);
    return {
        make_pack([&](int i) { return x.low[i] * angle.low[i] - direction * x.high[i] * angle.high[i]; }),
        make_pack([&](int i) { return x.high[i] * angle.low[i] + direction * x.low[i] * angle.high[i]; })};
  }

  /// The mean over a row's columns, given the sum for each pack of pairs. The whole warp calls it.
  template <class F>
  __device__ __forceinline__ float mean(bool exists, F sum_at) const {
    float sum = 0;
    for (int64_t column = threadIdx.x * kPack; exists && column < half; column += blockDim.x * kPack) {
      sum += sum_at(column, half - column);
    }
    return warp_reduce(sum, Add{}, static_cast<int>(blockDim.x)) / static_cast<float>(2 * half);
  }

  __device__ __forceinline__ float reciprocal_rms(const Reader& x, int64_t at, bool exists) const;
};

__device__ __forceinline__ Pairs times(const Pairs& a, const Pairs& b, float factor = 1) {
  return {make_pack([&](int i) { return a.low[i] * factor * b.low[i]; }),
          make_pack([&](int i) { return a.high[i] * factor * b.high[i]; })};
}

__device__ __forceinline__ Pairs plus(const Pairs& a, float a_factor, const Pairs& b, float b_factor) {
  return {make_pack([&](int i) { return a.low[i] * a_factor + b.low[i] * b_factor; }),
          make_pack([&](int i) { return a.high[i] * a_factor + b.high[i] * b_factor; })};
}

__device__ __forceinline__ float dot(const Pairs& a, const Pairs& b) {
  const Pairs product = times(a, b);
  return total_of(product.low) + total_of(product.high);
}

__device__ __forceinline__ float HeadGroup::reciprocal_rms(const Reader& x, int64_t at, bool exists) const {
  return rsqrtf(epsilon + mean(exists, [&](int64_t column, int64_t count) {
                  const Pairs v = load(x, at + column, count);
                  return dot(v, v);
                }));
}

// Without a gain the backward pass is this kernel too, in the other direction.
template <bool kNormed>
__global__ void __launch_bounds__(kThreads)
    rotary_kernel(Writer y, Reader x, HeadGroup group, Tiling tiling, float direction) {
  const int64_t column = tiling.column(), end = tiling.end();
#pragma unroll 1
  for (int64_t row = tiling.begin() + threadIdx.y; row - threadIdx.y < end; row += blockDim.y) {
    const int64_t at = group.offset(row), count = row < end ? group.half - column : 0;
    const float rstd = kNormed ? group.reciprocal_rms(x, at, row < end) : 1;
    Pairs v = group.load(x, at + column, count);
    if (kNormed) v = times(v, group.load(group.gain, column, count), rstd);
    v = group.rotate(v, row, column, count, direction);
    y.store(at + column, count, v.low);
    y.store(at + group.half + column, count, v.high);
  }
}

__global__ void __launch_bounds__(kThreads)
    rotary_norm_backward_kernel(Writer dx, Writer dgain, Reader dy, Reader x, HeadGroup group,
                                Tiling tiling) {
  const int64_t column = tiling.column(), end = tiling.end(), half = group.half;
  Pairs gain_sums = {};
#pragma unroll 1
  for (int64_t row = tiling.begin() + threadIdx.y; row - threadIdx.y < end; row += blockDim.y) {
    const int64_t at = group.offset(row), count = row < end ? half - column : 0;
    const auto upstream = [&](int64_t c, int64_t n) {
      return group.rotate(group.load(dy, at + c, n), row, c, n, -1);
    };
    const float rstd = group.reciprocal_rms(x, at, row < end);
    const float along = group.mean(row < end, [&](int64_t c, int64_t n) {
      return dot(times(upstream(c, n), group.load(group.gain, c, n)), group.load(x, at + c, n));
    });
    if (count <= 0) continue;
    const Pairs up = upstream(column, count), v = group.load(x, at + column, count);
    gain_sums = plus(gain_sums, 1, times(v, up), rstd);
    const Pairs d =
        plus(times(up, group.load(group.gain, column, count)), rstd, v, -rstd * rstd * along * rstd);
    dx.store(at + column, count, d.low);
    dx.store(at + half + column, count, d.high);
  }
  store_column_sums(dgain, tiling.band() * 2 * half + column, half - column, gain_sums.low);
  store_column_sums(dgain, tiling.band() * 2 * half + half + column, half - column, gain_sums.high);
}

/// One launch's heads: [begin, end) of each token.
struct HeadRange {
  int64_t begin, end;

  Tensor of(const Tensor& packed) const { return packed.slice(2, begin, end); }
  Sink of(const Sink& packed) const { return {of(packed.tensor), packed.accumulate}; }
  Tiling tiling(const Tensor& packed) const {
    return {packed.device(), packed.size(0) * packed.size(1) * (end - begin), packed.size(3) / 2};
  }
  HeadGroup group(const Tensor& packed, const Rotary& args, const Tensor& gain) const {
    return {Reader(args.table),
            Reader(gain),
            end - begin,
            packed.size(3) / 2,
            args.table.numel() / packed.size(3),
            packed.size(2) * packed.size(3),
            args.epsilon};
  }
};

void rotate_heads(const Sink& y, const Tensor& x, const Rotary& args, HeadRange heads, const Tensor& gain,
                  float direction) {
  const Tiling tiling = heads.tiling(x);
  launch("rotary", gain.defined() ? rotary_kernel<true> : rotary_kernel<false>, tiling.grid(),
         Writer(heads.of(y)), Reader(heads.of(x)), heads.group(x, args, gain), tiling, direction);
}

void copy_value_heads(const Sink& y, const Tensor& x, const Rotary& args) {
  const HeadRange values = {args.heads + args.kv_heads, x.size(2)};
  if (args.kv_heads > 0) copy(values.of(y), values.of(x));
}

}  // namespace

void rotary(const Tensor& y, const Rotary& args) {
  const int64_t rotated = args.heads + args.kv_heads;
  if (args.q_gain.defined()) {
    rotate_heads(y, args.qkv, args, {0, args.heads}, args.q_gain, 1);
    rotate_heads(y, args.qkv, args, {args.heads, rotated}, args.k_gain, 1);
  } else {
    rotate_heads(y, args.qkv, args, {0, rotated}, {}, 1);
  }
  copy_value_heads(y, args.qkv, args);
}

void rotary_backward(const RotarySinks& grad, const Tensor& dy, const Rotary& args) {
  const auto normed = [&](HeadRange heads, const Tensor& gain, const Sink& dgain) {
    const Tiling tiling = heads.tiling(dy);
    const BandSums gain_sums(dgain, tiling.bands());
    launch("rotary_norm_backward", rotary_norm_backward_kernel, tiling.grid(), Writer(heads.of(grad.dqkv)),
           gain_sums.writer(), Reader(heads.of(dy)), Reader(heads.of(args.qkv)), heads.group(dy, args, gain),
           tiling);
    gain_sums.finish();
  };
  const int64_t rotated = args.heads + args.kv_heads;
  if (args.q_gain.defined()) {
    normed({0, args.heads}, args.q_gain, grad.dq_gain);
    normed({args.heads, rotated}, args.k_gain, grad.dk_gain);
  } else {
    rotate_heads(grad.dqkv, dy, args, {0, rotated}, {}, -1);
  }
  copy_value_heads(grad.dqkv, dy, args);
}

}  // namespace wg::kernels::cuda
