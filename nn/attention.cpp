#include <algorithm>
#include <cmath>
#include <mutex>

#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/rotary.h>
#include <widegrad/nn/attention.h>

namespace wg::nn {

CausalSelfAttention::CausalSelfAttention(const GptConfig& config)
    : config_(config.resolved()),
      qkv_(add_module<Linear>("qkv", config_.width, (config_.heads + 2 * config_.kv_heads) * config_.head_dim,
                              Linear::Options{config_.qkv_bias, Init::normal(config_.init_stddev)})),
      q_norm_(config_.qk_norm ? &add_module<RmsNorm>("q_norm", config_.head_dim, config_.norm_epsilon)
                              : nullptr),
      k_norm_(config_.qk_norm ? &add_module<RmsNorm>("k_norm", config_.head_dim, config_.norm_epsilon)
                              : nullptr),
      out_(add_module<Linear>(
          "out", config_.heads * config_.head_dim, config_.width,
          Linear::Options{config_.out_bias, Init::normal(config_.residual_init_stddev())})) {}

Variable CausalSelfAttention::forward(const Variable& x, const AttentionContext& context) {
  WG_REQUIRE(x.rank() == 3, "CausalSelfAttention: needs [batch, T, width], got {}", x.shape());
  Variable qkv = qkv_(x);
  if (config_.positions == Positions::rotary) qkv = rotate(qkv, context.rotary);
  if (context.cache == nullptr) return out_(causal_attention(qkv, {config_.heads, config_.kv_heads}));
  WG_REQUIRE(!qkv.requires_grad(), "CausalSelfAttention: a cache carries no gradients; use it under NoGrad");
  return out_(attend_cached(qkv.value(), context));
}

Variable CausalSelfAttention::rotate(const Variable& qkv, const Tensor& table) const {
  WG_REQUIRE(table.defined(), "CausalSelfAttention: with RoPE, the context needs rows of a RotaryTable");
  const HeadLayout layout{config_.heads, config_.kv_heads};
  if (!config_.qk_norm) return rotary(qkv, layout, table);
  return rotary(qkv, layout, table, q_norm_->weight(), k_norm_->weight(), q_norm_->epsilon());
}

Tensor CausalSelfAttention::attend_cached(const Tensor& qkv, const AttentionContext& context) const {
  LayerCache& cache = *context.cache;
  const int64_t batch = qkv.size(0), length = qkv.size(1), end = context.start + length;
  const int64_t heads = config_.heads, kv_heads = config_.kv_heads, head_dim = config_.head_dim;
  const Shape shape = {batch, cache.capacity, kv_heads, head_dim};
  if (!cache.keys.defined() || cache.keys.shape() != shape || cache.keys.dtype() != qkv.dtype() ||
      cache.keys.device() != qkv.device()) {
    WG_REQUIRE(context.start == 0, "the KV cache holds tokens of another batch size or model; clear() it");
    cache.keys = Tensor::empty(shape, qkv.dtype(), qkv.device());
    cache.values = Tensor::empty_like(cache.keys);
  }

  const Tensor packed = qkv.view({batch, length, heads + 2 * kv_heads, head_dim});
  kernels::copy_into(cache.keys.slice(1, context.start, end), packed.slice(2, heads, heads + kv_heads));
  kernels::copy_into(cache.values.slice(1, context.start, end),
                     packed.slice(2, heads + kv_heads, heads + 2 * kv_heads));
  const kernels::AttentionResult result =
      kernels::attention({packed.slice(2, 0, heads), cache.keys.slice(1, 0, end),
                          cache.values.slice(1, 0, end), 1 / std::sqrt(static_cast<float>(head_dim))});
  return result.out.view({batch, length, heads * head_dim});
}

std::string CausalSelfAttention::details() const {
  return fmt::format("{} heads of {}, {} for keys and values{}", config_.heads, config_.head_dim,
                     config_.kv_heads, config_.positions == Positions::rotary ? ", RoPE" : "");
}

Tensor RotaryTable::rows(int64_t begin, int64_t end, Device device) {
  static std::mutex mutex;  // several threads may run one model
  const std::lock_guard lock(mutex);
  if (!tables_.empty() && tables_.back().device() != device) tables_.clear();
  const int64_t known = tables_.empty() ? 0 : tables_.back().size(0);
  if (tables_.empty() || end > known) {
    tables_.push_back(kernels::rotary_table(frequencies_, std::max(end, 2 * known), device));
  }
  return tables_.back().slice(0, begin, end);
}

}  // namespace wg::nn
