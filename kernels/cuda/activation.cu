#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/cuda/columns.cuh>
#include <widegrad/kernels/cuda/math.cuh>
#include <widegrad/kernels/cuda/peak.cuh>

namespace wg::kernels::cuda {
namespace {

// GELU and SiLU are x * sigmoid(p(x)), since (1 + tanh(u)) / 2 is sigmoid(2u). SiLU's p is x itself.
template <Activation kKind>
struct Gate {
  static constexpr float kLinear = 1.595769122F, kCubic = kLinear * 0.044715F;
  static constexpr bool kGelu = kKind != Activation::swiglu;

  __device__ explicit Gate(float input)
      : x(input), sigmoid(fast_sigmoid(kGelu ? x * (kLinear + kCubic * (x * x)) : x)) {}
  __device__ float value() const { return x * sigmoid; }
  __device__ float slope() const {
    return sigmoid + sigmoid * (1 - sigmoid) * x * (kGelu ? kLinear + 3 * kCubic * (x * x) : 1);
  }

  float x, sigmoid;
};

// `width` is y's. A row of a gated activation's x is the gates, then the values that they multiply.
template <Activation kKind, bool kBf16Packs, bool kPeaks>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(Writer y, Writer peaks, Reader x, Tiling tiling, int64_t width) {
  constexpr bool kGated = kKind != Activation::gelu;
  constexpr int kRows = kBf16Packs && !kGated ? 4 : kBf16Packs || !kGated ? 2 : 1;
  y = y.specialized<kBf16Packs>();
  x = x.specialized<kBf16Packs>();
  const int64_t column = tiling.column(), end = tiling.end(), pitch = kGated ? 2 * width : width;
  if (!kPeaks && column >= width) return;
  Peak peak;
#pragma unroll 1
  for (int64_t first = tiling.begin() + threadIdx.y; first < end; first += kRows * blockDim.y) {
    RawPack gates[kRows], values[kRows];
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y, count = row < end ? width - column : 0;
      gates[j] = x.fetch(row * pitch + column, count);
      values[j] = x.fetch(row * pitch + width + column, kGated ? count : 0);
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y;
      const Pack gate = x.widen(gates[j]), value = x.widen(values[j]);
      const Pack result =
          make_pack([&](int i) { return Gate<kKind>(gate[i]).value() * (kGated ? value[i] : 1); });
      y.overwrite(row * width + column, row < end ? width - column : 0, result);
      if (kPeaks) peak.add(result);
    }
  }
  if (kPeaks) peak.store(peaks);
}

template <Activation kKind, bool kBf16Packs, bool kPeaks>
__global__ void __launch_bounds__(kThreads)
    activate_backward_kernel(Writer dx, Writer dbias, Writer peaks, Reader dy, Reader x, Tiling tiling,
                             int64_t width) {
  constexpr bool kGated = kKind != Activation::gelu;
  constexpr int kRows = kBf16Packs && !kGated ? 2 : 1;
  dx = dx.specialized<kBf16Packs>();
  dy = dy.specialized<kBf16Packs>();
  x = x.specialized<kBf16Packs>();
  const int64_t column = tiling.column(), end = tiling.end(), pitch = kGated ? 2 * width : width;
  Pack gate_sums = {}, value_sums = {};
  Peak peak;
#pragma unroll 1
  for (int64_t first = tiling.begin() + threadIdx.y; first < end; first += kRows * blockDim.y) {
    RawPack upstream[kRows], gates[kRows], values[kRows];
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y, count = row < end ? width - column : 0;
      upstream[j] = dy.fetch(row * width + column, count);
      gates[j] = x.fetch(row * pitch + column, count);
      values[j] = x.fetch(row * pitch + width + column, kGated ? count : 0);
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = first + j * blockDim.y, count = row < end ? width - column : 0;
      const Pack up = dy.widen(upstream[j]), gate = x.widen(gates[j]), value = x.widen(values[j]);
      Pack dgate, dvalue;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const Gate<kKind> g(gate[i]);
        dgate[i] = up[i] * g.slope() * (kGated ? value[i] : 1);
        dvalue[i] = up[i] * g.value();
        gate_sums[i] += dgate[i];
        value_sums[i] += dvalue[i];
      }
      dx.store(row * pitch + column, count, dgate);
      if (kGated) dx.store(row * pitch + width + column, count, dvalue);
      if (kPeaks) peak.add(dgate);
      if (kPeaks && kGated) peak.add(dvalue);
    }
  }
  if (kPeaks) peak.store(peaks);
  store_column_sums(dbias, tiling.band() * pitch + column, width - column, gate_sums);
  if (kGated) store_column_sums(dbias, tiling.band() * pitch + width + column, width - column, value_sums);
}

/// choose(kind, whole packs, peaks), with each as a constant. Sets `peaks` if the instance finds them.
template <class F>
auto activation_instance(Activation kind, bool packs, const Tiling& tiling, Tensor* peaks, F choose) {
  const auto of_kind = [&](auto which) {
    if (!packs) return choose(which, std::false_type(), std::false_type());
    if (peaks == nullptr) return choose(which, std::true_type(), std::false_type());
    *peaks = warp_peaks(tiling.grid(), DType::bf16);
    return choose(which, std::true_type(), std::true_type());
  };
  if (kind == Activation::geglu) return of_kind(std::integral_constant<Activation, Activation::geglu>());
  return kind == Activation::gelu ? of_kind(std::integral_constant<Activation, Activation::gelu>())
                                  : of_kind(std::integral_constant<Activation, Activation::swiglu>());
}

}  // namespace

void activate(Activation kind, const Tensor& y, const Tensor& x, Tensor* peaks) {
  const int64_t width = y.size(1);
  const Tiling tiling(y.device(), y.size(0), width);
  const auto kernel = activation_instance(kind, all_bf16_packs(width, {y, x}), tiling, peaks, [](auto... is) {
    return &activate_kernel<decltype(is)::value...>;
  });
  launch("activate", kernel, tiling.grid(), Writer(y), Writer(peaks != nullptr ? *peaks : Tensor()),
         Reader(x), tiling, width);
}

void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy, const Tensor& x,
                       Tensor* peaks) {
  const int64_t width = dy.size(1);
  const Tiling tiling(dy.device(), dy.size(0), width);
  const BandSums bias_sums(dbias, tiling.bands());
  const auto kernel =
      activation_instance(kind, all_bf16_packs(width, {dx.tensor, dy, x}), tiling, peaks,
                          [](auto... is) { return &activate_backward_kernel<decltype(is)::value...>; });
  launch("activate_backward", kernel, tiling.grid(), Writer(dx), bias_sums.writer(),
         Writer(peaks != nullptr ? *peaks : Tensor()), Reader(dy), Reader(x), tiling, width);
  bias_sums.finish();
}

}  // namespace wg::kernels::cuda
