#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/columns.cuh>
#include <widegrad/kernels/rotary.h>

namespace wg::kernels::cuda {
namespace {

/// A pack of a head's vector, and the pack that it pairs with.
struct Pairs {
  Pack low, high;
};

/// Where those two are in the vector, and how many elements they have.
struct PairPlace {
  int low, high, count;
};

/// How a head's vector falls into pairs, which are a Tiling's columns. Those that turn come first. The rest
/// of the vector is paired likewise, from a whole pack on.
struct Pairing {
  int turned, rest;

  WG_HOST_DEVICE int first_of_rest() const { return (turned + kPack - 1) / kPack * kPack; }
  WG_HOST_DEVICE int columns() const { return rest > 0 ? first_of_rest() + rest : turned; }
  WG_HOST_DEVICE int dim() const { return 2 * (turned + rest); }
  __device__ PairPlace at(int column) const {
    if (column < turned) return {column, column + turned, turned - column};
    const int low = 2 * turned + column - first_of_rest();
    return {low, low + rest, 2 * turned + rest - low};
  }
};

/// Neighbouring heads of a packed projection that share a gain. To the Tiling each head's vector is a row. A
/// block has at most a warp across, so a row's sums need only shuffles.
struct HeadGroup {
  Reader table, gain;
  Pairing pairing;
  int64_t heads, table_rows, token_pitch;
  float epsilon;

  __device__ int64_t offset(int64_t row) const {
    return row / heads * token_pitch + row % heads * pairing.dim();
  }

  __device__ __forceinline__ Pairs load(const Reader& x, int64_t at, PairPlace place) const {
    const RawPack low = x.fetch(at + place.low, place.count), high = x.fetch(at + place.high, place.count);
    return {x.widen(low), x.widen(high)};
  }

  __device__ __forceinline__ void store(const Writer& y, int64_t at, PairPlace place, const Pairs& x) const {
    y.store(at + place.low, place.count, x.low);
    y.store(at + place.high, place.count, x.high);
  }

  /// `direction` is 1, or -1 to undo the rotation.
  __device__ __forceinline__ Pairs rotate(const Pairs& x, int64_t row, PairPlace place,
                                          float direction) const {
    if (place.low >= pairing.turned) return x;
    const Pairs angle = load(table, row / heads % table_rows * 2 * pairing.turned, place);
    return {
        make_pack([&](int i) { return x.low[i] * angle.low[i] - direction * x.high[i] * angle.high[i]; }),
        make_pack([&](int i) { return x.high[i] * angle.low[i] + direction * x.low[i] * angle.high[i]; })};
  }

  /// The mean over a row's elements, given the sum for each pack of pairs. The whole warp calls it.
  template <class F>
  __device__ __forceinline__ float mean(bool exists, F sum_at) const {
    float sum = 0;
    for (int column = threadIdx.x * kPack; exists && column < pairing.columns(); column += blockDim.x * kPack)
      sum += sum_at(pairing.at(column));
    return warp_reduce(sum, Add{}, static_cast<int>(blockDim.x)) / static_cast<float>(pairing.dim());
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
  return rsqrtf(epsilon + mean(exists, [&](PairPlace place) {
                  const Pairs v = load(x, at, place);
                  return dot(v, v);
                }));
}

// Without a gain the backward pass is this kernel too, in the other direction.
template <bool kNormed>
__global__ void __launch_bounds__(kThreads, 1)
    rotary_kernel(Writer y, Reader x, HeadGroup group, Tiling tiling, float direction) {
  const int64_t end = tiling.end();
  const PairPlace place = group.pairing.at(static_cast<int>(tiling.column()));
#pragma unroll 1
  for (int64_t row = tiling.begin() + threadIdx.y; row - threadIdx.y < end; row += blockDim.y) {
    const int64_t at = group.offset(row);
    const float rstd = kNormed ? group.reciprocal_rms(x, at, row < end) : 1;
    if (row >= end) continue;
    Pairs v = group.load(x, at, place);
    if (kNormed) v = times(v, group.load(group.gain, 0, place), rstd);
    group.store(y, at, place, group.rotate(v, row, place, direction));
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    rotary_norm_backward_kernel(Writer dx, Writer dgain, Reader dy, Reader x, HeadGroup group,
                                Tiling tiling) {
  const int64_t end = tiling.end();
  const PairPlace place = group.pairing.at(static_cast<int>(tiling.column()));
  Pairs gain_sums = {};
#pragma unroll 1
  for (int64_t row = tiling.begin() + threadIdx.y; row - threadIdx.y < end; row += blockDim.y) {
    const int64_t at = group.offset(row);
    const auto upstream = [&](PairPlace p) { return group.rotate(group.load(dy, at, p), row, p, -1); };
    const float rstd = group.reciprocal_rms(x, at, row < end);
    const float along = group.mean(row < end, [&](PairPlace p) {
      return dot(times(upstream(p), group.load(group.gain, 0, p)), group.load(x, at, p));
    });
    if (row >= end || place.count <= 0) continue;
    const Pairs up = upstream(place), v = group.load(x, at, place);
    gain_sums = plus(gain_sums, 1, times(v, up), rstd);
    group.store(dx, at, place,
                plus(times(up, group.load(group.gain, 0, place)), rstd, v, -rstd * rstd * along * rstd));
  }
  const int64_t band = tiling.band() * group.pairing.dim();
  store_column_sums(dgain, band + place.low, place.count, gain_sums.low);
  store_column_sums(dgain, band + place.high, place.count, gain_sums.high);
}

Pairing pairing_of(const Tensor& packed, const Rotary& args) {
  return {static_cast<int>(args.table.size(-1)), static_cast<int>(packed.size(3) / 2 - args.table.size(-1))};
}

/// One launch's heads: [begin, end) of each token.
struct HeadRange {
  int64_t begin, end;

  Tensor of(const Tensor& packed) const { return packed.slice(2, begin, end); }
  Sink of(const Sink& packed) const { return {of(packed.tensor), packed.accumulate}; }
  Tiling tiling(const Tensor& packed, const Rotary& args) const {
    return {packed.device(), packed.size(0) * packed.size(1) * (end - begin),
            pairing_of(packed, args).columns()};
  }
  HeadGroup group(const Tensor& packed, const Rotary& args, const Tensor& gain) const {
    return {Reader(args.table),
            Reader(gain),
            pairing_of(packed, args),
            end - begin,
            args.table.numel() / (2 * args.table.size(-1)),
            packed.size(2) * packed.size(3),
            args.epsilon};
  }
};

void rotate_heads(const Sink& y, const Tensor& x, const Rotary& args, HeadRange heads, const Tensor& gain,
                  float direction) {
  const Tiling tiling = heads.tiling(x, args);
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
    const Tiling tiling = heads.tiling(dy, args);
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
