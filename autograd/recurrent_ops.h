// The ops beside attention that mix a row's tokens. Each starts afresh at every packed document.
#pragma once

#include <widegrad/autograd/attention_ops.h>

namespace wg {

/// A depthwise convolution of x [batch, T, channels] along T, with a weight [channels, 1, W] whose last tap
/// meets the token itself.
Variable causal_conv(const Variable& x, const Variable& weight, const Documents& documents = {});

/// The gated delta rule, shaped like v. Each head keeps a matrix S [K, V] in fp32, and for each token does
///
///   S *= exp(g);   S += beta * k (v - S'k)';   out = S'q
///
/// q and k are [batch, T, key_heads, K], v is [batch, T, heads, V], and g and beta are [batch, T, heads].
/// Head h reads key head h / (heads / key_heads). Nothing is scaled, and S stays bounded if g <= 0 and beta *
/// |k|^2 <= 2.
Variable delta_rule(const Variable& q, const Variable& k, const Variable& v, const Variable& g,
                    const Variable& beta, const Documents& documents = {});

}  // namespace wg
