#include <algorithm>
#include <cmath>
#include <functional>

#include <widegrad/apps/report/chart.h>
#include <widegrad/apps/report/html.h>
#include <widegrad/apps/report/runs.h>
#include <widegrad/core/error.h>
#include <widegrad/core/format.h>

namespace wg::report {
namespace {

using train::StepMetrics;

struct MetricPlot {
  const char* title;
  std::function<std::optional<double>(const StepMetrics&)> read;
  bool noisy;
  Scale scale = Scale::linear;
};

const MetricPlot kMetricPlots[] = {
    {"Training loss", &StepMetrics::loss, true},
    {"Validation loss", &StepMetrics::val_loss, false},
    {"Gradient norm", &StepMetrics::grad_norm, false, Scale::log10},
    {"Learning rate", &StepMetrics::lr, false},
    {"Tokens per second", &StepMetrics::tokens_per_s, true},
    {"Share of updates lost", &StepMetrics::lost_updates, true},
    {"Loss scale", &StepMetrics::loss_scale, false, Scale::log2},
};

std::vector<Cell> summary_row(const Run& run) {
  std::optional<double> last_val, best_val;
  std::vector<double> speeds;
  int64_t skipped = 0;
  for (const StepMetrics& step : run.metrics) {
    if (step.val_loss) last_val = step.val_loss;
    if (step.val_loss) best_val = std::fmin(best_val.value_or(INFINITY), *step.val_loss);
    if (step.tokens_per_s >= 0 && step.tokens_per_s < 1e18) speeds.push_back(step.tokens_per_s);
    skipped += step.skipped ? 1 : 0;
  }
  std::sort(speeds.begin(), speeds.end());
  const auto loss = [](std::optional<double> value) {
    return Cell{value ? fmt::format("{:.4f}", *value) : "none"};
  };
  return {{run.name},
          {format_count(run.metrics.empty() ? 0 : run.metrics.back().step)},
          loss(run.metrics.empty() ? std::nullopt : std::optional(run.metrics.back().loss)),
          loss(last_val),
          loss(best_val),
          {speeds.empty() ? "none" : format_count(std::llround(speeds[speeds.size() / 2]))},
          {format_count(skipped)}};
}

/// Empty when no run has that metric.
std::string metric_card(const MetricPlot& plot, const std::vector<Run>& runs) {
  size_t longest = 0;
  Chart chart{{"step"}, {plot.title, plot.scale}};
  for (const Run& run : runs) {
    Series& series = chart.series.emplace_back(Series{run.name});
    for (const StepMetrics& step : run.metrics) {
      if (const auto value = plot.read(step))
        series.points.push_back({static_cast<double>(step.step), *value});
    }
    longest = std::max(longest, series.points.size());
  }
  if (longest == 0) return {};
  const size_t window = plot.noisy ? longest / 100 : 0;
  if (window < 2) return card(plot.title, "", to_svg(chart));
  for (Series& series : chart.series) series.points = smoothed(series.points, window);
  return card(plot.title, fmt::format("Mean of the last {} steps.", window), to_svg(chart));
}

}  // namespace

std::string runs_page(const std::vector<Run>& runs) {
  Table summary = {{{"run"},
                    {"steps"},
                    {"last loss"},
                    {"last validation loss"},
                    {"best validation loss"},
                    {"median tokens/s"},
                    {"skipped steps"}}};
  for (const Run& run : runs) summary.push_back(summary_row(run));
  std::string cards = card("Summary", "", to_html(summary), true);
  for (const MetricPlot& plot : kMetricPlots) cards += metric_card(plot, runs);
  for (const Run& run : runs) {
    if (run.sample) cards += card("Sample from " + run.name, "", "<pre>\n" + escape(*run.sample) + "</pre>");
  }
  return page("Widegrad runs", format_count(std::ssize(runs), "run"), cards);
}

}  // namespace wg::report
