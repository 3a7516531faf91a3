#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/columns.cuh>
#include <widegrad/kernels/cuda/fp8.cuh>
#include <widegrad/kernels/norm.h>

namespace wg::kernels::cuda {
namespace {

struct NormOperands {
  Writer y, sum;
  Reader x, branch, gain, bias;
  Reader input;  ///< `sum` or `x`, for rows that have to be read again.
  float* stats;
  uint8_t* codes;  ///< With their scale, in place of y.
  float* scale;
  int64_t rows, width;
  float epsilon;
  bool centered;
};

/// A norm without a gain has one of 1.
__device__ __forceinline__ Pack widen_gain(const Reader& gain, const RawPack& raw) {
  return gain ? gain.widen(raw) : make_pack([](int /*i*/) { return 1.0F; });
}

/// Packs of a row that a thread of the forward kernel holds. One warp then covers 1,024 bf16 columns, and
/// needs no barrier.
constexpr int held_packs(bool bf16_packs) { return bf16_packs ? 4 : 2; }

// The threads that share threadIdx.y take one row. It stays in registers if it fits, as it does with
// kBf16Packs.
template <bool kBf16Packs, bool kCodes>
__global__ void __launch_bounds__(kThreads) norm_kernel(NormOperands p) {
  constexpr int kHeld = held_packs(kBf16Packs);
  const Writer y = p.y.specialized<kBf16Packs>(), sum = p.sum.specialized<kBf16Packs>();
  const Reader x = p.x.specialized<kBf16Packs>(), branch = p.branch.specialized<kBf16Packs>();
  const Reader gain = p.gain.specialized<kBf16Packs>(), bias = p.bias.specialized<kBf16Packs>();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, first = row * p.width;
  const int64_t width = row < p.rows ? p.width : 0;
  const int step = static_cast<int>(blockDim.x) * kPack, mine = static_cast<int>(threadIdx.x) * kPack;
  const bool fits = kBf16Packs || p.width <= kHeld * step;
  const int64_t sweep_end = fits ? 1 : p.width;
  Pack held[kHeld];

  float total = 0;
  for (int64_t base = 0; base < sweep_end; base += kHeld * step) {
    RawPack xs[kHeld], branches[kHeld];
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const int64_t column = base + j * step + mine;
      xs[j] = x.fetch(first + column, width - column);
      branches[j] = branch.fetch(first + column, width - column);
    }
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const int64_t column = base + j * step + mine;
      held[j] = x.widen(xs[j]);
      if (branch) {
        const Pack added = branch.widen(branches[j]);
        held[j] = sum.store_rounded(first + column, width - column,
                                    make_pack([&](int i) { return held[j][i] + added[i]; }));
      }
      total += total_of(held[j]);
    }
  }
  const float mean = p.centered ? block_sum(total) / static_cast<float>(p.width) : 0;

  const auto sweep = [&](auto visit) {
    for (int64_t base = 0; base < sweep_end; base += kHeld * step) {
#pragma unroll
      for (int j = 0; j < kHeld; ++j) {
        const int64_t column = base + j * step + mine;
        if (column < width) visit(column, fits ? held[j] : p.input.load(first + column, width - column));
      }
    }
  };
  float squares = 0;
  sweep([&](int64_t column, const Pack& v) {
    squares += total_of(make_pack(
        [&](int i) { return kBf16Packs || column + i < width ? (v[i] - mean) * (v[i] - mean) : 0; }));
  });
  const float rstd = rsqrtf(block_sum(squares) / static_cast<float>(p.width) + p.epsilon);
  if (threadIdx.x == 0 && row < p.rows) {
    p.stats[2 * row] = mean;
    p.stats[2 * row + 1] = rstd;
  }
  const auto affine = [&](int64_t column, auto combine) {
    const RawPack gains = gain.fetch(column, width - column), biases = bias.fetch(column, width - column);
    const Pack g = widen_gain(gain, gains), b = bias.widen(biases);
    return make_pack([&](int i) { return combine(i, g[i], b[i]); });
  };
  // Every row works out the same bound, from gains that it reads anyway.
  float bound = 0;
  if (kCodes) {
    const float longest = sqrtf(static_cast<float>(p.width));
#pragma unroll 1
    for (int64_t column = mine; column < width; column += step) {
      const Pack most =
          affine(column, [&](int /*i*/, float g, float b) { return longest * fabsf(g) + fabsf(b); });
#pragma unroll
      for (int i = 0; i < kPack; ++i) bound = fmaxf(bound, most[i]);
    }
    bound = block_max(bound);
  }
  const Fp8Scaling scaling(Fp8::e4m3, bound);
  if (kCodes && threadIdx.x == 0 && row == 0) *p.scale = scaling.scale;
  sweep([&](int64_t column, const Pack& v) {
    const Pack result = affine(column, [&](int i, float g, float b) { return (v[i] - mean) * rstd * g + b; });
    if (kCodes) {
      *reinterpret_cast<uint2*>(p.codes + first + column) = encode_pack(Fp8::e4m3, result, scaling.factor);
    } else {
      y.overwrite(first + column, width - column, result);
    }
  });
}

