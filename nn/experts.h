// Experts: a sparse mixture of MLPs, in the place of a block's one. No token is dropped.
#pragma once

#include <widegrad/nn/layers.h>
#include <widegrad/nn/router.h>

namespace wg::nn {

struct ExpertsOptions {
  RouterOptions router = {};
  int64_t shared_hidden = 0;  ///< The hidden width of one more expert, which takes every token. 0 for none.
  bool gates_shared = false;  ///< That one's result is multiplied by a sigmoid of the token, as in Qwen.
  Activation activation = Activation::swiglu;
  Init init = Init::normal(kInitStddev), down_init = init;
};

/// Children: "router"; "routed", an Mlp of the stacks "up" [experts, hidden, width] and "down" [experts,
/// width, hidden]; and any "shared", an Mlp, and "shared_gate".
class Experts : public Layer {
 public:
  using Options = ExpertsOptions;

  Experts(int64_t width, int64_t hidden, const Options& options = {});

  Variable forward(const Variable& x) override;

 private:
  Router& router_;
  Mlp& routed_;
  Mlp* shared_ = nullptr;
  Linear* shared_gate_ = nullptr;
};

}  // namespace wg::nn
