#include <widegrad/kernels/convolution.h>
#include <widegrad/kernels/cpu/rows.h>

namespace wg::kernels::cpu {
namespace {

kernels::detail::Neighbours neighbours_in(const Tensor& x, const Tensor& positions) {
  return {positions.defined() ? positions.data<int32_t>() : nullptr, x.size(1), x.size(0) * x.size(1)};
}

}  // namespace

void convolve(const Sink& out, const Tensor& x, const Tensor& taps, const Tensor& positions, bool reverse) {
  const kernels::detail::Neighbours tokens = neighbours_in(x, positions);
  const int64_t width = taps.size(0), channels = taps.size(1);
  const auto* const tap = taps.data<float>();
  const Reader in(x);
  const Writer writer(out);
  parallel_for(tokens.rows, grain_for(width * channels), [&](int64_t begin, int64_t end) {
    const Scratch sums(channels), scratch(channels);
    for (int64_t row = begin; row < end; ++row) {
      std::fill_n(&sums[0], channels, 0.0F);
      for (int64_t d = 0; d < width && tokens.reaches_back(reverse ? row + d : row, d); ++d) {
        simd().add_product(sums, tap + (width - 1 - d) * channels,
                           in.view((reverse ? row + d : row - d) * channels, channels, scratch), channels);
      }
      writer.store(row * channels, channels, sums);
    }
  });
}

void convolve_taps(const Tensor& dtaps, const Tensor& dy, const Tensor& x, const Tensor& positions) {
  const kernels::detail::Neighbours tokens = neighbours_in(x, positions);
  const int64_t width = dtaps.size(0), channels = dtaps.size(1);
  const Reader in(x), upstream(dy);
  const std::vector<float> totals =
      sum_over_rows(tokens.rows, dtaps.numel(), dtaps.numel(), [&](int64_t begin, int64_t end, float* sums) {
        const Scratch gradients(channels), values(channels);
        for (int64_t row = begin; row < end; ++row) {
          const float* const gradient = upstream.view(row * channels, channels, gradients);
          for (int64_t d = 0; d < width && tokens.reaches_back(row, d); ++d) {
            simd().add_product(sums + (width - 1 - d) * channels, gradient,
                               in.view((row - d) * channels, channels, values), channels);
          }
        }
      });
  Writer(dtaps).store(0, dtaps.numel(), totals.data());
}

}  // namespace wg::kernels::cpu
