// LayerNorm and RMSNorm over the last dimension, with the residual add that precedes them.
#pragma once

#include <optional>

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/fp8.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

enum class NormKind { layer, rms };

struct NormForward {
  NormKind kind = NormKind::layer;
  float epsilon = 1e-5F;
  Tensor x;       ///< [..., width]
  Tensor branch;  ///< Optional, shaped like x: the input is then x + branch, rounded to x's dtype.
  Tensor gain;    ///< Optional [width]
  Tensor bias;    ///< Optional [width]
  std::optional<DType> dtype = {};  ///< Of y. By default x's.
  /// Makes `codes` in place of y. The width has to be a multiple of kFp8Multiple.
  bool in_fp8 = false;
};

struct NormResult {
  Tensor y;      ///< Shaped like x.
  Tensor input;  ///< What was normalised: x + branch, or x itself.
  Tensor stats;  ///< fp32 [rows, 2]: the mean (0 for rms) and the reciprocal standard deviation.
  /// y [rows, width] in e4m3. Its scale is for the largest of sqrt(width) * |gain| + |bias|, which no element
  /// of a norm can exceed.
  Fp8Matrix codes = {};
};

NormResult norm(const NormForward& args);

struct NormBackward {
  NormKind kind = NormKind::layer;
  Tensor dy, input, gain, stats;
  Sink dx, dgain, dbias;  ///< Any may be empty.
  /// Optional [width]: what dx holds afterwards, summed over rows. That is the gradient of a bias within the
  /// input.
  Sink dx_sums = {};
};

void norm_backward(const NormBackward& args);

// Everything is contiguous, x-like tensors are [rows, width], and each tensor has its own float dtype.
// out.input is written only when there is a branch, and dx_sums is given only with dx.
WG_BACKENDS(void norm(const NormForward& args, const NormResult& out))
WG_BACKENDS(void norm_backward(const NormBackward& args))

}  // namespace wg::kernels
