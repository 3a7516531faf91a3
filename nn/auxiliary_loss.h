// Terms that a layer adds to the training loss, such as a router's balancing loss.
#pragma once

#include <widegrad/autograd/variable.h>

namespace wg::nn {

/// Adds a scalar to the innermost AuxiliaryLoss of this thread, if there is one. Like the loss, `term` is a
/// sum over the micro-batch's tokens.
void add_auxiliary_loss(const Variable& term);

/// Collects those terms for a scope. LanguageModel::loss() has one; a loss function of your own needs its
/// own.
class [[nodiscard]] AuxiliaryLoss : wg::detail::Scoped {
 public:
  AuxiliaryLoss();
  ~AuxiliaryLoss();

  /// In fp32. Undefined if there has been no term.
  const Variable& sum() const { return sum_; }

 private:
  friend void add_auxiliary_loss(const Variable& term);
  AuxiliaryLoss* outer_;
  Variable sum_;
};

}  // namespace wg::nn
