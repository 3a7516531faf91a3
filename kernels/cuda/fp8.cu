#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/columns.cuh>
#include <widegrad/kernels/cuda/fp8.cuh>
#include <widegrad/kernels/cuda/gate.cuh>
#include <widegrad/kernels/fp8.h>

namespace wg::kernels::cuda {
namespace {

// A thread takes a square of 8 by 8, which it transposes in its registers. A warp is 8 threads across and 4
// down, so that its stores to either form fill whole sectors.
constexpr unsigned kSquaresAcross = 8, kSquaresDown = 16, kSquareThreads = kSquaresAcross * kSquaresDown;

/// Cuts a matrix into tiles of a block's squares.
struct Squares {
  Squares(int64_t matrix_rows, int64_t columns)
      : rows(matrix_rows),
        strips(blocks_for(columns, kSquaresAcross * kPack)),
        bands(blocks_for(rows, kSquaresDown * kPack)) {}

  Grid grid(Device device, int64_t most_blocks = INT64_MAX) const {
    return {device,
            blocks_for(std::min(int64_t{strips} * bands, most_blocks), 1),
            {kSquaresAcross, kSquaresDown}};
  }
  __device__ int64_t row(unsigned tile) const {
    return (int64_t{tile / strips} * kSquaresDown + threadIdx.y) * kPack;
  }
  __device__ int64_t column(unsigned tile) const {
    return (int64_t{tile % strips} * kSquaresAcross + threadIdx.x) * kPack;
  }

  int64_t rows;
  unsigned strips, bands;
};

/// The two forms of a matrix of codes. Either may be null.
struct Forms {
  __device__ __forceinline__ void store(const uint2 (&square)[kPack], int64_t row, int64_t column) const {
    const int64_t pitch = round_up(columns, kFp8Multiple), transposed_pitch = round_up(rows, kFp8Multiple);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      if (plain != nullptr && row + j < rows && column < pitch)
        *reinterpret_cast<uint2*>(plain + (row + j) * pitch + column) = square[j];
    }
    if (transposed == nullptr || row >= transposed_pitch) return;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      uint32_t turned[2] = {};
#pragma unroll
      for (int j = 0; j < kPack; ++j)
        turned[j / 4] |= ((i < 4 ? square[j].x : square[j].y) >> (i % 4 * 8) & 0xffU) << (j % 4 * 8);
      if (column + i < columns)
        *reinterpret_cast<uint2*>(transposed + (column + i) * transposed_pitch + row) = {turned[0],
                                                                                         turned[1]};
    }
  }

  uint8_t *plain, *transposed;
  int64_t rows, columns;
};

struct QuantizeOperands {
  Reader x, dy;
  Squares squares;
  int64_t width;  ///< Of x, or of either half of a gated activation's.
  int64_t row_step = 1;
  Forms forms = {};
  float* scale = nullptr;
  Writer sums = {};
  /// The scale is for `headroom` times this. If it is null, nothing is converted.
  const float* peak = nullptr;
  float headroom = 1;
  /// Is raised to the bits of any larger magnitude. A maximum of integers does not depend on the order.
  uint32_t* excess = nullptr;
  bool only_after_excess = false;  ///< `peak` is an earlier launch's `excess`, which is usually still 0.
};

enum class Values { as_given, activation, gradient };

/// Blocks that a multiprocessor holds. As a launch bound it caps a thread's registers, of which a gradient
/// takes more, and so does encoding without its instruction.
constexpr int resident_quantizers([[maybe_unused]] Values values) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return values == Values::gradient ? 3 : 4;
#else
  return 2;
#endif
}

template <Fp8 kFormat, Values kValues, Activation kKind, bool kBf16Packs>
__global__ void __launch_bounds__(kSquareThreads, resident_quantizers(kValues))
    quantize_kernel(QuantizeOperands p) {
  constexpr bool kGated = kValues != Values::as_given && is_gated(kKind);
  constexpr bool kTwoHalves = kGated && kValues == Values::gradient;
  constexpr int kInFlight = kTwoHalves ? 2 : kValues == Values::as_given && kBf16Packs ? kPack : 4;
  const Reader x = p.x.specialized<kBf16Packs>(), dy = p.dy.specialized<kBf16Packs>();
  const float bound = p.peak != nullptr ? with_headroom(*p.peak, p.headroom) : 0;
  if (p.only_after_excess && magnitude_bits(bound) == 0) return;
  const Fp8Scaling scaling(kFormat, bound);
  uint32_t largest = 0;

#pragma unroll 1
  for (unsigned tile = blockIdx.x; tile < p.squares.strips * p.squares.bands; tile += gridDim.x) {
    const int64_t row = p.squares.row(tile), column = p.squares.column(tile);
    if (p.scale != nullptr && row == 0 && column == 0) *p.scale = scaling.scale;
    uint2 squares[2][kPack];
    Pack sums = {};
#pragma unroll
    for (int first = 0; first < kPack; first += kInFlight) {
      RawPack gates[kInFlight], values[kInFlight], upstream[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int64_t count = row + first + j < p.squares.rows ? p.width - column : 0;
        const int64_t start = (row + first + j) * p.row_step * p.width;
        gates[j] = x.fetch((kGated ? 2 : 1) * start + column, count);
        values[j] = x.fetch(2 * start + p.width + column, kGated ? count : 0);
        upstream[j] = dy.fetch(start + column, kValues == Values::gradient ? count : 0);
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        GatePacks v = {x.widen(gates[j]), x.widen(values[j])};
        if (kValues == Values::activation) v.gates = activated<kKind>(v);
        if (kValues == Values::gradient) v = activation_gradient<kKind>(dy.widen(upstream[j]), v);
#pragma unroll
        for (int half = 0; half < (kTwoHalves ? 2 : 1); ++half) {
          const Pack& result = half == 0 ? v.gates : v.values;
          squares[half][first + j] = encode_pack(kFormat, result, scaling.factor);
#pragma unroll
          for (int i = 0; i < kPack; ++i) {
            sums[i] += result[i];
            largest = max(largest, magnitude_bits(result[i]));
          }
        }
      }
    }
#pragma unroll
    for (int half = 0; half < (kTwoHalves ? 2 : 1); ++half) {
      if (!kTwoHalves || column < p.width) p.forms.store(squares[half], row, half * p.width + column);
    }
    if (kValues != Values::activation && !kGated)
      store_column_sums(p.sums, tile / p.squares.strips * p.width + column, p.width - column, sums);
  }
  largest = warp_reduce(largest, [](uint32_t a, uint32_t b) { return max(a, b); });
  const bool first_lane = (threadIdx.y * kSquaresAcross + threadIdx.x) % kWarp == 0;
  if (p.excess != nullptr && first_lane && largest > magnitude_bits(bound)) atomicMax(p.excess, largest);
}

