// The precision study: one model trained under each recipe, and the error of four ways to accumulate
// gradients.
#pragma once

#include <string>
#include <vector>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/jobs/groups.h>
#include <widegrad/apps/run/metrics.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>
#include <widegrad/optim/recipe.h>
#include <widegrad/optim/report.h>

namespace wg::study {

struct Options {
  nn::ModelSpec model;
  std::vector<optim::Recipe> recipes;
  int64_t steps = 1500;
  int64_t batch = 16;
  /// Low enough that many updates are smaller than half a bf16 step, as they are late in a long run.
  double lr = 1e-4;
  int64_t depth = 512;  ///< The most micro-batches to accumulate.
  uint64_t seed = 0;
  Device device;
  /// Makes the model with its first weights. By default they are random.
  std::function<std::unique_ptr<nn::LanguageModel>(const nn::ModelOptions&)> build = {};
  std::optional<nn::LoraConfig> lora = {};  ///< The adapter that `build` gives the model.
  std::vector<train::Group> groups = {};
  std::optional<int64_t> memory = {};  ///< With this, the results say which recipe to use.
};

struct RecipeResult {
  optim::Recipe recipe;
  std::vector<train::StepMetrics> steps;
  double val_loss = 0;
  optim::UpdateQuality quality;                   ///< Over the whole run.
  std::vector<optim::ParameterQuality> by_layer;  ///< The same for each part of the model.
  int64_t planned_bytes = 0;                      ///< All that its training takes on the device.
  double bytes_per_parameter = 0;                 ///< Of weights, gradients and optimizer state.
};

/// Relative errors, in the Euclidean norm, of a gradient summed over `micro_batches`.
struct AccumulationError {
  int64_t micro_batches = 0;
  double bf16 = 0;            ///< Summed in a bf16 gradient.
  double round_then_add = 0;  ///< Each term rounded to bf16, and summed in fp32.
  double direct = 0;          ///< Summed straight into an fp32 gradient.
  double fp8 = 0;             ///< The same from products in fp8.
};

struct Results {
  Options options;
  int64_t parameters = 0, seq_len = 0;
  std::vector<RecipeResult> recipes;
  std::vector<AccumulationError> layer_errors, model_errors;
};

/// Validation losses this close count as the same.
inline constexpr double kSameLoss = 0.02;
/// Infinite for a recipe that diverged.
double loss_behind_best(const Results& results, const RecipeResult& result);

struct Advice {
  std::optional<optim::Recipe> recipe;  ///< None if none fits.
  std::string reason;
};

/// Of the recipes that fit in `memory` and end near the best loss, the one that risks the least.
Advice advise(const Results& results, int64_t memory);

Results run(const data::Dataset& data, const data::Dataset& validation, const Options& options);

/// One linear layer's weight gradient, against fp64 arithmetic on the same bf16 inputs.
std::vector<AccumulationError> layer_accumulation_errors(const Options& options);
/// All gradients of `trained` in bf16, against those of the same weights with fp32 activations, summed in
/// fp64.
std::vector<AccumulationError> model_accumulation_errors(const nn::LanguageModel& trained,
                                                         const data::Dataset& data, const Options& options);

std::string to_text(const Results& results);
std::string to_json(const Results& results);
std::string to_html(const Results& results);
/// Whether `text` begins as the result of to_json() or to_html() does.
bool is_study_json(std::string_view text);
bool is_study_page(std::string_view text);

}  // namespace wg::study
