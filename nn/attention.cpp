#include <algorithm>
#include <mutex>
#include <typeinfo>

#include <widegrad/autograd/ops.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/rotary.h>
#include <widegrad/nn/attention.h>

namespace wg::nn {

Variable attend(const Variable& q, const Variable& k, const Variable& v, const AttentionContext& context,
                const AttendOptions& options) {
  const AttentionMask mask{.window = options.window, .documents = context.documents};
  if (context.cache == nullptr) return attention(q, k, v, mask, options.scale);
  const Tensor keys = context.cache->append(k), values = context.cache->append(v);
  return attention(q, keys, values, mask, options.scale);
}

Variable attend(const Variable& qkv, HeadLayout layout, const AttentionContext& context,
                const AttendOptions& options) {
  if (context.cache == nullptr) {
    return attention(qkv, layout, {.window = options.window, .documents = context.documents}, options.scale);
  }
  WG_REQUIRE(qkv.rank() == 3, "attend: needs a packed projection [batch, T, width], got {}", qkv.shape());
  const int64_t k = layout.heads, v = k + layout.kv_heads, end = v + layout.kv_heads;
  const Variable heads = reshape(qkv, {qkv.size(0), qkv.size(1), end, -1});
  return reshape(
      attend(slice(heads, 2, 0, k), slice(heads, 2, k, v), slice(heads, 2, v, end), context, options),
      qkv.shape().with(2, -1));
}

CausalSelfAttention::CausalSelfAttention(const GptConfig& config)
    : config_(config.resolved()),
      qkv_(add_module<Linear>("qkv", config_.width, (config_.heads + 2 * config_.kv_heads) * config_.head_dim,
                              Linear::Options{config_.qkv_bias,
                                              Init::normal(config_.init_stddev),
                                              {{"q", config_.heads * config_.head_dim},
                                               {"k", config_.kv_heads * config_.head_dim},
                                               {"v", config_.kv_heads * config_.head_dim}}})),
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
  return out_(
      attend(qkv, HeadLayout{config_.heads, config_.kv_heads}, context, {.window = config_.sliding_window}));
}

Variable CausalSelfAttention::rotate(const Variable& qkv, const Tensor& table) const {
  WG_REQUIRE(table.defined(), "CausalSelfAttention: with RoPE, the context needs rows of a RotaryTable");
  const HeadLayout layout{config_.heads, config_.kv_heads};
  if (!config_.qk_norm) return rotary(qkv, layout, table);
  return rotary(qkv, layout, table, q_norm_->weight(), k_norm_->weight(), q_norm_->epsilon());
}

bool CausalSelfAttention::supports_documents() const { return typeid(*this) == typeid(CausalSelfAttention); }

std::string CausalSelfAttention::details() const {
  return fmt::format("{} heads of {}, {} for keys and values{}{}", config_.heads, config_.head_dim,
                     config_.kv_heads, config_.positions == Positions::rotary ? ", RoPE" : "",
                     config_.has_window() ? fmt::format(", window {}", config_.sliding_window) : "");
}

RotaryTable::RotaryTable(int64_t head_dim, double theta)
    : frequencies_(
          GptConfig{.heads = 1, .head_dim = head_dim, .positions = Positions::rotary, .rope_theta = theta}
              .rotary_frequencies()) {}

Tensor RotaryTable::rows(int64_t begin, int64_t end, Device device) {
  if (shapes_only()) return Tensor::empty({end - begin, 2, std::ssize(frequencies_)});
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
