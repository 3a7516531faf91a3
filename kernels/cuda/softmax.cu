#include <cfloat>

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/math.cuh>
#include <widegrad/kernels/softmax.h>

namespace wg::kernels::cuda {
namespace {

// A block takes one row, which it reads twice. Blocks are large so that few rows are under way at once, and
// the second reading comes from the cache for a vocabulary of GPT-2's size.
constexpr int kRowThreads = 512;

Grid row_grid(const Tensor& x) {
  return {x.device(), blocks_for(x.size(0), 1), threads_for(ceil_div(x.size(1), 4 * kPack), kRowThreads)};
}

/// Calls visit(column, pack) on this thread's share of a row's first `whole` columns, a multiple of the pack.
template <int kInFlight, bool kBackwards, class F>
__device__ __forceinline__ void for_each_pack(const Reader& x, int64_t first, int64_t whole, F visit) {
  const int step = static_cast<int>(blockDim.x) * kPack;
#pragma unroll 1
  for (int64_t done = threadIdx.x * kPack; done < whole; done += kInFlight * step) {
    const auto column = [&](int j) { return kBackwards ? whole - kPack - done - j * step : done + j * step; };
    RawPack raw[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      raw[j] = x.fetch(first + column(j), done + j * step < whole ? kPack : 0);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (done + j * step < whole) visit(column(j), x.widen(raw[j]));
    }
  }
}

struct Normalizer {
  float max, sum;  ///< `sum` is that of exp(x - max).
};

/// LogitOptions::soft_cap. Without kOn it changes nothing, and folds away.
template <bool kOn>
struct SoftCap {
  float cap, reciprocal;

