// Trains the study's model under each recipe.
#include <algorithm>
#include <cmath>

#include <widegrad/apps/jobs/claims.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/run/progress.h>
#include <widegrad/apps/tools/study/parameter_place.h>
#include <widegrad/apps/tools/study/study.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::study {
namespace {

/// The part of a model that a parameter belongs to. Norm gains sit near 1, where bf16 is coarsest, so they
/// are kept apart from the matrices around them.
std::string layer_of(const std::string& parameter) {
  if (parameter.ends_with("bias")) return "biases";
  if (parameter.find("norm.") != std::string::npos) return "norm gains";
  if (parameter.find("embedding") != std::string::npos) return "embeddings";
  const auto [block, part] = ParameterPlace(parameter);
  const std::string layer = part.substr(0, part.find('.'));
  return block.empty() ? layer : layer + " " + block.substr(block.rfind('.') + 1);
}

void add_by_layer(std::vector<optim::ParameterQuality>& layers, const optim::ParameterQuality& parameter) {
  const std::string name = layer_of(parameter.name);
  const auto found = std::ranges::find(layers, name, &optim::ParameterQuality::name);
  (found == layers.end() ? layers.emplace_back(optim::ParameterQuality{name}) : *found).quality +=
      parameter.quality;
}

}  // namespace

Results run(const data::Dataset& data, const data::Dataset& validation, const Options& options) {
  WG_REQUIRE(!options.recipes.empty(), "study: needs at least one recipe");
  Results results{options};
  results.seq_len = data.layout().input_shape[0];
  const int64_t memory = usable_memory(options.device);
  std::vector<train::MemoryPlan> plans;
  for (const optim::Recipe& recipe : options.recipes) {
    const train::MemoryPlan plan = train::measured({.job = {.model = options.model,
                                                            .seq_len = results.seq_len,
                                                            .micro_batch = options.batch,
                                                            .precision = recipe,
                                                            .groups = options.groups},
                                                    .lora = options.lora,
                                                    .device = options.device});
    plans.push_back(plan);
    // The errors of accumulation take five more copies of the model, and on the host five of its gradient in
    // fp64.
    const int64_t needed =
        plan.total() + plan.parameters * 12 + plan.trained * (options.device.is_cpu() ? 58 : 18);
    WG_REQUIRE(needed <= memory,
               "study: {} needs {} of memory, and {} has {}; use a smaller --batch, --seq-len or --model",
               recipe, format_bytes(needed), options.device, format_bytes(memory));
  }
  if (!options.build) train::require_claims({options.model}, train::claims_of(data), options.device);
  train::Progress progress("study", options.steps * std::ssize(options.recipes));
  int64_t steps_done = 0;
  for (const optim::Recipe& recipe : options.recipes) {
    manual_seed(options.seed);
    const nn::ModelOptions how = {.device = options.device};
    const auto owner = options.build ? options.build(how) : options.model.build(how);
    nn::LanguageModel& model = *owner;
    RecipeResult& result = results.recipes.emplace_back(RecipeResult{recipe});
    const train::MemoryPlan& plan = plans[results.recipes.size() - 1];
    result.planned_bytes = plan.total();
    result.bytes_per_parameter =
        options.lora || !options.groups.empty()
            ? std::round(100 * double(plan.state.total()) / double(plan.parameters)) / 100
            : optim::bytes_per_parameter(recipe);
    std::optional<train::Trainer> trainer;

    train::Options training{
        .schedule = {.lr = options.lr, .steps = options.steps, .warmup = options.steps / 30},
        .batch = options.batch,
        .rule = optim::adamw({.beta2 = 0.95}),
        .optimizer = {.recipe = recipe,
                      .weight_decay = 0.1,
                      .clip = 1,
                      .groups = train::apply_groups({.groups = options.groups}, model),
                      .diagnostics = true},
        .seed = options.seed,
        .val_examples = 2048,
        .verbose = false};
    training.on_step = [&](const train::StepMetrics& step) {
      result.steps.push_back(step);
      for (const optim::ParameterQuality& parameter : trainer->optimizer().diagnostics()) {
        result.quality += parameter.quality;
        add_by_layer(result.by_layer, parameter);
      }
      progress.update(++steps_done, fmt::format("{}, loss {:.3f}", recipe, step.loss));
    };
    trainer.emplace(model, train::token_loss(model), data, &validation, training);
    try {
      result.val_loss = trainer->run().value_or(train::StepMetrics()).val_loss.value_or(NAN);
    } catch (const optim::Diverged&) {
      logging::warning("{} diverged, so it has no validation loss", recipe);
      result.val_loss = NAN;
    }

    if (results.recipes.size() == 1) {
      results.parameters = model.parameter_count();
      results.model_errors = model_accumulation_errors(model, data, options);
    }
  }
  results.layer_errors = layer_accumulation_errors(options);
  return results;
}

}  // namespace wg::study
