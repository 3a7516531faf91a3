// Rotary position embedding on a packed QKV projection, fused with the optional RMSNorm of each q and k head.
#pragma once

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

struct Rotary {
  /// [batch, T, heads + 2 * kv_heads, head_dim]: the q heads, then k, then v, which is only copied.
  /// With no KV heads and no gains it is a q or a k alone. head_dim is even.
  Tensor qkv;
  int64_t heads = 0, kv_heads = 0;
  /// fp32 [T, 2, pairs]: each position's cosines, then its sines. Or [batch, T, 2, pairs], with a row for
  /// each token. Element i of a head pairs with element i + pairs, and those from 2 * pairs on do not turn.
  Tensor table;
  /// Both or neither, [head_dim]: the gains of an RMSNorm that comes before the rotation.
  Tensor q_gain, k_gain;
  float epsilon = 1e-6F;
};

/// Rotary::table for positions [0, length), worked out in fp64 from one frequency per pair, and multiplied
/// by `scale`.
Tensor rotary_table(std::span<const double> frequencies, int64_t length, Device device, double scale = 1);

/// Shaped like args.qkv.
Tensor rotary(const Rotary& args);

struct RotarySinks {
  Sink dqkv, dq_gain, dk_gain;  ///< Any may be empty.
};

/// Reads the values of args.qkv only when there are gains.
void rotary_backward(const RotarySinks& grad, const Tensor& dy, const Rotary& args);

// Everything is contiguous and each tensor has its own float dtype. dqkv is never empty. In the backward,
// args.qkv is undefined when there are no gains.
WG_BACKENDS(void rotary(const Tensor& y, const Rotary& args))
WG_BACKENDS(void rotary_backward(const RotarySinks& grad, const Tensor& dy, const Rotary& args))

}  // namespace wg::kernels
