#include <widegrad/autograd/ops.h>
#include <widegrad/nn/experts.h>

namespace wg::nn {

Experts::Experts(int64_t width, int64_t hidden, const Options& options)
    : options_(options),
      router_(add_module<Router>("router", width, options.router)),
      up_(add_up("up", width, hidden, options.router.experts)),
      down_(add_module<Linear>("down", hidden, width,
                               {.bias = false, .init = options.down_init, .stack = options.router.experts})) {
  WG_REQUIRE(options.shared_hidden != 0 || !options.gates_shared,
             "Experts: gates_shared needs a shared expert; give shared_hidden");
  if (options.shared_hidden == 0) return;
  shared_up_ = &add_up("shared_up", width, options.shared_hidden, 0);
  shared_down_ = &add_module<Linear>("shared_down", options.shared_hidden, width, {false, options.down_init});
  if (options.gates_shared)
    shared_gate_ = &add_module<Linear>("shared_gate", width, 1, {false, options.init});
}

Linear& Experts::add_up(const char* name, int64_t width, int64_t hidden, int64_t stack) {
  Linear::Options options{.bias = false, .init = options_.init, .stack = stack};
  const bool gated = options_.activation == Activation::swiglu;
  if (gated) options.parts = {{"gate", hidden}, {"up", hidden}};
  return add_module<Linear>(name, width, gated ? 2 * hidden : hidden, options);
}

Variable Experts::forward(const Variable& x) {
  const auto [groups, gates] = router_.forward(x);
  const Variable hidden = activate(options_.activation, up_.forward_grouped(spread(x, groups), groups));
  Variable y = collect(down_.forward_grouped(hidden, groups), gates, groups);
  if (shared_up_ == nullptr) return y;
  const Variable shared = (*shared_down_)(shared_up_->forward_activate(options_.activation, x));
  return y + (shared_gate_ != nullptr ? shared * sigmoid((*shared_gate_)(x)) : shared);
}

}  // namespace wg::nn
