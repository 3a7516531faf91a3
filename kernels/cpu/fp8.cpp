#include <algorithm>
#include <array>
#include <mutex>

#include <widegrad/core/allocator.h>
#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/fp8.h>

namespace wg::kernels::cpu {

void find_peak(const Tensor& peak, const Tensor& x) {
  constexpr int64_t kRun = 4096;
  const Reader in(x);
  const int64_t count = x.numel();
  std::mutex mutex;
  uint32_t largest = 0;
  parallel_for(ceil_div(count, kRun), grain_for(kRun), [&](int64_t begin, int64_t end) {
    const Scratch scratch(kRun);
    uint32_t own = 0;
    for (int64_t at = begin * kRun; at < end * kRun; at += kRun) {
      const int64_t n = std::min(kRun, count - at);
      const float* values = in.view(at, n, scratch);
      for (int64_t i = 0; i < n; ++i) own = std::max(own, magnitude_bits(values[i]));
    }
    const std::lock_guard lock(mutex);
    largest = std::max(largest, own);
  });
  *peak.mutable_data<float>() = float_from_bits(largest);
}

void quantize(const Quantized& out, const Tensor& x, const Tensor& peak) {
  const Fp8 format = out.plain.format;
  const Fp8Scaling scaling(format, *peak.data<float>());
  *out.plain.scale.mutable_data<float>() = scaling.scale;
  const auto memory = [](const Tensor& codes) {
    return codes.defined() ? codes.mutable_data<uint8_t>() : nullptr;
  };
  uint8_t *const plain = memory(out.plain.codes), *const transposed = memory(out.transposed.codes);
  const int64_t rows = x.size(0), columns = x.size(1), pitch = round_up(columns, kFp8Multiple);
  const int64_t bands = ceil_div(rows, kFp8Multiple);
  const Reader in(x);
  parallel_for(bands, grain_for(kFp8Multiple * columns), [&](int64_t begin, int64_t end) {
    const Scratch scratch(columns);
    std::vector<uint8_t> codes(kFp8Multiple * pitch);
    for (int64_t first = begin * kFp8Multiple; first < end * kFp8Multiple; first += kFp8Multiple) {
      const int64_t count = std::min(kFp8Multiple, rows - first);
      std::fill(codes.begin() + count * pitch, codes.end(), 0);
      for (int64_t row = 0; row < count; ++row) {
        const float* values = in.view((first + row) * columns, columns, scratch);
        std::transform(values, values + columns, &codes[row * pitch],
                       [=](float value) { return fp8_encode(format, value * scaling.factor); });
      }
      if (plain != nullptr) std::copy_n(codes.begin(), count * pitch, plain + first * pitch);
      for (int64_t column = 0; transposed != nullptr && column < columns; ++column) {
        uint8_t* const to = transposed + column * bands * kFp8Multiple + first;
        for (int64_t row = 0; row < kFp8Multiple; ++row) to[row] = codes[row * pitch + column];
      }
    }
  });
}

void decode(const Tensor& out, const Fp8Matrix& x) {
  std::array<BFloat16, 256> values{};
  for (int code = 0; code < 256; ++code)
    values[code] = BFloat16(fp8_decode(x.format, static_cast<uint8_t>(code)));
  const auto* const codes = x.codes.data<uint8_t>();
  auto* const to = out.mutable_data<BFloat16>();
  parallel_for(out.numel(), grain_for(1), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) to[i] = values[codes[i]];
  });
}

}  // namespace wg::kernels::cpu
