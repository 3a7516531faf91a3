#include <array>
#include <cmath>

#include <widegrad/autograd/attention_ops.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/rotary.h>
#include <widegrad/kernels/staged_sink.h>

namespace wg {
namespace {

/// A packed projection's shape with its heads as a dimension.
Shape by_heads(const char* op, const Variable& qkv, HeadLayout layout) {
  detail::require_defined(op, {{"qkv", qkv}});
  const Shape& packed = qkv.shape();
  const int64_t count = layout.heads + 2 * layout.kv_heads;
  WG_REQUIRE(layout.heads > 0 && layout.kv_heads > 0 && packed.rank() == 3 && packed[2] % count == 0,
             "{}: needs [batch, T, ({} + 2 * {} heads) * head_dim], got {}", op, layout.heads,
             layout.kv_heads, packed);
  return {packed[0], packed[1], count, packed[2] / count};
}

std::array<Tensor, 3> split_heads(const Tensor& qkv, HeadLayout layout) {
  const int64_t k = layout.heads, v = k + layout.kv_heads;
  return {qkv.slice(2, 0, k), qkv.slice(2, k, v), qkv.slice(2, v, qkv.size(2))};
}

float scale_or_default(std::optional<float> scale, const Tensor& q) {
  return scale.value_or(1 / std::sqrt(static_cast<float>(q.rank() == 4 ? q.size(3) : 1)));
}

/// `args` has all but its gains, and holds x by heads.
Variable record_rotary(kernels::Rotary args, const Variable& x, const Variable& q_gain,
                       const Variable& k_gain) {
  if (q_gain.defined()) args.q_gain = q_gain.value();
  if (k_gain.defined()) args.k_gain = k_gain.value();
  const Tensor y = kernels::rotary(args);
  if (!q_gain.defined()) args.qkv = {};  // a rotation's backward does not need its input
  return record("rotary", y.view(x.shape()), {x, q_gain, k_gain, args.table},
                [args, shape = y.shape()](const Tensor& dy, Sinks& grad) {
                  const kernels::StagedSink dx(grad[0], shape);
                  kernels::rotary_backward({dx.sink(), grad[1], grad[2]}, dy.view(shape), args);
                  dx.commit();
                });
}

}  // namespace

Variable attention(const Variable& q, const Variable& k, const Variable& v, const AttentionMask& mask,
                   std::optional<float> scale) {
  detail::require_defined("attention", {{"q", q}, {"k", k}, {"v", v}});
  const kernels::AttentionInputs in = {q.value(), k.value(), v.value(), scale_or_default(scale, q.value()),
                                       mask};
  const kernels::AttentionResult result = kernels::attention(in);
  WG_REQUIRE(q.size(1) == k.size(1) || !needs_grad({q, k, v}),
             "attention: gradients need as many queries as keys, got {} and {}; use a cache under NoGrad",
             q.size(1), k.size(1));
  return record("attention", result.out, {q, k, v}, [in, result](const Tensor& dy, Sinks& grad) {
    kernels::attention_backward({grad[0], grad[1], grad[2]}, dy, in, result);
  });
}

Variable attention(const Variable& qkv, HeadLayout layout, const AttentionMask& mask,
                   std::optional<float> scale) {
  const Shape shape = by_heads("attention", qkv, layout);
  const auto [q, k, v] = split_heads(qkv.value().view(shape), layout);
  const kernels::AttentionInputs in = {q, k, v, scale_or_default(scale, q), mask};
  const kernels::AttentionResult result = kernels::attention(in);
  return record(
      "attention", result.out.view(qkv.shape().with(2, layout.heads * shape[3])), {qkv},
      [=](const Tensor& dy, Sinks& grad) {
        const kernels::StagedSink dqkv(grad[0], shape);
        const auto [dq, dk, dv] = split_heads(dqkv.sink().tensor, layout);
        const bool add = dqkv.sink().accumulate;
        kernels::attention_backward({{dq, add}, {dk, add}, {dv, add}}, dy.view(in.q.shape()), in, result);
        dqkv.commit();
      });
}

Variable rotary(const Variable& qkv, HeadLayout layout, const Tensor& table, const Variable& q_gain,
                const Variable& k_gain, float epsilon) {
  const Shape shape = by_heads("rotary", qkv, layout);
  return record_rotary({qkv.value().view(shape), layout.heads, layout.kv_heads, table, {}, {}, epsilon}, qkv,
                       q_gain, k_gain);
}

Variable rotary(const Variable& x, const Tensor& table) {
  detail::require_defined("rotary", {{"x", x}});
  WG_REQUIRE(x.rank() == 4 && x.size(2) > 0 && x.size(3) % 2 == 0,
             "rotary: needs x [batch, T, heads, an even head_dim], got {}", x.shape());
  return record_rotary({x.value(), x.size(2), 0, table}, x, {}, {});
}

}  // namespace wg
