// One call of cuDNN's flash attention, in terms of tensors.
#pragma once

#include <string>

#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/cudnn/graph.h>

namespace wg::kernels::cuda {

/// True if cuDNN can address [batch, T, heads, dim] where it is. cuDNN itself builds plans for misaligned and
/// overlapping layouts, which its kernels then get wrong.
/// For ragged documents, the rows also have to follow one another as a single run of tokens.
bool suits_cudnn(const Tensor& x, cudnn::Packing packing = cudnn::Packing::none);

/// All but `stats` have one 16-bit dtype and suit cuDNN; `out`, `stats` and `dout` are contiguous. There are
/// as many queries as keys.
struct FlashCall {
  AttentionInputs in;
  AttentionResult result;
  Tensor dout, dq, dk, dv;  ///< Undefined in the forward pass, and contiguous when ragged.
  cudnn::Packing packing = cudnn::Packing::none;

  cudnn::Problem problem() const;
  void run(const cudnn::Graph& graph) const;
  /// Runs `graph` on random inputs and documents laid out like this call's, and compares the last sequence's
  /// last KV head with plain attention in fp32. Returns what differs, or nothing. Overwrites the call's
  /// outputs, and waits.
  std::string mismatch(const cudnn::Graph& graph) const;
};

}  // namespace wg::kernels::cuda
