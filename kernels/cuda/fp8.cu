#include <widegrad/kernels/cuda/peak.cuh>
#include <widegrad/kernels/fp8.h>

namespace wg::kernels::cuda {
namespace {

constexpr int kPeakThreads = 512, kPeakInFlight = 4;

// `peaks` has one element for each block.
template <bool kBf16Packs>
__global__ void __launch_bounds__(kPeakThreads) peak_kernel(float* peaks, Reader x, int64_t n) {
  x = x.specialized<kBf16Packs>();
  const int64_t step = int64_t{gridDim.x} * blockDim.x * kPack;
  Peak peak;
#pragma unroll 1
  for (int64_t first = pack_offset(); first < n; first += kPeakInFlight * step) {
    RawPack raw[kPeakInFlight];
#pragma unroll
    for (int j = 0; j < kPeakInFlight; ++j) raw[j] = x.fetch(first + j * step, n - first - j * step);
#pragma unroll
    for (const RawPack& next : raw) peak.add(x.widen(next));
  }
  const uint32_t bits = block_reduce(peak.bits, Larger{}, 0U);
  if (threadIdx.x == 0) peaks[blockIdx.x] = float_from_bits(bits);
}

/// Two codes, the first in the low byte.
__device__ __forceinline__ uint32_t encode_pair(Fp8 format, float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12010
  uint16_t pair;
  if (format == Fp8::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return uint32_t{fp8_encode(format, high)} << 8 | fp8_encode(format, low);
#endif
}

struct QuantizeOperands {
  uint8_t *plain, *transposed;
  float* scale;
  Reader x;
  const float* peak;
  int64_t rows, columns, pitch, transposed_pitch;
  unsigned strips;
};

constexpr unsigned kQuantizeAcross = 8, kQuantizeDown = kThreads / kQuantizeAcross;

// A thread takes a square of 8 by 8, which it transposes in its registers. A warp is 8 threads across and 4
// down, so that its stores to either form fill whole sectors.
template <Fp8 kFormat, bool kBf16Packs>
__global__ void __launch_bounds__(kThreads) quantize_kernel(QuantizeOperands p) {
  const Reader x = p.x.specialized<kBf16Packs>();
  const int64_t column = (int64_t{blockIdx.x % p.strips} * kQuantizeAcross + threadIdx.x) * kPack;
  const int64_t row = (int64_t{blockIdx.x / p.strips} * kQuantizeDown + threadIdx.y) * kPack;
  RawPack raw[kPack];
#pragma unroll
  for (int j = 0; j < kPack; ++j)
    raw[j] = x.fetch((row + j) * p.columns + column, row + j < p.rows ? p.columns - column : 0);
  const Fp8Scaling scaling(kFormat, *p.peak);
  if (row == 0 && column == 0) *p.scale = scaling.scale;

  uint32_t codes[kPack][2];
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    const Pack v = x.widen(raw[j]);
    const auto pair = [&](int i) {
      return encode_pair(kFormat, v[i] * scaling.factor, v[i + 1] * scaling.factor);
    };
    codes[j][0] = pair(0) | pair(2) << 16;
    codes[j][1] = pair(4) | pair(6) << 16;
    if (p.plain != nullptr && row + j < p.rows && column < p.pitch)
      *reinterpret_cast<uint2*>(p.plain + (row + j) * p.pitch + column) = {codes[j][0], codes[j][1]};
  }
  if (p.transposed == nullptr || row >= p.transposed_pitch) return;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    uint32_t turned[2] = {};
#pragma unroll
    for (int j = 0; j < kPack; ++j) turned[j / 4] |= (codes[j][i / 4] >> (i % 4 * 8) & 0xffU) << (j % 4 * 8);
    if (column + i < p.columns)
      *reinterpret_cast<uint2*>(p.transposed + (column + i) * p.transposed_pitch + row) = {turned[0],
                                                                                           turned[1]};
  }
}

__global__ void __launch_bounds__(kThreads)
    decode_kernel(Writer out, const uint8_t* codes, Fp8 format, int64_t n) {
  const int64_t at = pack_offset();
  if (at < n) out.overwrite(at, kPack, make_pack([&](int i) { return fp8_decode(format, codes[at + i]); }));
}

}  // namespace

void find_peak(const Tensor& peak, const Tensor& x) {
  const Device device = x.device();
  const int64_t n = x.numel();
  // One block goes round a few times sooner than a second kernel would start.
  const unsigned blocks =
      std::min<int64_t>(ceil_div(n, 4 * kPeakInFlight * kPeakThreads * kPack), resident_blocks(device, 4));
  const Tensor peaks = blocks == 1 ? peak : Tensor::empty({blocks}, DType::fp32, device);
  launch("find_peak", all_bf16_packs(n, {x}) ? peak_kernel<true> : peak_kernel<false>,
         {device, blocks, threads_for(ceil_div(n, kPack), kPeakThreads)}, output<float>(peaks), Reader(x), n);
  if (blocks > 1) find_peak(peak, peaks);
}

void quantize(const Quantized& out, const Tensor& x, const Tensor& peak) {
  using enum Fp8;
  const int64_t rows = x.size(0), columns = x.size(1);
  const unsigned strips = blocks_for(columns, kQuantizeAcross * kPack);
  const bool packs = all_bf16_packs(columns, {x});
  const auto for_e4m3 = packs ? quantize_kernel<e4m3, true> : quantize_kernel<e4m3, false>;
  const auto for_e5m2 = packs ? quantize_kernel<e5m2, true> : quantize_kernel<e5m2, false>;
  launch("quantize", out.plain.format == e4m3 ? for_e4m3 : for_e5m2,
         {x.device(),
          blocks_for(ceil_div(rows, kQuantizeDown * kPack) * strips, 1),
          {kQuantizeAcross, kQuantizeDown}},
         QuantizeOperands{.plain = output<uint8_t>(out.plain.codes),
                          .transposed = output<uint8_t>(out.transposed.codes),
                          .scale = output<float>(out.plain.scale),
                          .x = Reader(x),
                          .peak = input<float>(peak),
                          .rows = rows,
                          .columns = columns,
                          .pitch = round_up(columns, kFp8Multiple),
                          .transposed_pitch = round_up(rows, kFp8Multiple),
                          .strips = strips});
}

void decode(const Tensor& out, const Fp8Matrix& x) {
  launch("decode", decode_kernel, pack_grid(out.device(), out.numel()), Writer(out), input<uint8_t>(x.codes),
         x.format, out.numel());
}

}  // namespace wg::kernels::cuda
