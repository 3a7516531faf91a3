// Terms that a layer adds to the training loss, such as a router's balancing loss, and whose they are.
#pragma once

#include <widegrad/autograd/metrics.h>
#include <widegrad/nn/module.h>

namespace wg::nn {

/// Adds a scalar to the innermost AuxiliaryLoss of this thread. Like the loss, `term` is a sum over the
/// micro-batch's tokens.
void add_auxiliary_loss(const Variable& term);

/// The same from a term for each token, of which only those count whose target is scored. Their weight beside
/// the loss then does not grow with prompts and padding.
void add_token_losses(const Variable& terms);

/// Collects those terms for a scope. A Trainer has one, and so has LanguageModel::loss() for a sum or a mean.
/// A loop of your own that takes another loss needs its own, or a language model's backward pass is refused.
class [[nodiscard]] AuxiliaryLoss {
 public:
  /// `targets` are the loss's. Without them every token counts.
  explicit AuxiliaryLoss(Tensor targets);
  AuxiliaryLoss() : AuxiliaryLoss(Tensor()) {}

  /// In fp32. Undefined if there has been no term.
  const Variable& sum() const { return sum_; }

 private:
  mutable Variable sum_;  // a const scope collects too
  Tensor targets_;
  wg::detail::ReportScope collecting_;
};

namespace detail {
/// Reports::subject for a model that is trained or evaluated: its parameters, but for those of a wholly
/// frozen language model within it, such as a teacher.
wg::detail::VariableSet reporting_parameters(const Module& model);
/// Where the terms and metrics of `module` go. A model other than the subject reports nothing.
wg::detail::Reports reports_within(const Module& module);
}  // namespace detail

}  // namespace wg::nn