  __device__ float operator()(float logit) const { return kOn ? cap * tanhf(logit * reciprocal) : logit; }
  /// The derivative at a logit.
  __device__ float slope(float logit) const {
    const float t = kOn ? tanhf(logit * reciprocal) : 0;
    return 1 - t * t;
  }
};

// One pass: a thread rescales its sum whenever its maximum grows. The maximum starts finite, so that logits
// of -infinity add 0 rather than NaN. `sweep` calls its argument on this thread's share of the whole packs.
template <bool kCapped, class F>
__device__ __forceinline__ Normalizer normalizer_of(const Reader& x, int64_t first, int64_t n,
                                                    SoftCap<kCapped> capped, F sweep) {
  const int64_t whole = n - n % kPack;
  float max = -FLT_MAX, sum = 0;
  if (whole + threadIdx.x < n) {
    const float last = capped(x.at(first + whole + threadIdx.x));
    max = fmaxf(max, last);
    sum = fast_exp(last - max);
  }
  sweep([&](int64_t /*column*/, const Pack& logits) {
    const Pack v = make_pack([&](int i) { return capped(logits[i]); });
    const float before = max;
#pragma unroll
    for (int i = 0; i < kPack; ++i) max = fmaxf(max, v[i]);
    sum = sum * fast_exp(before - max) + total_of(make_pack([&](int i) { return fast_exp(v[i] - max); }));
  });
  const float row_max = block_max(max);
  return {row_max, block_sum(sum * fast_exp(max - row_max))};
}

__device__ __forceinline__ Normalizer row_normalizer(const Reader& x, int64_t first, int64_t n) {
  return normalizer_of(x, first, n, SoftCap<false>{},
                       [&](auto visit) { for_each_pack<2, false>(x, first, n - n % kPack, visit); });
}

__global__ void __launch_bounds__(kRowThreads) softmax_kernel(Writer y, Reader x, int64_t n) {
  const int64_t first = blockIdx.x * n;
  const Normalizer row = row_normalizer(x, first, n);
  const float factor = 1 / row.sum;
  for (int64_t column = threadIdx.x * kPack; column < n; column += blockDim.x * kPack) {
    const Pack v = x.load(first + column, n - column);
    y.overwrite(first + column, n - column,
                make_pack([&](int i) { return fast_exp(v[i] - row.max) * factor; }));
  }
}

__global__ void __launch_bounds__(kRowThreads)
    softmax_backward_kernel(Writer dx, Reader dy, Reader y, int64_t n) {
  const int64_t first = blockIdx.x * n;
  const auto sweep = [&](auto visit) {
    for (int64_t column = threadIdx.x * kPack; column < n; column += blockDim.x * kPack) {
      const RawPack dys = dy.fetch(first + column, n - column), ys = y.fetch(first + column, n - column);
      visit(column, dy.widen(dys), y.widen(ys));
    }
  };
  float dot = 0;
  sweep([&](int64_t /*column*/, const Pack& up, const Pack& p) {
    dot += total_of(make_pack([&](int i) { return up[i] * p[i]; }));
  });
  dot = block_sum(dot);
  sweep([&](int64_t column, const Pack& up, const Pack& p) {
    dx.store(first + column, n - column, make_pack([&](int i) { return p[i] * (up[i] - dot); }));
  });
}

/// The normalizer for logsumexp, where +infinity makes the sum infinite unless the row holds a NaN.
__device__ __forceinline__ Normalizer unbounded_normalizer(const Reader& x, int64_t first, int64_t n) {
  const Normalizer row = row_normalizer(x, first, n);
  if (row.max != INFINITY) return row;
  float sum = INFINITY;
  for (int64_t column = threadIdx.x; column < n; column += blockDim.x) sum += fabsf(x.at(first + column));
  return {row.max, block_sum(sum)};
}

__global__ void __launch_bounds__(kRowThreads) log_softmax_kernel(Writer y, Reader x, int64_t n) {
  const int64_t first = blockIdx.x * n;
  const Normalizer row = row_normalizer(x, first, n);
  const float log_sum = logf(row.sum);
  for (int64_t column = threadIdx.x * kPack; column < n; column += blockDim.x * kPack) {
    const Pack v = x.load(first + column, n - column);
    // In two steps, so that a large maximum does not round the logarithm away.
    y.overwrite(first + column, n - column, make_pack([&](int i) { return (v[i] - row.max) - log_sum; }));
  }
}

__global__ void __launch_bounds__(kRowThreads)
    log_softmax_backward_kernel(Writer dx, Reader dy, Reader x, int64_t n) {
  const int64_t first = blockIdx.x * n;
  const Normalizer row = row_normalizer(x, first, n);
  float total = 0;
  for (int64_t column = threadIdx.x * kPack; column < n; column += blockDim.x * kPack) {
    total += total_of(dy.load(first + column, n - column));
  }
  const float factor = block_sum(total) / row.sum;
  for (int64_t column = threadIdx.x * kPack; column < n; column += blockDim.x * kPack) {
    const RawPack dys = dy.fetch(first + column, n - column), xs = x.fetch(first + column, n - column);
    const Pack up = dy.widen(dys), v = x.widen(xs);
    dx.store(first + column, n - column,
             make_pack([&](int i) { return up[i] - fast_exp(v[i] - row.max) * factor; }));
  }
}

__global__ void __launch_bounds__(kRowThreads) logsumexp_kernel(Writer y, Reader x, int64_t n) {
  const Normalizer row = unbounded_normalizer(x, blockIdx.x * n, n);
  if (threadIdx.x == 0) y.put(blockIdx.x, row.max + logf(row.sum));
}

__global__ void __launch_bounds__(kRowThreads)
    logsumexp_backward_kernel(Writer dx, Reader dy, Reader x, int64_t n) {
  const int64_t first = blockIdx.x * n;
  const Normalizer row = unbounded_normalizer(x, first, n);
  const float factor = dy.at(blockIdx.x) / row.sum;
  for (int64_t column = threadIdx.x * kPack; column < n; column += blockDim.x * kPack) {
    const Pack v = x.load(first + column, n - column);
    dx.store(first + column, n - column, make_pack([&](int i) { return fast_exp(v[i] - row.max) * factor; }));
  }
}

struct CrossEntropyOperands {
  Writer dlogits;
  Reader logits;
  float* losses;
  const int32_t* targets;
  const float* scale;
  int64_t classes, logits_pitch, dlogits_pitch;
  int stashed_packs;  ///< The start of a row, which stays in shared memory between the two readings.
  bool scale_per_row;
  float soft_cap, z_loss;
};

template <bool kBf16Packs, bool kCapped>
__global__ void __launch_bounds__(2 * kRowThreads) cross_entropy_kernel(CrossEntropyOperands p) {
  constexpr int kInFlight = kBf16Packs ? 4 : 1;
  const Writer dlogits = p.dlogits.specialized<kBf16Packs>();
  const Reader logits = p.logits.specialized<kBf16Packs>();
  const int64_t from = blockIdx.x * p.logits_pitch, to = blockIdx.x * p.dlogits_pitch;
  const int64_t whole = p.classes - p.classes % kPack, last = whole + threadIdx.x;
  const int64_t target = p.targets[blockIdx.x];
  const bool reports = p.losses != nullptr && threadIdx.x == 0;

  if (target < 0) {
    if (reports) p.losses[blockIdx.x] = 0;
    if (!dlogits) return;
    for (int64_t column = threadIdx.x * kPack; column < whole; column += blockDim.x * kPack) {
      dlogits.store(to + column, kPack, Pack{});
    }
    if (last < p.classes) dlogits.put(to + last, 0);
    return;
  }
  const SoftCap<kCapped> capped = {p.soft_cap, kCapped ? 1 / p.soft_cap : 0};
  uint4* const stash = dynamic_shared<uint4>();
  const int stashed = kBf16Packs ? p.stashed_packs : 0, rest = stashed * kPack;
  for (int at = threadIdx.x; at < stashed; at += blockDim.x) logits.stash(stash + at, from + at * kPack);
  const auto sweep = [&](auto backwards, auto visit) {
    for_each_pack<kInFlight, backwards.value>(
        logits, from + rest, whole - rest, [&](int64_t column, const Pack& v) { visit(rest + column, v); });
    wait_for_stashes();
#pragma unroll 2
    for (int at = threadIdx.x; at < stashed; at += blockDim.x) {
      const uint4 raw = stash[at];
      visit(at * kPack, logits.widen({{raw.x, raw.y, raw.z, raw.w}}));
    }
  };
  const Normalizer row =
      normalizer_of(logits, from, p.classes, capped, [&](auto visit) { sweep(std::false_type(), visit); });
  const float log_sum = p.z_loss > 0 ? row.max + logf(row.sum) : 0;
  if (reports) {
    const float chosen = target < p.classes ? capped(logits.at(from + target)) : NAN;
    p.losses[blockIdx.x] = logf(row.sum) + (row.max - chosen) + p.z_loss * log_sum * log_sum;
  }
  if (!dlogits) return;
  __syncthreads();  // The gradient may overwrite the logits that other threads have read.

  const float scale = target < p.classes ? p.scale[p.scale_per_row ? blockIdx.x : 0] : NAN;
  const float factor = scale / row.sum * (1 + 2 * p.z_loss * log_sum);
  const auto gradient = [&](float logit) { return fast_exp(capped(logit) - row.max) * factor; };
  if (last < p.classes) {
    const float logit = logits.at(from + last);
    dlogits.put(to + last, (gradient(logit) - (last == target ? scale : 0)) * capped.slope(logit));
  }
  // Backwards, because the end of the row is the likeliest to be cached still.
  sweep(std::true_type(), [&](int64_t column, const Pack& v) {
    Pack d = make_pack([&](int i) { return gradient(v[i]); });
    if (column == target - target % kPack)
      d = make_pack([&](int i) { return i == target % kPack ? d[i] - scale : d[i]; });
    dlogits.store(to + column, kPack, make_pack([&](int i) { return d[i] * capped.slope(v[i]); }));
  });
}

}  // namespace

void softmax(const Tensor& y, const Tensor& x) {
  launch("softmax", softmax_kernel, row_grid(x), Writer(y), Reader(x), x.size(1));
}

void softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& y) {
  launch("softmax_backward", softmax_backward_kernel, row_grid(y), Writer(dx), Reader(dy), Reader(y),
         y.size(1));
}

