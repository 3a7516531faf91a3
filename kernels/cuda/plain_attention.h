// Attention from batched GEMMs and a softmax kernel. It takes every dtype, shape and layout, so it serves
// wherever cuDNN does not, and as the reference that cuDNN's plans are checked against.
#pragma once

#include <widegrad/kernels/attention.h>

namespace wg::kernels::cuda {

/// How many scores exist at once, unless a single query has more.
inline constexpr int64_t kMaxScores = int64_t{1} << 25;

void plain_attention(const AttentionInputs& in, const AttentionResult& result,
                     int64_t max_scores = kMaxScores);
void plain_attention_backward(const AttentionSinks& grad, const Tensor& dout, const AttentionInputs& in,
                              int64_t max_scores = kMaxScores);

/// The dtype that the backward pass multiplies in: the inputs', unless a sink would notice that rounding.
inline DType gradient_dtype(const AttentionSinks& grad, const AttentionInputs& in) {
  return promote(promote(in.q.dtype(), grad.dq.tensor.dtype()),
                 promote(grad.dk.tensor.dtype(), grad.dv.tensor.dtype()));
}

}  // namespace wg::kernels::cuda
