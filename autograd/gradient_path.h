// The way that a gradient will take from a loss to a parameter, and the dtypes on it.
#pragma once

#include <widegrad/autograd/variable.h>

namespace wg {

struct PathStep {
  std::string op;
  DType dtype = DType::fp32;  ///< Of the gradient that the op is handed.
  /// The op's result depends on parameters alone, and its gradient is kept in a narrower dtype than the
  /// parameter's own. So it is for linear() of a parameter with three dimensions, which passes for a batch.
  bool narrows = false;

  bool operator==(const PathStep&) const = default;
};

struct GradientPath {
  /// One way, from the op that reads the parameter to the loss. Empty if the loss does not depend on it.
  /// Of a long way it has the start, and the last two ops.
  std::vector<PathStep> steps;
  /// Each step that narrows, on any way.
  std::vector<PathStep> narrowings;
  int64_t left_out = 0;  ///< The ops that `steps` lacks before its last two.
};

/// One for each of `leaves`. Call it before the backward pass. A recompute() counts as a single op.
std::vector<GradientPath> gradient_paths(const Variable& loss, const std::vector<Variable>& leaves);

}  // namespace wg
