#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/cuda/plain_attention.h>
#include <widegrad/kernels/dispatch.h>

namespace wg::kernels {
namespace {

/// Checks the inputs, and brings them to the form that the backends take.
AttentionInputs checked_attention_inputs(const AttentionInputs& in) {
  const auto &q = in.q, &k = in.k, &v = in.v;
  check_floats("attention", {q, k, v});
  WG_REQUIRE(q.dtype() == k.dtype() && q.dtype() == v.dtype(),
             "attention: q, k and v are {}, {} and {}; they need one dtype", q.dtype(), k.dtype(), v.dtype());
  WG_REQUIRE(
      q.rank() == 4 && k.rank() == 4 && v.rank() == 4 && k.shape().without(3) == v.shape().without(3) &&
          k.size(0) == q.size(0) && k.size(1) >= q.size(1) && k.size(3) == q.size(3) &&
          (q.size(3) > 0) == (v.size(3) > 0),
      "attention: needs q [batch, Tq, heads, dim], k [batch, Tk >= Tq, kv_heads, dim] and v like k but for "
      "its dim, got {}, {} and {}",
      q.shape(), k.shape(), v.shape());
  WG_REQUIRE(k.size(2) > 0 && q.size(2) % k.size(2) == 0,
             "attention: {} heads are not a multiple of {} KV heads", q.size(2), k.size(2));
  WG_REQUIRE(in.mask.window >= 0, "attention: the window is {}; it needs to be positive, or 0 for none",
             in.mask.window);
  in.mask.documents.require_for("attention", k);

  const auto dense = [](const Tensor& x) { return x.stride(3) == 1 ? x : clone(x); };
  // No query sees the keys of a cache that come before the first one's window.
  const int64_t keys = k.size(1), window = in.mask.window;
  const int64_t first =
      window > 0 && !in.mask.documents.defined() ? std::max<int64_t>(keys - q.size(1) - window + 1, 0) : 0;
  return {dense(q),
          dense(k.slice(1, first, keys)),
          dense(v.slice(1, first, keys)),
          in.scale,
          {in.mask.causal, window < keys - first ? window : 0, in.mask.documents}};
}

Shape attention_shape(const AttentionInputs& in) { return in.q.shape().with(3, in.v.size(3)); }

/// Taking each row for one document.
double keys_per_query(const AttentionInputs& in) {
  const auto keys = double(in.k.size(1)), reach = in.mask.window > 0 ? double(in.mask.window) : keys;
  return (2 * keys - reach) * reach / keys / (in.mask.causal ? 2 : 1);
}

/// cuDNN's backward pass sums dq in fp32 and, for grouped queries, holds a 16-bit dk and dv for each query
/// head. Its repeatable algorithm also keeps every score's gradient.
int64_t cudnn_scratch_bytes(const AttentionInputs& in) {
  const int64_t q = in.q.numel();
  return (in.k.size(2) < in.q.size(2) ? 8 : 4) * q +
         (deterministic() ? 2 * q / in.q.size(3) * in.k.size(1) : 0);
}

/// Under ShapesOnly, counts the products that the mask leaves, and what the backward pass takes on a GPU.
void count_attention(const AttentionInputs& in, bool backward) {
  if (!shapes_only()) return;
  ShapesOnly::Counts& counts = *shapes_only();
  counts.flops +=
      (backward ? 4 : 2) * double(in.q.numel() + attention_shape(in).numel()) * keys_per_query(in);
  if (!backward || !counts.device.is_cuda()) return;

  const int64_t head = std::max(in.q.size(3), in.v.size(3));
  const bool narrow = in.q.dtype() != DType::fp32, aligned = in.q.size(3) % 8 == 0 && in.v.size(3) % 8 == 0;
  const bool may_be_plain = !narrow || !aligned || head > kMaxHeadOnEveryCard;
  const PlainBackwardCost plain = may_be_plain ? plain_backward_cost(in) : PlainBackwardCost();
  const int64_t scratch = std::max(plain.bytes, narrow && aligned ? cudnn_scratch_bytes(in) : 0);
  counts.peak_bytes = std::max(counts.peak_bytes, counts.live_bytes + scratch);
  if (!narrow || !may_be_plain) return;
  auto& all = counts.fallback;
  all = {std::max(all.head_dim, head), std::max(all.bytes, plain.bytes),
         all.flops + plain.flops - plain.flash_flops};
}

}  // namespace

PlainBackwardCost plain_backward_cost(const AttentionInputs& in) {
  const int64_t q = in.q.numel(), qkv = q + in.k.numel() + in.v.numel(), element = size_of(in.q.dtype());
  // It copies its operands, sums their gradients in fp32, and has three matrices of scores.
  const int64_t scores =
      std::min(std::min(q / in.q.size(3), cuda::kMaxScores) * in.k.size(1), cuda::kMaxScores);
  // Both ways take five products, and this one also for the scores that the mask hides.
  const double per_key = 2 * double(3 * q + 2 * attention_shape(in).numel());
  return {element * (qkv + q) + 4 * qkv + (2 * element + 4) * scores, per_key * double(in.k.size(1)),
          per_key * keys_per_query(in)};
}

AttentionResult attention(const AttentionInputs& in) {
  const AttentionInputs inputs = checked_attention_inputs(in);
  const Tensor& q = inputs.q;
  AttentionResult result{Tensor::empty(attention_shape(in), q.dtype(), q.device()),
                         Tensor::empty({q.size(0), q.size(2), q.size(1)}, DType::fp32, q.device())};
  if (q.numel() == 0) return result;
  count_attention(inputs, false);
  WG_ON_DEVICE(q.device(), attention, inputs, result);
  return result;
}

void attention_backward(const AttentionSinks& grad, const Tensor& dout, const AttentionInputs& in,
                        const AttentionResult& result) {
  constexpr std::string_view op = "attention_backward";
  const AttentionInputs inputs = checked_attention_inputs(in);
  const Tensor& q = inputs.q;
  const Device device =
      check_floats(op, {q, dout, result.out, result.stats}, {grad.dq.tensor, grad.dk.tensor, grad.dv.tensor});
  WG_REQUIRE(q.size(1) == in.k.size(1), "{}: needs as many queries as keys, got {} and {}", op, q.size(1),
             in.k.size(1));
  check_shape(op, "dout", dout, attention_shape(in));
  check_shape(op, "out", result.out, attention_shape(in));
  check_shape(op, "stats", result.stats, {q.size(0), q.size(2), q.size(1)});
  check_shape(op, "dq", grad.dq.tensor, q.shape());
  check_shape(op, "dk", grad.dk.tensor, in.k.shape());
  check_shape(op, "dv", grad.dv.tensor, in.v.shape());
  if (q.numel() == 0) return write_nothing({grad.dk, grad.dv});
  const auto or_scratch = [](const Sink& sink, const Tensor& x) {
    return sink ? sink : Sink(Tensor::empty_like(x));
  };
  const AttentionSinks sinks = {or_scratch(grad.dq, q), or_scratch(grad.dk, in.k), or_scratch(grad.dv, in.v)};
  count_attention(inputs, true);
  WG_ON_DEVICE(device, attention_backward, sinks, contiguous(cast(dout, q.dtype())), inputs, result);
}

}  // namespace wg::kernels
