// Masked attention with grouped queries. Blocked on the CPU; cuDNN's flash attention on a GPU, with a plain
// fallback for fp32 and for shapes that cuDNN refuses.
#pragma once

#include <widegrad/kernels/attention_mask.h>
#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// Views of one dtype with stride(3) == 1, usually into one packed projection or a KV cache. Query head h
/// reads KV head h / (heads / kv_heads). The queries are the last ones: query i is at position Tk - Tq + i.
struct AttentionInputs {
  Tensor q;  ///< [batch, Tq, heads, head_dim]
  Tensor k;  ///< [batch, Tk, kv_heads, head_dim], with Tk >= Tq
  Tensor v;  ///< [batch, Tk, kv_heads, value_dim]
  float scale = 1;
  AttentionMask mask;
};

struct AttentionResult {
  Tensor out;    ///< Contiguous [batch, Tq, heads, value_dim].
  Tensor stats;  ///< Contiguous fp32 [batch, heads, Tq]: the log of each row's sum of exp(scale * q.k).
};

AttentionResult attention(const AttentionInputs& in);

/// Shaped like q, k and v, with any layout and float dtype. Any may be empty, and those that add may share
/// memory.
struct AttentionSinks {
  Sink dq, dk, dv;
};

/// Needs Tq == Tk. `dout` is shaped like the result.
void attention_backward(const AttentionSinks& grad, const Tensor& dout, const AttentionInputs& in,
                        const AttentionResult& result);

/// cuDNN has a backward pass for larger heads only on some cards.
inline constexpr int64_t kMaxHeadOnEveryCard = 128;

/// What the backward pass takes on a GPU where cuDNN has no plan for it, and the arithmetic that a plan
/// would.
struct PlainBackwardCost {
  int64_t bytes = 0;
  double flops = 0, flash_flops = 0;
};
PlainBackwardCost plain_backward_cost(const AttentionInputs& in);

// A window is less than Tk, no sink is empty, and dout is contiguous and has q's dtype.
WG_BACKENDS(void attention(const AttentionInputs& in, const AttentionResult& result))
WG_BACKENDS(void attention_backward(const AttentionSinks& grad, const Tensor& dout, const AttentionInputs& in,
                                    const AttentionResult& result))

}  // namespace wg::kernels
