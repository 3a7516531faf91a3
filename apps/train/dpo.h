// Direct preference optimization (Rafailov et al., 2023).
#pragma once

#include <widegrad/apps/train/objective.h>

namespace wg::train {

/// The mean over pairs of -log sigmoid(beta * margin). The margin is how much more the model has raised the
/// log-probability of the chosen answer than that of the rejected one, from the reference's. It logs
/// "margin", and as "accuracy" the share of margins above 0.
///
/// The rows are those of data::Preferences::pairs. Without a `reference`, the model needs LoRA, and its base
/// is the reference. Both outlive the objective.
Objective dpo_objective(nn::LanguageModel& model, nn::LanguageModel* reference = nullptr, float beta = 0.1F);

}  // namespace wg::train
