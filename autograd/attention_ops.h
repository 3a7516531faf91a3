// Attention, and the rotary positions that come before it.
#pragma once

#include <optional>

#include <widegrad/autograd/variable.h>
#include <widegrad/kernels/attention_mask.h>

namespace wg {

using kernels::AttentionMask;
using kernels::Documents;

/// softmax(scale * q.k) @ v over the keys that `mask` allows: [batch, Tq, heads, value_dim]. The default
/// scale is 1 / sqrt(head_dim).
///
/// q is [batch, Tq, heads, head_dim], k is [batch, Tk, kv_heads, head_dim] and v is [batch, Tk, kv_heads,
/// value_dim], in any layout. Query head h reads KV head h / (heads / kv_heads). Without gradients Tk may
/// exceed Tq, as for a KV cache: the queries are then the last ones.
Variable attention(const Variable& q, const Variable& k, const Variable& v, const AttentionMask& mask = {},
                   std::optional<float> scale = {});

/// The heads in a packed projection [batch, T, (heads + 2 * kv_heads) * head_dim], which holds q, k, then v.
struct HeadLayout {
  int64_t heads = 1;
  int64_t kv_heads = heads;
};

/// Attention on a packed projection, giving [batch, T, heads * head_dim].
Variable attention(const Variable& qkv, HeadLayout layout, const AttentionMask& mask = {},
                   std::optional<float> scale = {});

/// Rotates the q and k heads of a packed projection by rows of kernels::rotary_table(): [T, 2, pairs]
/// for every sequence, or [batch, T, 2, pairs] with a row for each token. The first 2 * pairs elements of a
/// head turn, which may be fewer than all. With gains [head_dim], each of those heads goes through RMSNorm
/// first.
Variable rotary(const Variable& qkv, HeadLayout layout, const Tensor& table, const Variable& q_gain = {},
                const Variable& k_gain = {}, float epsilon = 1e-6F);
/// Rotates a separate q or k [batch, T, heads, head_dim].
Variable rotary(const Variable& x, const Tensor& table);

}  // namespace wg
