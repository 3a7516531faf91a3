// The study's results as a table, as JSON and as a page.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include <widegrad/apps/tools/report/chart.h>
#include <widegrad/apps/tools/report/html.h>
#include <widegrad/apps/tools/report/runs.h>
#include <widegrad/apps/tools/study/study.h>
#include <widegrad/core/format.h>
#include <widegrad/core/json.h>

namespace wg::study {
namespace {

using report::Chart;
using report::Scale;
using report::share_cell;
using report::Table;

constexpr const char* kStudyTitle = "What gradient and weight dtypes do";

/// Stochastic rounding makes up for the updates that it drops.
report::Cell lost_cell(const RecipeResult& result, const optim::UpdateQuality& quality) {
  return share_cell(quality.lost_updates(),
                    result.recipe.rounding == optim::Rounding::nearest && quality.descent_quality() < 0.95);
}

Table recipe_table(const Results& results) {
  const RecipeResult& first = results.recipes[0];
  Table table = {{{"recipe"},
                  {"params"},
                  {"grads"},
                  {"master"},
                  {"moments"},
                  {"bytes/param"},
                  {"val loss"},
                  {fmt::format("vs {}", first.recipe)},
                  {"lost updates"},
                  {"descent quality"}}};
  for (const RecipeResult& result : results.recipes) {
    const optim::Recipe& recipe = result.recipe;
    // Adding zero drops the sign of a difference that rounds to nothing.
    const double behind = std::round(1e4 * (result.val_loss - first.val_loss)) / 1e4 + 0.0;
    table.push_back(
        {{to_string(recipe)},
         {to_string(recipe.param_dtype)},
         {to_string(recipe.grad_dtype)},
         {optim::to_string(recipe.master)},
         {to_string(recipe.moment_dtype)},
         {fmt::format("{:g}", result.bytes_per_parameter)},
         {fmt::format("{:.4f}", result.val_loss)},
         {fmt::format("{:+.4f}", behind), behind > kSameLoss ? std::max(behind, 0.2) : 0},
         lost_cell(result, result.quality),
         {fmt::format("{:.3f}", std::round(1e3 * result.quality.descent_quality()) / 1e3 + 0.0)}});
  }
  return table;
}

Table lost_by_layer_table(const Results& results) {
  Table table = {{{"layer"}}};
  for (const RecipeResult& result : results.recipes) table[0].push_back({to_string(result.recipe)});
  for (const auto& row : results.recipes[0].by_layer) {
    table.push_back({{row.name}});
    for (const RecipeResult& result : results.recipes) {
      const auto layer = std::ranges::find(result.by_layer, row.name, &optim::ParameterQuality::name);
      table.back().push_back(layer == result.by_layer.end() ? report::Cell()
                                                            : lost_cell(result, layer->quality));
    }
  }
  return table;
}

Table error_table(const char* title, const std::vector<AccumulationError>& errors) {
  Table table = {{{title}, {"bf16 sum"}, {"round, then add"}, {"direct fp32"}, {"from fp8"}}};
  for (const AccumulationError& error : errors) {
    table.push_back(
        {{fmt::format("{} micro-batch{}", error.micro_batches, error.micro_batches == 1 ? "" : "es")}});
    for (const double value : {error.bf16, error.round_then_add, error.direct, error.fp8}) {
      table.back().push_back({fmt::format("{:.1e}", value)});
    }
  }
  return table;
}

std::string error_chart(const std::vector<AccumulationError>& errors) {
  Chart chart{{"micro-batches summed", Scale::log2},
              {"relative error", Scale::log10},
              {{"bf16 sum"}, {"round to bf16, add in fp32"}, {"direct fp32"}, {"fp8 products into fp32"}}};
  for (const AccumulationError& error : errors) {
    const auto x = static_cast<double>(error.micro_batches);
    chart.series[0].points.push_back({x, error.bf16});
    chart.series[1].points.push_back({x, error.round_then_add});
    chart.series[2].points.push_back({x, error.direct});
    chart.series[3].points.push_back({x, error.fp8});
  }
  return to_svg(chart);
}

Json errors_json(const std::vector<AccumulationError>& errors) {
  std::vector<Json> rows;
  rows.reserve(errors.size());
  for (const auto& [count, bf16, round_then_add, direct, fp8] : errors) {
    rows.push_back(Json::object({{"micro_batches", count},
                                 {"bf16", bf16},
                                 {"round_then_add", round_then_add},
                                 {"direct", direct},
                                 {"fp8", fp8}}));
  }
  return rows;
}

}  // namespace

std::string to_text(const Results& results) {
  return report::to_text(recipe_table(results)) + "\n" +
         report::to_text(error_table("gradient error, one layer", results.layer_errors)) + "\n" +
         report::to_text(error_table("gradient error, whole model", results.model_errors)) +
         (results.options.memory ? "\n" + advise(results, *results.options.memory).reason + "\n" : "");
}

std::string to_json(const Results& results) {
  Json::Members recipes;
  for (const RecipeResult& result : results.recipes) {
    Json::Members layers;
    for (const auto& [name, quality] : result.by_layer) layers.emplace_back(name, quality.lost_updates());
    recipes.emplace_back(to_string(result.recipe),
                         Json::object({{"val_loss", result.val_loss},
                                       {"bytes_per_parameter", result.bytes_per_parameter},
                                       {"planned_bytes", result.planned_bytes},
                                       {"lost_updates", result.quality.lost_updates()},
                                       {"descent_quality", result.quality.descent_quality()},
                                       {"lost_updates_by_layer", Json::object(layers)}}));
  }
  const Json accumulation = Json::object(
      {{"layer", errors_json(results.layer_errors)}, {"model", errors_json(results.model_errors)}});
  Json::Members members = {{"steps", results.options.steps},
                           {"lr", results.options.lr},
                           {"recipes", Json::object(recipes)},
                           {"accumulation", accumulation}};
  if (results.options.memory) {
    const auto [recipe, reason] = advise(results, *results.options.memory);
    members.emplace_back(
        "advice", Json::object({{"recipe", recipe ? Json(to_string(*recipe)) : Json()}, {"reason", reason}}));
  }
  return Json::object(members).line() + "\n";
}

bool is_study_json(std::string_view text) {
  int end = 0;
  std::sscanf(
      std::string(text).c_str(),
      R"({"steps": %*[0-9], "lr": %*[^,], "recipes": {"%*[^"]": {"val_loss": %*[^,], "bytes_per_parameter"%n)",
      &end);
  return end > 0;
}

bool is_study_page(std::string_view text) { return report::is_page(text, kStudyTitle); }

std::string to_html(const Results& results) {
  const Options& options = results.options;
  const auto window = static_cast<size_t>(std::max<int64_t>(options.steps / 50, 1));
  Chart curves{{"step"}, {"training loss"}}, cost{{"bytes per parameter"}, {"validation loss"}, {}, true};
  std::vector<double> ordinary, ordinary_ends;
  for (const RecipeResult& result : results.recipes) {
    std::vector<report::Point> losses;
    losses.reserve(result.steps.size());
    for (const train::StepMetrics& step : result.steps) {
      if (!report::is_blown_up(result.steps, losses.size())) ordinary.push_back(step.loss);
      losses.push_back({static_cast<double>(step.step), step.loss});
    }
    if (!losses.empty() && !report::is_blown_up(result.steps, losses.size() - 1))
      ordinary_ends.push_back(result.val_loss);
    curves.series.push_back({to_string(result.recipe), report::smoothed(losses, window)});
    cost.series.push_back({to_string(result.recipe), {{result.bytes_per_parameter, result.val_loss}}});
  }
  const std::string off_curves = keep_in_view(curves, ordinary), off_cost = keep_in_view(cost, ordinary_ends);
  using report::card;
  const std::string cards =
      (options.memory ? card("Which to use", advise(results, *options.memory).reason, "", true) : "") +
      card("Recipes",
           "An update is lost when rounding leaves a weight as it was. Descent quality is the applied update "
           "projected on the intended one: 1 means that all of it arrives, at least on average.",
           report::to_html(recipe_table(results)), true) +
      card("Loss curves",
           fmt::format("{}{}Recipes that train alike share a line.", off_curves,
                       window > 1 ? fmt::format("Mean of the last {} steps. ", window) : ""),
           to_svg(curves)) +
      card("Loss against memory",
           off_cost + "Weights, gradients and AdamW state on one rank. Lower left is better.", to_svg(cost)) +
      card("Lost updates by layer",
           "Over the whole run. Stochastic rounding drops most small updates too, and makes up for them with "
           "rare large ones. Orange marks losses that nothing makes up for.",
           report::to_map_html(lost_by_layer_table(results)), true) +
      card("Gradient error of one layer",
           "A linear layer's weight gradient, against fp64 arithmetic on the same bf16 inputs.",
           error_chart(results.layer_errors)) +
      card("Gradient error of the whole model",
           "Against the same weights run with fp32 activations, so bf16 activations set a floor.",
           error_chart(results.model_errors));
  return report::page(
      kStudyTitle,
      fmt::format("A model of {} parameters ({}), trained from one seed under each recipe: {} of {} of "
                  "{}, peak learning rate {:g}, on {}.",
                  format_count(results.parameters), describe(options.model),
                  format_count(options.steps, "step"), format_count(options.batch, "sequence"),
                  format_count(results.seq_len, "token"), options.lr, device_info(options.device).name),
      cards);
}

}  // namespace wg::study
