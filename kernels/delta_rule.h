// The gated delta rule. Each head keeps a matrix S [K, V] in fp32, and for each token does
//
//   S *= exp(g);   S += beta * k (v - S'k)';   out = S'q
#pragma once

#include <widegrad/kernels/attention_mask.h>
#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// The tokens that are worked out together.
inline constexpr int kDeltaChunk = 64;

/// Each has its own float dtype. Head h reads key head h / (heads / key_heads).
struct DeltaInputs {
  Tensor q, k;          ///< [batch, T, key_heads, K]
  Tensor v;             ///< [batch, T, heads, V]
  Tensor g, beta;       ///< [batch, T, heads]
  Documents documents;  ///< S is zero before each.
};

struct DeltaResult {
  Tensor out;     ///< Like v.
  Tensor states;  ///< For the backward pass: S before each chunk, as fp32 [batch, heads, chunks, K, V].
};

DeltaResult delta_rule(const DeltaInputs& in);

/// The same with no backward pass to come. `state`, if it is given, is contiguous fp32 [batch, heads, K, V]:
/// S before the first token, which becomes S after the last.
Tensor run_delta_rule(const DeltaInputs& in, const Tensor& state = {});

/// Any may be empty.
struct DeltaSinks {
  Sink dq, dk, dv, dg, dbeta;
};

void delta_rule_backward(const DeltaSinks& grad, const Tensor& dout, const DeltaInputs& in,
                         const Tensor& states);

/// A pass as the backends get it. Everything is contiguous.
struct DeltaPass {
  DeltaInputs in;
  Tensor scratch;        ///< fp32, with a row for each thread or block that is to work.
  Tensor states, state;  ///< Either may be undefined in the forward pass.
  Tensor out;            ///< In the forward pass.
  Tensor dout;           ///< In the backward pass,
  DeltaSinks grad;       ///< where no sink is empty, and dq and dk have as many heads as v.
};

WG_BACKENDS(void delta_rule_pass(const DeltaPass& pass))

}  // namespace wg::kernels
