// What training minimises: a sum over a step's examples, divided by its count.
#pragma once

#include <functional>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/nn/language_model.h>

namespace wg::train {

/// The loss of a micro-batch: a scalar, summed over the targets that count. The trainer does the dividing.
using LossFunction = std::function<Variable(const data::Batch&)>;

struct Objective {
  /// In training, what the layers give to nn::add_auxiliary_loss() is added to it.
  LossFunction sum;
  /// How many things a batch's sum is over, such as its pairs or the total of its weights: a scalar on the
  /// batch's device. Gradients are scaled as they are made, so this is asked first and runs no model. By
  /// default it is the number of targets that count.
  std::function<Variable(const data::Batch&)> count = {};
  /// Other models that `sum` runs, such as a teacher. The trainer freezes them, puts them in evaluation mode,
  /// and places, casts and shards them with the trained one. They outlive it, and are not saved.
  std::vector<nn::Module*> companions = {};
};

/// The summed cross-entropy of a batch's targets, with each record of a packed row on its own. The model has
/// to outlive it.
LossFunction token_loss(nn::LanguageModel& model);

namespace detail {
/// objective.sum(batch), with the auxiliary terms if gradients are on. Refuses anything but one sum. Those
/// terms are sums over targets, so for another count they are multiplied by `count_per_target`.
Variable sum_of(const Objective& objective, const data::Batch& batch, const Tensor& count_per_target = {});
/// objective.count(batch), as an fp32 scalar.
Tensor count_of(const Objective& objective, const data::Batch& batch);
/// Those that `model` does not share, with names that none of its own has.
std::vector<NamedParameter> companion_parameters(const Objective& objective, const nn::Module& model);
/// The companions' parameters and then the model's: the order in which a teacher and its student run.
std::vector<NamedParameter> all_parameters(const Objective& objective, const nn::Module& model);
}  // namespace detail

}  // namespace wg::train