void log_softmax(const Tensor& y, const Tensor& x) {
  launch("log_softmax", log_softmax_kernel, row_grid(x), Writer(y), Reader(x), x.size(1));
}

void log_softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& x) {
  launch("log_softmax_backward", log_softmax_backward_kernel, row_grid(x), Writer(dx), Reader(dy), Reader(x),
         x.size(1));
}

void logsumexp(const Tensor& y, const Tensor& x) {
  launch("logsumexp", logsumexp_kernel, row_grid(x), Writer(y), Reader(x), x.size(1));
}

void logsumexp_backward(const Sink& dx, const Tensor& dy, const Tensor& x) {
  launch("logsumexp_backward", logsumexp_backward_kernel, row_grid(x), Writer(dx), Reader(dy), Reader(x),
         x.size(1));
}

void cross_entropy(const CrossEntropy& args) {
  const int64_t logits_pitch = args.logits.stride(0);
  const int64_t dlogits_pitch = args.dlogits ? args.dlogits.tensor.stride(0) : 0;
  const bool packs =
      all_bf16_packs(logits_pitch, {args.logits}) && all_bf16_packs(dlogits_pitch, {args.dlogits.tensor});
  const auto plain = packs ? cross_entropy_kernel<true, false> : cross_entropy_kernel<false, false>;
  const auto capped = packs ? cross_entropy_kernel<true, true> : cross_entropy_kernel<false, true>;
  const auto kernel = args.options.soft_cap > 0 ? capped : plain;
  Grid grid = row_grid(args.logits);
  // The rows under way would not fit the L2 cache, so there are half as many, and each keeps its start at
  // hand.
  constexpr int64_t kLongRow = 65536;
  if (packs && args.dlogits && args.logits.size(1) > kLongRow) {
    grid.threads.x *= 2;
    grid.shared_bytes =
        std::min(args.logits.size(1) / kPack * int64_t{sizeof(uint4)}, allow_shared(kernel, grid.device));
  }
  launch("cross_entropy", kernel, grid,
         CrossEntropyOperands{.dlogits = Writer(args.dlogits),
                              .logits = Reader(args.logits),
                              .losses = output<float>(args.losses),
                              .targets = input<int32_t>(args.targets),
                              .scale = args.dlogits ? input<float>(args.scale) : nullptr,
                              .classes = args.logits.size(1),
                              .logits_pitch = logits_pitch,
                              .dlogits_pitch = dlogits_pitch,
                              .stashed_packs = static_cast<int>(grid.shared_bytes / sizeof(uint4)),
                              .scale_per_row = args.dlogits && args.scale.numel() > 1,
                              .soft_cap = args.options.soft_cap,
                              .z_loss = args.options.z_loss});
}

}  // namespace wg::kernels::cuda
