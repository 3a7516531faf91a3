#include <cmath>

#include <widegrad/apps/train/dpo.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/lora.h>

namespace wg::train {
namespace {

/// For each pair, the log-probability of its chosen answer less that of its rejected one.
Variable preference_of(nn::LanguageModel& model, const data::Batch& batch) {
  const Shape sides = {2 * batch.size(), -1};
  const Variable states = model.hidden(reshape(batch.inputs, sides).value());
  const Variable losses =
      model.head().forward_cross_entropy(states, reshape(batch.targets, sides).value(), Reduction::none,
                                         {.soft_cap = model.logit_options().soft_cap});
  const Variable of_sides = sum(reshape(losses, {batch.size(), 2, -1}), 2);
  return slice(of_sides, 1, 1, 2) - slice(of_sides, 1, 0, 1);
}

Variable reference_preference(nn::LanguageModel& model, nn::LanguageModel* reference,
                              const data::Batch& batch) {
  const NoGrad no_grad;
  const wg::detail::ReportScope unheard({.muted = true});
  if (reference != nullptr) return preference_of(*reference, batch);
  const nn::EvalScope no_dropout(model);
  const nn::WithoutAdapter base(model);
  return preference_of(model, batch);
}

}  // namespace

Objective dpo_objective(nn::LanguageModel& model, nn::LanguageModel* reference, float beta) {
  WG_REQUIRE(beta > 0 && std::isfinite(beta), "DPO's beta has to be above 0, got {}", beta);
  WG_REQUIRE(reference != nullptr || nn::has_lora(model), "DPO needs a reference, or a model with LoRA");
  Objective objective;
  objective.sum = [&model, reference, beta](const data::Batch& batch) {
    WG_REQUIRE(batch.fields.empty() && batch.inputs.rank() == 2 && batch.inputs.size(1) % 2 == 0,
               "DPO needs rows with a chosen half and a rejected one, as Preferences::pairs gives");
    const Variable before = reference_preference(model, reference, batch);
    const Variable margins = preference_of(model, batch) - before;
    log_metric("margin", sum(margins));
    log_metric("accuracy", sum(cast(gt(margins, 0), DType::fp32)));
    return -sum(log_sigmoid(margins * beta));
  };
  objective.count = [](const data::Batch& batch) {
    return Tensor::full({}, double(batch.size()), DType::fp32, batch.inputs.device());
  };
  if (reference != nullptr) objective.companions = {reference};
  return objective;
}

}  // namespace wg::train