auto quantize_kernel_for(Fp8 format, const Fp8Source& source) {
  using enum Fp8;
  if (source.activation) {
    return with_activation(*source.activation, [&](auto is) {
      return source.dy.defined() ? quantize_kernel<e5m2, Values::gradient, decltype(is)::value, true>
                                 : quantize_kernel<e4m3, Values::activation, decltype(is)::value, true>;
    });
  }
  constexpr Activation kUnused = Activation::gelu;
  if (all_bf16_packs(source.x.size(1), {source.x})) {
    return format == e4m3 ? quantize_kernel<e4m3, Values::as_given, kUnused, true>
                          : quantize_kernel<e5m2, Values::as_given, kUnused, true>;
  }
  return format == e4m3 ? quantize_kernel<e4m3, Values::as_given, kUnused, false>
                        : quantize_kernel<e5m2, Values::as_given, kUnused, false>;
}

/// For a launch that takes every `row_step`-th row, or if it is not `counted`, usually none.
QuantizeOperands reading(const Fp8Source& source, int64_t row_step, bool counted = true) {
  const int64_t rows = ceil_div(source.x.size(0), row_step);
  const int64_t width = source.x.size(1) / (source.activation && is_gated(*source.activation) ? 2 : 1);
  return {Reader(source.x, counted ? rows * source.x.size(1) : 0),
          Reader(source.dy, counted ? rows * width : 0), Squares(rows, width), width, row_step};
}

__global__ void __launch_bounds__(kSquareThreads)
    transpose_codes_kernel(Forms to, const uint8_t* codes, Squares squares) {
  const int64_t row = squares.row(blockIdx.x), column = squares.column(blockIdx.x);
  uint2 square[kPack];
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    const bool inside = row + j < to.rows && column < to.columns;
    square[j] = inside ? *reinterpret_cast<const uint2*>(codes + (row + j) * to.columns + column) : uint2{};
  }
  to.store(square, row, column);
}

__global__ void __launch_bounds__(kThreads)
    decode_kernel(Writer out, const uint8_t* codes, Fp8 format, int64_t n) {
  const int64_t at = pack_offset();
  if (at < n) out.overwrite(at, kPack, make_pack([&](int i) { return fp8_decode(format, codes[at + i]); }));
}

uint32_t* bits_of(const Tensor& scalar) { return reinterpret_cast<uint32_t*>(output<float>(scalar)); }

}  // namespace

void raise_to_peak(const Tensor& peak, const Fp8Source& source, int64_t row_step) {
  QuantizeOperands p = reading(source, row_step);
  p.excess = bits_of(peak);
  launch("find_peak", quantize_kernel_for(Fp8::e4m3, source), p.squares.grid(peak.device()), p);
}

void quantize(const Quantized& out, const Fp8Source& source, const Fp8Peak& peak, const Sink& sums) {
  const Device device = source.x.device();
  const auto kernel = quantize_kernel_for(out.plain.format, source);
  const auto converting = [&](const Tensor& bound, bool counted) {
    const auto codes = [&](const Tensor& form) {
      return form.defined() ? reinterpret_cast<uint8_t*>(output_bytes(form, counted ? form.numel() : 0))
                            : nullptr;
    };
    QuantizeOperands p = reading(source, 1, counted);
    p.forms = {codes(out.plain.codes), codes(out.transposed.codes), source.shape()[0], source.shape()[1]};
    p.scale = output<float>(out.plain.scale);
    p.peak = input<float>(bound);
    return p;
  };
  QuantizeOperands first = converting(peak.value, true);
  const BandSums band_sums(sums, first.squares.bands);
  first.sums = band_sums.writer();
  first.headroom = peak.headroom;
  first.excess = bits_of(peak.excess);
  launch("quantize", kernel, first.squares.grid(device), first);
  band_sums.finish();
  if (!peak.excess.defined()) return;
  // Few blocks, since they usually end at once.
  QuantizeOperands again = converting(peak.excess, false);
  again.only_after_excess = true;
  launch("quantize_again", kernel, again.squares.grid(device, resident_blocks(device, 3)), again);
}

void transpose_codes(const Tensor& out, const Tensor& codes) {
  const Squares squares(codes.size(0), codes.size(1));
  launch("transpose_codes", transpose_codes_kernel, squares.grid(out.device()),
         Forms{nullptr, output<uint8_t>(out), codes.size(0), codes.size(1)}, input<uint8_t>(codes), squares);
}

void decode(const Tensor& out, const Fp8Matrix& x) {
  launch("decode", decode_kernel, pack_grid(out.device(), out.numel()), Writer(out), input<uint8_t>(x.codes),
         x.format, out.numel());
}

}  // namespace wg::kernels::cuda
