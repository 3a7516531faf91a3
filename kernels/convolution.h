// A causal convolution along the tokens, in which each channel has a kernel of its own.
#pragma once

#include <widegrad/kernels/attention_mask.h>
#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// y[b][t][c] = the sum over w of weight[c][0][w] * x[b][t - (W - 1) + w][c], for x [batch, T, channels] and
/// weight [channels, 1, W]. What comes before a token's row or document counts as zero.
Tensor causal_conv(const Tensor& x, const Tensor& weight, const Documents& documents = {});

/// Either sink may be empty.
void causal_conv_backward(const Sink& dx, const Sink& dweight, const Tensor& dy, const Tensor& x,
                          const Tensor& weight, const Documents& documents = {});

// Everything is contiguous. `taps` is the weight as fp32 [W, channels], and `positions` the documents' or
// undefined. In `reverse` each token reads those after it, which gives dx from dy.
WG_BACKENDS(void convolve(const Sink& out, const Tensor& x, const Tensor& taps, const Tensor& positions,
                          bool reverse))
WG_BACKENDS(void convolve_taps(const Tensor& dtaps, const Tensor& dy, const Tensor& x,
                               const Tensor& positions))

namespace detail {

/// Which tokens a convolution joins, for both backends. Rows count through the whole batch.
struct Neighbours {
  const int32_t* positions;
  int64_t length, rows;

  /// Whether there is such a row, and the one that is `distance` before it belongs to its document.
  WG_HOST_DEVICE bool reaches_back(int64_t row, int64_t distance) const {
    return row < rows && distance <= (positions != nullptr ? positions[row] : row % length);
  }
};

}  // namespace detail
}  // namespace wg::kernels
