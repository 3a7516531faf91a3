// Keeping an op's input for its backward function, or only the way to make it again.
#pragma once

#include <functional>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/variable.h>

namespace wg {

/// The result of a norm or an activation that runs inside this scope is not kept for the projections that
/// read it. Their backward passes make it again from its input, which the graph holds anyway.
struct RecomputeActivations : detail::ModeScope<bool, &detail::Modes::recompute_activations> {
  explicit RecomputeActivations(bool on = true) : ModeScope(on) {}
};

/// What a backward function captures in place of `x.value()`, to take part in that.
class SavedInput {
 public:
  SavedInput() = default;
  explicit SavedInput(const Variable& x);

  /// Each call may make it again.
  Tensor value() const { return remake_ ? remake_() : value_; }

 private:
  Tensor value_;
  std::function<Tensor()> remake_;
};

/// Returns an op's `result`. Under RecomputeActivations a SavedInput of it holds `remake`, which gives the
/// same values from tensors that the op's own backward function keeps.
Variable remakeable(Variable result, std::function<Tensor()> remake);

}  // namespace wg
