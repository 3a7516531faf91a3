#include <algorithm>
#include <array>
#include <mutex>

#include <widegrad/core/allocator.h>
#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/fp8.h>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels::cpu {

void raise_to_peak(const Tensor& peak, const Fp8Source& source, int64_t row_step) {
  const Reader in(source.x);
  const int64_t columns = source.x.size(1);
  float* const largest = peak.mutable_data<float>();
  std::mutex mutex;
  parallel_for(ceil_div(source.x.size(0), row_step), grain_for(columns), [&](int64_t begin, int64_t end) {
    const Scratch scratch(columns);
    uint32_t own = 0;
    for (int64_t row = begin; row < end; ++row) {
      const float* values = in.view(row * row_step * columns, columns, scratch);
      for (int64_t i = 0; i < columns; ++i) own = std::max(own, magnitude_bits(values[i]));
    }
    const std::lock_guard lock(mutex);
    *largest = float_from_bits(std::max(magnitude_bits(*largest), own));
  });
}

void quantize(const Quantized& out, const Fp8Source& source, const Fp8Peak& peak, const Sink& sums) {
  const Tensor& x = source.x;
  if (sums) sum_into(sums, x);
  uint32_t bound = magnitude_bits(with_headroom(*peak.value.data<float>(), peak.headroom));
  if (peak.excess.defined()) {
    raise_to_peak(peak.excess, source, 1);
    bound = std::max(bound, magnitude_bits(*peak.excess.data<float>()));
  }
  const Fp8 format = out.plain.format;
  const Fp8Scaling scaling(format, float_from_bits(bound));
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

void transpose_codes(const Tensor& out, const Tensor& codes) {
  const int64_t rows = codes.size(0), columns = codes.size(1), pitch = out.size(1);
  const auto* const from = codes.data<uint8_t>();
  auto* const to = out.mutable_data<uint8_t>();
  parallel_for(columns, grain_for(pitch), [&](int64_t begin, int64_t end) {
    for (int64_t first = 0; first < pitch; first += kFp8Multiple) {
      for (int64_t column = begin; column < end; ++column) {
        for (int64_t row = first; row < first + kFp8Multiple; ++row)
          to[column * pitch + row] = row < rows ? from[row * columns + column] : 0;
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
