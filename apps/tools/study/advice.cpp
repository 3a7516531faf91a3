// Chooses a recipe from a study's results.
#include <algorithm>
#include <cmath>

#include <widegrad/apps/tools/study/study.h>
#include <widegrad/core/format.h>

namespace wg::study {

double loss_behind_best(const Results& results, const RecipeResult& result) {
  double best = INFINITY;
  for (const RecipeResult& each : results.recipes) best = std::fmin(best, each.val_loss);
  return std::isfinite(result.val_loss) ? result.val_loss - best : INFINITY;
}

Advice advise(const Results& results, int64_t memory) {
  const auto behind = [&](const RecipeResult& result) { return loss_behind_best(results, result); };
  // A short run does not show what a narrow gradient or a noisy product costs a long one, so those come last.
  const auto rank = [&](const RecipeResult& result) {
    const optim::Recipe& recipe = result.recipe;
    return std::tuple(result.planned_bytes > memory, behind(result) > kSameLoss ? behind(result) : 0,
                      result.quality.descent_quality() < 0.95, recipe != optim::Recipe(),
                      recipe.grad_dtype != DType::fp32, recipe.products == optim::Products::fp8,
                      recipe.param_dtype == DType::fp32, recipe.rounding == optim::Rounding::stochastic,
                      result.planned_bytes);
  };
  const RecipeResult& choice = *std::ranges::min_element(results.recipes, {}, rank);
  if (choice.planned_bytes > memory) {
    const RecipeResult& least = *std::ranges::min_element(results.recipes, {}, &RecipeResult::planned_bytes);
    return {{},
            fmt::format("No recipe fits in {}: the least is {} for {}. `widegrad plan --memory` names other "
                        "flags that help.",
                        format_bytes(memory), format_bytes(least.planned_bytes), least.recipe)};
  }
  std::string reason =
      fmt::format("Use {}: it takes {} of the {}, and ends {:.4f} behind the best loss.", choice.recipe,
                  format_bytes(choice.planned_bytes), format_bytes(memory), behind(choice));
  if (behind(choice) > kSameLoss) {
    reason += " That is far, and no recipe that fits does better.";
  } else if (choice.recipe.grad_dtype == DType::fp32 &&
             std::ranges::none_of(results.options.groups,
                                  [](const train::Group& group) { return group.grad_dtype.has_value(); })) {
    reason += " Its gradients are fp32, so it also holds with many micro-batches or ranks.";
  }
  for (const RecipeResult& other : results.recipes) {
    if (other.recipe == optim::Recipe() && other.planned_bytes > memory)
      reason += fmt::format(" The default, {}, needs {}.", other.recipe, format_bytes(other.planned_bytes));
    if (other.planned_bytes < choice.planned_bytes && behind(other) > behind(choice) + kSameLoss)
      reason += fmt::format(" {} is smaller, and ends {:.2f} behind.", other.recipe, behind(other));
  }
  return {choice.recipe, reason};
}

}  // namespace wg::study
