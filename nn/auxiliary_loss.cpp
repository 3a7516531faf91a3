#include <algorithm>

#include <widegrad/autograd/ops.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/language_model.h>

namespace wg::nn {
namespace {

using wg::detail::Reports;

Reports with_terms_into(Variable& sum, const Tensor& targets) {
  Reports reports = wg::detail::modes().reports;
  reports.auxiliary_loss = &sum;
  reports.targets = &targets;
  return reports;
}

/// Adds the parameters of each wholly frozen language model below `parent`.
void find_frozen_models(const Module& parent, wg::detail::VariableSet& frozen) {
  for (const Module::Child& child : parent.children()) {
    if (dynamic_cast<const LanguageModel*>(child.module.get()) == nullptr) {
      find_frozen_models(*child.module, frozen);
      continue;
    }
    const std::vector<NamedParameter> parameters = child.module->parameters();
    if (std::ranges::any_of(parameters, &Variable::requires_grad, &NamedParameter::variable)) continue;
    for (const NamedParameter& each : parameters) frozen.insert(each.variable);
  }
}

}  // namespace

AuxiliaryLoss::AuxiliaryLoss(Tensor targets)
    : targets_(std::move(targets)), collecting_(with_terms_into(sum_, targets_)) {}

void add_auxiliary_loss(const Variable& term) {
  WG_REQUIRE(term.defined() && term.numel() == 1 && is_float(term.dtype()),
             "add_auxiliary_loss: needs one float, got {}",
             describe(term.defined() ? term.value() : Tensor()));
  const Reports& reports = wg::detail::modes().reports;
  Variable* const sum = reports.auxiliary_loss;
  // Where it is not known whose layer this is, a term that trains nothing is a teacher's.
  if (sum == nullptr || (reports.subject != nullptr && !term.requires_grad())) return;
  const Variable wide = cast(reshape(term, {}), DType::fp32);
  *sum = sum->defined() ? *sum + wide : wide;
}

void add_token_losses(const Variable& terms) {
  const Tensor* const targets = wg::detail::modes().reports.targets;
  const bool by_target = targets != nullptr && targets->defined() && targets->dtype() == DType::int32 &&
                         targets->numel() == terms.numel() && targets->device() == terms.device();
  add_auxiliary_loss(sum(by_target ? where(ge(*targets, 0), reshape(terms, targets->shape()), 0) : terms));
}

wg::detail::VariableSet detail::reporting_parameters(const Module& model) {
  std::vector<NamedParameter> parameters = model.parameters();
  wg::detail::VariableSet frozen;
  if (std::ranges::any_of(parameters, &Variable::requires_grad, &NamedParameter::variable))
    find_frozen_models(model, frozen);
  std::erase_if(parameters, [&](const NamedParameter& each) { return frozen.contains(each.variable); });
  return wg::detail::VariableSet(parameters);
}

Reports detail::reports_within(const Module& module) {
  Reports reports = wg::detail::modes().reports;
  if (reports.subject == nullptr) return reports;
  if (!grad_enabled()) reports.auxiliary_loss = nullptr;
  const std::vector<NamedParameter> parameters = module.parameters();
  const auto is_subjects = [&](const NamedParameter& each) {
    return reports.subject->contains(each.variable);
  };
  // A model that holds the subject and its teacher leaves the question to them, as does one with no
  // parameters.
  const auto own = std::ranges::count_if(parameters, is_subjects);
  if (own == 0 && !parameters.empty()) return {.muted = true};
  if (own > 0 && own == std::ssize(parameters)) reports.subject = nullptr;
  return reports;
}

}  // namespace wg::nn