struct NormBackwardOperands {
  Writer dx, dgain, dbias, dx_sums;
  Reader dy, input, gain;
  const float* stats;
  const float* row_sums;  ///< From norm_row_sums_kernel, or null when a block spans the whole width.
  int64_t rows, width;
  // Worked out on the host, because arguments take no registers.
  int64_t rounds, row_step, offset_step;
  float per_column;
  bool centered;
};

/// A pack's share of the two sums over a row that dx needs. `scaled` is dy * gain.
__device__ __forceinline__ float2 norm_sums(const Pack& scaled, const Pack& normalized) {
  float along = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) along += scaled[i] * normalized[i];
  return {total_of(scaled), along};
}

__global__ void __launch_bounds__(kThreads)
    norm_row_sums_kernel(float* row_sums, Reader dy, Reader input, Reader gain, const float* stats,
                         int64_t width) {
  const int64_t row = blockIdx.x;
  const float mean = stats[2 * row], rstd = stats[2 * row + 1];
  float2 sums = {0, 0};
  for (int64_t column = threadIdx.x * kPack; column < width; column += blockDim.x * kPack) {
    const int64_t at = row * width + column, count = width - column;
    const RawPack dys = dy.fetch(at, count), xs = input.fetch(at, count), gains = gain.fetch(column, count);
    const Pack up = dy.widen(dys), x = input.widen(xs), g = widen_gain(gain, gains);
    sums = Add{}(sums, norm_sums(make_pack([&](int i) { return up[i] * g[i]; }),
                                 make_pack([&](int i) { return (x[i] - mean) * rstd; })));
  }
  sums = block_sum(sums);
  if (threadIdx.x == 0) {
    row_sums[2 * row] = sums.x;
    row_sums[2 * row + 1] = sums.y;
  }
}

