#include <utility>

#include <widegrad/autograd/ops.h>
#include <widegrad/nn/auxiliary_loss.h>

namespace wg::nn {
namespace {
thread_local AuxiliaryLoss* innermost_auxiliary_loss = nullptr;
}

AuxiliaryLoss::AuxiliaryLoss() : outer_(std::exchange(innermost_auxiliary_loss, this)) {}
AuxiliaryLoss::~AuxiliaryLoss() { innermost_auxiliary_loss = outer_; }

void add_auxiliary_loss(const Variable& term) {
  WG_REQUIRE(term.defined() && term.numel() == 1 && is_float(term.dtype()),
             "add_auxiliary_loss: needs one float, got {}",
             describe(term.defined() ? term.value() : Tensor()));
  if (innermost_auxiliary_loss == nullptr) return;
  Variable& sum = innermost_auxiliary_loss->sum_;
  const Variable wide = cast(reshape(term, {}), DType::fp32);
  sum = sum.defined() ? sum + wide : wide;
}

}  // namespace wg::nn
