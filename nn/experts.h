// Experts: a sparse mixture of MLPs, in the place of a block's one. No token is dropped.
#pragma once

#include <widegrad/nn/router.h>

namespace wg::nn {

struct ExpertsOptions {
  RouterOptions router = {};
  int64_t shared_hidden = 0;  ///< The hidden width of one more expert, which takes every token. 0 for none.
  bool gates_shared = false;  ///< That one's result is multiplied by a sigmoid of the token, as in Qwen.
  Activation activation = Activation::swiglu;
  Init init = Init::normal(kInitStddev), down_init = init;
};

/// Children: "router"; the stacks "up" [experts, hidden, width] and "down" [experts, width, hidden]; and any
/// "shared_up", "shared_down" and "shared_gate". With SwiGLU, an "up" has the gate's rows and then as many
/// more.
class Experts : public Layer {
 public:
  using Options = ExpertsOptions;

  Experts(int64_t width, int64_t hidden, const Options& options = {});

  Variable forward(const Variable& x) override;

 private:
  Linear& add_up(const char* name, int64_t width, int64_t hidden, int64_t stack);

  Options options_;
  Router& router_;
  Linear &up_, &down_;
  Linear *shared_up_ = nullptr, *shared_down_ = nullptr, *shared_gate_ = nullptr;
};

}  // namespace wg::nn
