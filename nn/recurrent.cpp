#include <cmath>

#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/delta_rule.h>
#include <widegrad/nn/recurrent.h>

namespace wg::nn {
namespace {

const DeltaNetOptions& checked(const DeltaNetOptions& o) {
  WG_REQUIRE(
      std::min({o.key_heads, o.key_dim, o.heads, o.value_dim, o.conv_width}) > 0 &&
          o.heads % o.key_heads == 0,
      "GatedDeltaNet: needs positive sizes and a multiple of its {} key heads, got {} heads, keys of {}, "
      "values of {} and a convolution of {}",
      o.key_heads, o.heads, o.key_dim, o.value_dim, o.conv_width);
  return o;
}

std::vector<RowPart> delta_parts(const DeltaNetOptions& o) {
  return {{"q", o.key_heads * o.key_dim}, {"k", o.key_heads * o.key_dim}, {"v", o.heads * o.value_dim}};
}

int64_t delta_channels(const DeltaNetOptions& o) {
  return 2 * o.key_heads * o.key_dim + o.heads * o.value_dim;
}

/// With a_log at 0, the heads begin by forgetting over 1 to 1,000 tokens.
Tensor first_dt_bias(int64_t heads) {
  std::vector<float> biases(heads);
  for (int64_t head = 0; head < heads; ++head)
    biases[head] = float(std::log(std::expm1(std::pow(1e-3, (double(head) + 0.5) / double(heads)))));
  return Tensor::from_vector(biases);
}

}  // namespace

Variable convolve(const Variable& x, const Variable& weight, const AttentionContext& context) {
  if (context.cache == nullptr) return causal_conv(x, weight, context.documents);
  WG_REQUIRE(!needs_grad({x, weight}), "convolve: a cache carries no gradients; use it under NoGrad");
  const int64_t kept = weight.size(-1) - 1, length = x.size(1);
  const Tensor history = context.cache->state(x.shape().with(1, kept), x.dtype(), x.device());
  const Variable all = concat({history, x}, 1);
  kernels::copy_into(history, all.value().slice(1, length, length + kept));
  return slice(causal_conv(all, weight), 1, kept, kept + length);
}

Variable recur(const Variable& q, const Variable& k, const Variable& v, const Variable& g,
               const Variable& beta, const AttentionContext& context) {
  if (context.cache == nullptr) return delta_rule(q, k, v, g, beta, context.documents);
  WG_REQUIRE(!needs_grad({q, k, v, g, beta}), "recur: a cache carries no gradients; use it under NoGrad");
  return kernels::run_delta_rule(
      {q.value(), k.value(), v.value(), g.value(), beta.value()},
      context.cache->state({v.size(0), v.size(2), k.size(-1), v.size(-1)}, DType::fp32, v.device()));
}

GatedDeltaNet::GatedDeltaNet(int64_t width, const Options& o)
    : options_(checked(o)),
      conv_(add_parameter("conv.weight", {delta_channels(o), 1, o.conv_width},
                          Init::normal(1 / std::sqrt(3 * float(o.conv_width))))),
      a_log_(add_parameter("a_log", {o.heads}, Init::constant(0), DType::fp32)),
      dt_bias_(add_parameter("dt_bias", first_dt_bias(o.heads), DType::fp32)),
      qkv_(add_module<Linear>("qkv", width, delta_channels(o), {false, o.init, delta_parts(o)})),
      z_(add_module<Linear>("z", width, o.heads * o.value_dim, {false, o.init})),
      b_(add_module<Linear>("b", width, o.heads, {false, o.init})),
      a_(add_module<Linear>("a", width, o.heads, {false, o.init})),
      norm_(add_module<RmsNorm>("norm", o.value_dim, o.epsilon)),
      out_(add_module<Linear>("out", o.heads * o.value_dim, width, {false, o.out_init})),
      key_gain_(add_buffer(Tensor::full({o.key_dim}, 1 / std::sqrt(double(o.key_dim))))),
      query_gain_(add_buffer(Tensor::full({o.key_dim}, 1 / double(o.key_dim)))) {}

Variable GatedDeltaNet::forward(const Variable& x, const AttentionContext& context) {
  WG_REQUIRE(x.rank() == 3, "GatedDeltaNet: needs [batch, T, width], got {}", x.shape());
  const Options& o = options_;
  const auto by_head = [&](const Variable& y, int64_t heads) {
    return reshape(y, {x.size(0), x.size(1), heads, -1});
  };
  const Variable qkv = silu(convolve(qkv_(x), conv_, context));
  const int64_t keys = o.key_heads * o.key_dim;
  const float epsilon = 1e-6F / float(o.key_dim);
  const Variable q = rms_norm(by_head(slice(qkv, 2, 0, keys), o.key_heads), query_gain_, epsilon);
  const Variable k = rms_norm(by_head(slice(qkv, 2, keys, 2 * keys), o.key_heads), key_gain_, epsilon);
  const Variable v = by_head(slice(qkv, 2, 2 * keys, qkv.size(2)), o.heads);
  const Variable g = -exp(cast(a_log_, DType::fp32)) * softplus(cast(a_(x), DType::fp32) + dt_bias_);
  const Variable beta = sigmoid(cast(b_(x), DType::fp32));

  const Variable z = z_(x);
  const Variable mixed = reshape(norm_(recur(q, k, v, g, beta, context)), z.shape());
  return out_(swiglu(concat({z, mixed}, 2)));
}

std::string GatedDeltaNet::details() const {
  return fmt::format("{} heads of {}, {} for keys of {}", options_.heads, options_.value_dim,
                     options_.key_heads, options_.key_dim);
}

}  // namespace wg::nn
