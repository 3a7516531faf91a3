#include <cmath>

#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/router.h>

namespace wg::nn {
namespace {

const RouterOptions& checked(int64_t width, const RouterOptions& o) {
  WG_REQUIRE(width > 0 && o.top_k >= 1 && o.top_k <= o.experts,
             "Router: needs a positive width, and from 1 to all of its {} experts for a token; got {} and {}",
             o.experts, width, o.top_k);
  WG_REQUIRE(o.rate >= 0 && std::isfinite(o.rate) && std::isfinite(o.scale),
             "Router: the rate of balancing has to be 0 or more and the scale finite, got {} and {}", o.rate,
             o.scale);
  return o;
}

/// linear(), with a result that is not rounded: in 16 bits, many scores would tie.
Variable router_logits(const Variable& x, const Variable& weight) {
  WG_REQUIRE(x.rank() >= 2 && x.size(-1) == weight.size(1), "Router: needs [..., tokens, {}], got {}",
             weight.size(1), x.shape());
  const Tensor logits = Tensor::empty(x.shape().with(-1, weight.size(0)), DType::fp32, x.device());
  kernels::matmul_into(logits, x.value(), weight.value().t());
  return record("router", logits, {x, weight},
                [x = SavedInput(x), weight = weight.value()](const Tensor& dy, Sinks& grad) {
                  const Tensor upstream = kernels::cast(dy, weight.dtype());
                  if (grad[0]) kernels::matmul_into(grad[0], upstream, weight);
                  if (grad[1]) kernels::matmul_into(grad[1], upstream.t(), x.value());
                });
}

/// A sigmoid's scores may all be 0.
Variable over_their_sum(const Variable& scores) {
  return scores / (sum(scores, -1, /*keep_dim=*/true) + 1e-18F);
}

}  // namespace

Router::Router(int64_t width, const Options& options)
    : options_(checked(width, options)),
      weight_(add_parameter("weight", {options.experts, width}, Init::normal(kInitStddev))),
      counts_(add_step_sum({options.experts})) {
  if (options.balance == Balance::loss)
    state_ = &add_buffer("shares", Tensor::full({options.experts}, 1 / double(options.experts)));
  if (options.balance == Balance::bias) state_ = &add_buffer("bias", Tensor::zeros({options.experts}));
}

Routing Router::forward(const Variable& x) {
  const Options& o = options_;
  const Variable logits = router_logits(x, weight_);
  const Variable scores = o.scores == Scores::softmax ? softmax(logits) : sigmoid(logits);
  // Scores that round to one number may still have different logits.
  const Variable choices =
      topk(o.balance == Balance::bias ? scores.detach() + *state_ : logits.detach(), o.top_k).indices;
  Variable gates = gather(scores, -1, choices);
  if (o.normalize && o.top_k > 1) gates = over_their_sum(gates);
  if (o.scale != 1) gates *= o.scale;
  if (o.balance == Balance::loss && is_training()) {
    const Variable probabilities = o.scores == Scores::softmax ? scores : over_their_sum(scores);
    add_token_losses(sum(probabilities * *state_, -1) * (o.rate * float(o.experts)));
  }
  Groups groups(choices.value(), o.experts);
  // Scores that are not finite make the counts so, and their step then changes no buffer.
  if (is_training()) add_to(counts_, cast(groups.sizes(), DType::fp32) + sum(gates.detach()) * 0);
  return {std::move(groups), gates};
}

void Router::after_step() {
  const auto experts = static_cast<float>(options_.experts);
  const Variable total = sum(counts_);
  const Variable shares = where(ne(total, 0), counts_ / total, 1 / experts);
  log_metric("balance", sum(shares * shares) * experts);
  if (options_.balance == Balance::loss) kernels::copy_into(*state_, shares.value());
  if (options_.balance != Balance::bias) return;
  const Variable signs = clamp(total - counts_ * experts, -1, 1);  // of whole numbers
  kernels::copy_into({*state_, true}, ((signs - mean(signs)) * options_.rate).value());
}

std::string Router::details() const {
  return fmt::format("{} of {} by {}", options_.top_k, options_.experts,
                     options_.scores == Scores::softmax ? "softmax" : "sigmoid");
}

}  // namespace wg::nn
