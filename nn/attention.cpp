#include <typeinfo>

#include <widegrad/autograd/ops.h>
#include <widegrad/nn/attention.h>

namespace wg::nn {

Tensor AttentionContext::positions(const Variable& x) const {
  if (documents.defined()) return documents.positions();
  return arange(start + x.size(1), DType::int32, x.device()).slice(0, start, start + x.size(1));
}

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

CausalSelfAttention::CausalSelfAttention(const AttentionOptions& o, int64_t rows_per_query)
    : options_(o),
      qkv_(add_module<Linear>("qkv", o.width, (rows_per_query * o.heads + 2 * o.kv_heads) * o.head_dim,
                              {o.qkv_bias,
                               o.init,
                               {{"q", rows_per_query * o.heads * o.head_dim},
                                {"k", o.kv_heads * o.head_dim},
                                {"v", o.kv_heads * o.head_dim}}})),
      q_norm_(o.qk_norm ? &add_module<Norm>("q_norm", o.head_dim, *o.qk_norm) : nullptr),
      k_norm_(o.qk_norm ? &add_module<Norm>("k_norm", o.head_dim, *o.qk_norm) : nullptr),
      out_(add_module<Linear>("out", o.heads * o.head_dim, o.width, {o.out_bias, o.out_init})) {
  WG_REQUIRE(!o.qk_norm || (o.rotary && o.qk_norm->kind == NormKind::rms && o.qk_norm->affine),
             "CausalSelfAttention: its qk_norm is an RMSNorm with a gain, and needs `rotary`");
}

Variable CausalSelfAttention::attended(const Variable& x, const AttentionContext& context) {
  WG_REQUIRE(x.rank() == 3, "CausalSelfAttention: needs [batch, T, width], got {}", x.shape());
  return mix(qkv_(x), context);
}

Variable CausalSelfAttention::forward(const Variable& x, const AttentionContext& context) {
  return out_(attended(x, context));
}

void CausalSelfAttention::add_to_stream(Residual& stream, Norm& norm, const AttentionContext& context) {
  const Variable mixed = attended(norm(stream, qkv_), context);
  if (const auto out = out_.projection()) {
    stream.add_product([&](const Variable& residual) { return wg::detail::project(mixed, *out, residual); });
  } else {
    stream += out_(mixed);
  }
}

Variable CausalSelfAttention::mix(Variable qkv, const AttentionContext& context) {
  const HeadLayout layout{options_.heads, options_.kv_heads};
  if (options_.rotary) {
    WG_REQUIRE(context.rotary.defined(),
               "CausalSelfAttention: with RoPE, the context needs rows of a RotaryTable");
    qkv = q_norm_ != nullptr
              ? rotary(qkv, layout, context.rotary, q_norm_->gain(), k_norm_->gain(), q_norm_->epsilon())
              : rotary(qkv, layout, context.rotary);
  }
  return attend(qkv, layout, context, options_.attend);
}

std::array<Variable, 3> CausalSelfAttention::parts_of(const Variable& qkv) const {
  const int64_t end = qkv.size(2), rows = options_.kv_heads * options_.head_dim;
  return {slice(qkv, 2, 0, end - 2 * rows), slice(qkv, 2, end - 2 * rows, end - rows),
          slice(qkv, 2, end - rows, end)};
}

bool CausalSelfAttention::supports_documents() const { return typeid(*this) == typeid(CausalSelfAttention); }

std::string CausalSelfAttention::details() const {
  const auto& [window, scale] = options_.attend;
  return fmt::format("{} heads of {}, {} for keys and values{}{}{}", options_.heads, options_.head_dim,
                     options_.kv_heads, options_.rotary ? ", RoPE" : "",
                     window > 0 ? fmt::format(", window {}", window) : "",
                     scale ? fmt::format(", scale {}", *scale) : "");
}

}  // namespace wg::nn
