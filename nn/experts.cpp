#include <widegrad/autograd/ops.h>
#include <widegrad/nn/experts.h>

namespace wg::nn {

Experts::Experts(int64_t width, int64_t hidden, const Options& o)
    : router_(add_module<Router>("router", width, o.router)),
      routed_(add_module<Mlp>("routed", MlpOptions{width, hidden, o.activation, false, o.init, o.down_init},
                              o.router.experts)) {
  WG_REQUIRE(o.shared_hidden != 0 || !o.gates_shared,
             "Experts: gates_shared needs a shared expert; give shared_hidden");
  if (o.shared_hidden == 0) return;
  shared_ = &add_module<Mlp>("shared",
                             MlpOptions{width, o.shared_hidden, o.activation, false, o.init, o.down_init});
  if (o.gates_shared) shared_gate_ = &add_module<Linear>("shared_gate", width, 1, {false, o.init});
}

Variable Experts::forward(const Variable& x) {
  const auto [groups, gates] = router_.forward(x);
  Variable y = collect(routed_.forward_grouped(spread(x, groups), groups), gates, groups);
  if (shared_ == nullptr) return y;
  const Variable shared = (*shared_)(x);
  return y + (shared_gate_ != nullptr ? shared * sigmoid((*shared_gate_)(x)) : shared);
}

}  // namespace wg::nn
