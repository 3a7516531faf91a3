#include <widegrad/apps/data/packing.h>
#include <widegrad/apps/train/objective.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/auxiliary_loss.h>

namespace wg::train {

LossFunction token_loss(nn::LanguageModel& model) {
  return [&model](const data::Batch& batch) {
    const bool packed = batch.fields.contains(data::kDocumentsField);
    WG_REQUIRE(!packed || model.supports_documents(),
               "the model cannot keep apart the records that share a row; give it one record to a row with "
               "SourceOptions::shares_rows, or use --packing stream");
    return model.loss(batch.inputs, batch.targets, Reduction::sum,
                      packed ? Documents(batch.field(data::kDocumentsField)) : Documents());
  };
}

Variable detail::sum_of(const Objective& objective, const data::Batch& batch,
                        const Tensor& count_per_target) {
  const nn::AuxiliaryLoss auxiliary(batch.targets);
  Variable loss = objective.sum(batch);
  WG_REQUIRE(loss.defined(), "the loss function returned an undefined variable");
  WG_REQUIRE(loss.numel() == 1, "the loss function returned shape {}; return its sum()", loss.shape());
  if (grad_enabled() && auxiliary.sum().defined())
    loss =
        loss + (count_per_target.defined() ? auxiliary.sum() * Variable(count_per_target) : auxiliary.sum());
  WG_REQUIRE(!wg::detail::holds_mean(loss),
             "the loss holds a mean, and would be divided by the number of targets a second time; use "
             "Reduction::sum or sum(). Where a mean is meant, write it as sum(x) / n");
  return loss;
}

Tensor detail::count_of(const Objective& objective, const data::Batch& batch) {
  const NoGrad no_grad;
  const Variable count = objective.count(batch);
  WG_REQUIRE(count.defined() && count.numel() == 1 && count.device() == batch.inputs.device(),
             "the objective's count has to be one number on {}, got {}", batch.inputs.device(),
             describe(count.defined() ? count.value() : Tensor()));
  return cast(reshape(count, {}), DType::fp32).value();
}

std::vector<NamedParameter> detail::companion_parameters(const Objective& objective,
                                                         const nn::Module& model) {
  if (objective.companions.empty()) return {};
  wg::detail::VariableSet seen(model.parameters());
  std::vector<NamedParameter> found;
  for (size_t i = 0; i < objective.companions.size(); ++i) {
    WG_REQUIRE(objective.companions[i] != nullptr && objective.companions[i] != &model,
               "the objective's companion {} has to be another model than the trained one", i);
    for (const auto& [name, variable] : objective.companions[i]->parameters()) {
      if (seen.insert(variable)) found.push_back({fmt::format("companion_{}_.{}", i, name), variable});
    }
  }
  return found;
}

std::vector<NamedParameter> detail::all_parameters(const Objective& objective, const nn::Module& model) {
  std::vector<NamedParameter> all = companion_parameters(objective, model);
  std::ranges::move(model.parameters(), std::back_inserter(all));
  return all;
}

}  // namespace wg::train
