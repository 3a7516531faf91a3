#include <array>

#include <widegrad/core/shapes_only.h>
#include <widegrad/core/threads.h>
#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/cpu/tiles.h>

namespace wg::kernels::cpu {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0 || shapes_only()) return;
  const int64_t parts = std::min<int64_t>(num_threads(), ceil_div(count, std::max<int64_t>(grain, 1)));
  wg::detail::run_parts(parts, [&](int64_t part) { body(count * part / parts, count * (part + 1) / parts); });
}

const float* Reader::view(int64_t offset, int64_t n, float* scratch) const {
  if (dtype_ == DType::fp32) return reinterpret_cast<const float*>(data_) + offset;
  load(offset, n, scratch);
  return scratch;
}

void Reader::load(int64_t offset, int64_t n, float* out) const {
  simd().widen(out, data_ + offset * size_of(dtype_), dtype_, n);
}

void Writer::store(int64_t offset, int64_t n, const float* values) const {
  simd().narrow(data_ + offset * size_of(dtype_), dtype_, accumulate_, values, n);
}

void map_tiles(const Sink& out, std::span<const Tensor> inputs,
               const std::function<void(float*, const float* const*, int64_t)>& tile) {
  const Writer writer(out);
  const int64_t count = out.tensor.numel();
  parallel_for(ceil_div(count, kRunLength), grain_for(kRunLength), [&](int64_t begin, int64_t end) {
    alignas(64) float result[kRunLength], scratch[kMaxMapInputs][kRunLength];
    std::array<const float*, kMaxMapInputs> runs{};
    // An input that repeats one element has no reader: its run is filled once.
    std::array<Reader, kMaxMapInputs> readers;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].is_contiguous()) {
        readers[i] = Reader(inputs[i]);
      } else {
        Reader(inputs[i]).load(0, 1, scratch[i]);
        std::fill_n(scratch[i] + 1, kRunLength - 1, scratch[i][0]);
        runs[i] = scratch[i];
      }
    }
    for (int64_t first = begin * kRunLength; first < end * kRunLength; first += kRunLength) {
      const int64_t n = std::min(kRunLength, count - first);
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (readers[i]) runs[i] = readers[i].view(first, n, scratch[i]);
      }
      tile(result, runs.data(), n);
      writer.store(first, n, result);
    }
  });
}

}  // namespace wg::kernels::cpu