/// A thread's running sums in the block's dynamic shared memory, for a kernel with no registers to spare.
class SharedPack {
 public:
  /// Unless it is `used`, the block needs no such memory.
  __device__ explicit SharedPack(bool used) {
    if (used) *half(0) = *half(1) = {0, 0, 0, 0};
  }
  __device__ __forceinline__ void add(const Pack& x) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float4 old = *half(h);
      *half(h) = {old.x + x[4 * h], old.y + x[4 * h + 1], old.z + x[4 * h + 2], old.w + x[4 * h + 3]};
    }
  }
  __device__ Pack total() const {
    const float4 low = *half(0), high = *half(1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

 private:
  // Neighbouring threads have neighbouring halves, which avoids bank conflicts.
  __device__ static float4* half(int h) {
    return dynamic_shared<float4>() + (h * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
};

/// Threads of the backward kernel that a multiprocessor holds. As a launch bound it caps their registers.
constexpr int norm_backward_threads(bool bf16_packs) { return bf16_packs ? 768 : 512; }

// A thread keeps one pack of columns, so the gradients of the gain and bias add up in its registers. The
// threads that share threadIdx.y take a row at a time, and fetch the next one before they meet to sum this
// one.
template <bool kBf16Packs>
__global__ void __launch_bounds__(norm_backward_threads(kBf16Packs))
    norm_backward_kernel(NormBackwardOperands p) {
  const Writer dx = p.dx.specialized<kBf16Packs>();
  const Reader dy = p.dy.specialized<kBf16Packs>(), input = p.input.specialized<kBf16Packs>();
  const int64_t column = (int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * kPack;
  const int count = static_cast<int>(std::min(p.width - column, int64_t{kPack}));
  const Pack gain = widen_gain(p.gain, p.gain.fetch(column, count));

  struct Row {
    RawPack dy, input;
    float mean, rstd;
  };
  const auto fetch = [&](int64_t row, int64_t at) {
    if (row >= p.rows) return Row{};
    return Row{dy.fetch(at, count), input.fetch(at, count), p.stats[2 * row], p.stats[2 * row + 1]};
  };
  Pack dgain = {}, dbias = {};
  const SharedPack dx_sums(static_cast<bool>(p.dx_sums));
  int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, at = row * p.width + column;
  Row next = fetch(row, at);
#pragma unroll 1
  for (int64_t round = 0; round < p.rounds; ++round, row += p.row_step, at += p.offset_step) {
    const int stored = row < p.rows ? count : 0;
    const Pack up = dy.widen(next.dy), x = input.widen(next.input);
    const float rstd = next.rstd;
    const Pack normalized = make_pack([&](int i) { return (x[i] - next.mean) * rstd; });
    dgain = make_pack([&](int i) { return dgain[i] + up[i] * normalized[i]; });
    dbias = make_pack([&](int i) { return dbias[i] + up[i]; });
    const Pack scaled = make_pack([&](int i) { return up[i] * gain[i]; });
    const RawPack old = dx.fetch(at, stored);
    next = fetch(row + p.row_step, at + p.offset_step);

    float2 sums = {0, 0};
    if (kBf16Packs || p.row_sums == nullptr) {
      sums = block_sum(norm_sums(scaled, normalized));
    } else if (row < p.rows) {
      sums = {p.row_sums[2 * row], p.row_sums[2 * row + 1]};
    }
    const float shift = p.centered ? sums.x * p.per_column : 0, along = sums.y * p.per_column;
    const Pack written = dx.store_rounded(
        at, stored, make_pack([&](int i) { return rstd * (scaled[i] - shift - normalized[i] * along); }),
        old);
    // Past the last row rstd is 0, and so is what would have been written.
    if (p.dx_sums) dx_sums.add(written);
  }
  store_column_sums(p.dgain, blockIdx.x * p.width + column, count, dgain);
  store_column_sums(p.dbias, blockIdx.x * p.width + column, count, dbias);
  if (p.dx_sums) store_column_sums(p.dx_sums, blockIdx.x * p.width + column, count, dx_sums.total());
}

/// `across` threads for each row, and as many rows as fit a block of the usual size.
dim3 row_block(unsigned across, int64_t rows) {
  return {across, static_cast<unsigned>(std::clamp<int64_t>(kThreads / across, 1, rows))};
}

}  // namespace

void norm(const NormForward& args, const NormResult& out) {
  const int64_t rows = args.x.size(0), width = args.x.size(1);
  const Tensor sum = args.branch.defined() ? out.input : Tensor();
  const bool packs = width <= kThreads * held_packs(true) * kPack &&
                     all_bf16_packs(width, {out.y, sum, args.x, args.branch, args.gain, args.bias});
  const dim3 threads = row_block(threads_for(ceil_div(width, held_packs(packs) * kPack)), rows);
  const auto to_floats = packs ? norm_kernel<true, false> : norm_kernel<false, false>;
  const auto to_codes = packs ? norm_kernel<true, true> : norm_kernel<false, true>;
  launch("norm", out.y.defined() ? to_floats : to_codes,
         {args.x.device(), blocks_for(rows, threads.y), threads},
         NormOperands{.y = Writer(out.y),
                      .sum = Writer(sum),
                      .x = Reader(args.x),
                      .branch = Reader(args.branch),
                      .gain = Reader(args.gain),
                      .bias = Reader(args.bias),
                      .input = Reader(sum.defined() ? sum : args.x, 0),
                      .stats = output<float>(out.stats),
                      .codes = output<uint8_t>(out.codes.codes),
                      .scale = output<float>(out.codes.scale),
                      .rows = rows,
                      .width = width,
                      .epsilon = args.epsilon,
                      .centered = args.kind == NormKind::layer});
}

void norm_backward(const NormBackward& args) {
  const Device device = args.dy.device();
  const int64_t rows = args.dy.size(0), width = args.dy.size(1);
  const bool packs = width <= norm_backward_threads(true) * kPack &&
                     all_bf16_packs(width, {args.dx.tensor, args.dy, args.input});
  const int resident_threads = norm_backward_threads(packs);
  const dim3 threads = row_block(threads_for(ceil_div(width, kPack), resident_threads), rows);
  const unsigned strips = blocks_for(width, threads.x * kPack);
  // One wave of blocks keeps the partial sums few.
  const unsigned bands = std::min<int64_t>(
      ceil_div(rows, threads.y),
      ceil_div(resident_blocks(device, resident_threads / (threads.x * threads.y)), strips));
  const int64_t row_step = int64_t{bands} * threads.y;

  Tensor row_sums;
  if (strips > 1) {
    row_sums = Tensor::empty({rows, 2}, DType::fp32, device);
    launch("norm_row_sums", norm_row_sums_kernel, {device, blocks_for(rows, 1), kThreads},
           output<float>(row_sums), Reader(args.dy), Reader(args.input), Reader(args.gain),
           input<float>(args.stats), width);
  }
  const BandSums sums({args.dgain, args.dbias, args.dx_sums}, bands);
  launch("norm_backward", packs ? norm_backward_kernel<true> : norm_backward_kernel<false>,
         {device, {bands, strips}, threads, args.dx_sums ? int64_t{sizeof(Pack)} * threads.x * threads.y : 0},
         NormBackwardOperands{.dx = Writer(args.dx),
                              .dgain = sums.writer(0),
                              .dbias = sums.writer(1),
                              .dx_sums = sums.writer(2),
                              .dy = Reader(args.dy),
                              .input = Reader(args.input),
                              .gain = Reader(args.gain),
                              .stats = input<float>(args.stats),
                              .row_sums = input<float>(row_sums),
                              .rows = rows,
                              .width = width,
                              .rounds = ceil_div(rows, row_step),
                              .row_step = row_step,
                              .offset_step = row_step * width,
                              .per_column = 1 / static_cast<float>(width),
                              .centered = args.kind == NormKind::layer});
  sums.finish();
}

}  // namespace wg::kernels::cuda
