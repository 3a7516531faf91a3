// An update rule, as the optimizer holds it. make_rule.h makes one from a functor.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <widegrad/kernels/update.h>

namespace wg::optim {

using kernels::RuleStep;

struct Rule {
  std::string name;                  ///< Saved with the state, which only a rule of this name loads.
  std::vector<std::string> moments;  ///< The names of the values that it keeps per element.
  std::function<void(const kernels::Update&)> apply;

  // Set by matrix_rule() and stack_rule().
  std::function<void(const Tensor& stack)> direction = {};
  DType matrix_dtype = DType::fp32;
};

/// matrix_rule(), for a function that takes several matrices of one shape at once, as [count, rows, columns].
/// On a GPU that saves most of the launches.
inline Rule stack_rule(Rule elements, DType dtype, std::function<void(const Tensor& stack)> direction) {
  elements.direction = std::move(direction);
  elements.matrix_dtype = dtype;
  return elements;
}

/// A rule that sees whole matrices. What the functor of `elements` returns is then not the change to a
/// weight, which it sees as 0, but an element of a matrix in `dtype`. On one rank alone, `direction`
/// overwrites that matrix, and the weight changes by -lr * (direction + weight_decay * weight).
///
/// The matrices are a parameter's row parts, or else those in its last two dimensions. Each is contiguous,
/// and all zeros in a skipped step. For a CUDA graph, `direction` must not wait for the device.
inline Rule matrix_rule(Rule elements, DType dtype, std::function<void(const Tensor& matrix)> direction) {
  return stack_rule(std::move(elements), dtype, [each = std::move(direction)](const Tensor& stack) {
    for (int64_t i = 0; i < stack.size(0); ++i) each(stack.select(0, i));
  });
}

}  // namespace wg::optim
