// What both ways to keep gradients share: binding them, running a pass, and refusing misuse.
#include <algorithm>
#include <utility>

#include <widegrad/autograd/leaves.h>
#include <widegrad/core/lender.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/optim/gradients.h>

namespace wg::optim::detail {

GradientStore::GradientStore(const Setup& setup, Measure measure)
    : layout_(setup.layout),
      parameters_(setup.parameters),
      ranks_(*setup.communicator),
      measure_(std::move(measure)),
      scaled_(setup.options.recipe.loss_scaling == LossScaling::dynamic),
      homes_(parameters_.size()) {}

GradientStore::~GradientStore() {
  for (size_t p = 0; p < parameters_.size(); ++p) {
    if (!is_bound(p)) continue;
    if (!plain_) parameters_[p].zero_grad();
    parameters_[p].bind_grad({});
  }
}

Tensor GradientStore::part(const Tensor& whole, size_t parameter) const {
  return whole.carve(layout_.slots[parameter].offset, layout_.parameters[parameter].shape);
}

void GradientStore::bind(size_t bucket, const Tensor& whole) {
  for (const size_t p : layout_.buckets[bucket].parameters)
    parameters_[p].bind_grad(homes_[p] = part(whole, p));
}

bool GradientStore::is_bound(size_t parameter) const {
  const Tensor &home = homes_[parameter], bound = wg::detail::bound_grad(parameters_[parameter]);
  // Memory that is lent has no address to compare.
  const wg::detail::Lender* const lender = wg::detail::Loan::of(home).lender;
  return home.defined() && wg::detail::Loan::of(bound).lender == lender &&
         (lender != nullptr || kernels::is_same_view(bound, home));
}

void GradientStore::run_backward(const Variable& loss, const Tensor& seed) {
  using wg::detail::Seeding;
  if (!std::exchange(leaves_checked_, true)) wg::detail::warn_of_unowned_leaves(loss);
  const bool earlier = std::exchange(failed_, true);  // which stays so if the pass throws
  wg::detail::backward(loss, seed, scaled_ ? Seeding::scaled : Seeding::weighted);
  failed_ = earlier;
}

void GradientStore::require_sound() const {
  for (size_t p = 0; p < parameters_.size(); ++p) {
    WG_REQUIRE(
        layout_.parameters[p].frozen || is_bound(p),
        "optimizer: a newer optimizer has taken over the gradient of '{}'; use that one, or build another",
        layout_.parameters[p].name);
  }
  WG_REQUIRE(!failed_ && std::ranges::none_of(parameters_, wg::detail::has_partial_grad),
             "optimizer: a backward() of this step failed, so its gradients may be partial; call zero_grad() "
             "on every rank and run the step again");
}

void GradientStore::forget_gradients() {
  for (const Variable& parameter : parameters_) parameter.zero_grad();
  failed_ = plain_ = false;
}

}  // namespace wg::optim::detail
