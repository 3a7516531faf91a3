#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include <widegrad/apps/tools/report/chart.h>
#include <widegrad/apps/tools/report/html.h>
#include <widegrad/apps/tools/report/runs.h>
#include <widegrad/core/error.h>
#include <widegrad/core/format.h>

namespace wg::report {
namespace {

using train::StepMetrics;

struct MetricPlot {
  std::string title;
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

/// A chart for each name that any run has logged, with that of validation next to it.
std::string named_metric_cards(const std::vector<Run>& runs) {
  std::set<std::string> names;
  for (const Run& run : runs) {
    for (const StepMetrics& step : run.metrics) {
      for (const auto& [key, value] : step.named) names.insert(key.substr(key.starts_with("val_") ? 4 : 0));
    }
  }
  std::string cards;
  for (const std::string& name : names) {
    for (const std::string& key : {name, "val_" + name}) {
      const auto read = [&](const StepMetrics& step) {
        return step.named.contains(key) ? std::optional(step.named.at(key)) : std::nullopt;
      };
      cards += metric_card({key, read, key == name}, runs);
    }
  }
  return cards;
}

/// A column for each run, and a row for each fact in which they differ.
Table differing_settings(const std::vector<Cell>& header, const std::vector<train::Manifest>& manifests) {
  Table table = {header};
  for (const auto& [title, section] : train::kManifestSections) {
    train::Facts all;
    for (const train::Manifest& manifest : manifests)
      all.insert((manifest.*section).begin(), (manifest.*section).end());
    for (const auto& fact : all) {
      std::vector<Cell> row = {{fmt::format("{}: {}", title, fact.first)}};
      bool differs = false;
      for (const train::Manifest& manifest : manifests) {
        const auto found = (manifest.*section).find(fact.first);
        const bool absent = found == (manifest.*section).end();
        differs = differs || absent || found->second != fact.second;
        row.push_back({absent ? "not recorded" : found->second});
      }
      if (differs) table.push_back(row);
    }
  }
  return table;
}

/// Empty for a single run.
std::string settings_card(const std::vector<Run>& runs) {
  if (runs.size() < 2) return {};
  std::vector<Cell> header = {{"setting"}};
  std::vector<train::Manifest> manifests;
  std::string caption;
  for (const Run& run : runs) {
    if (run.manifest) {
      header.push_back({run.name});
      manifests.push_back(*run.manifest);
    } else {
      caption += fmt::format(" {} has no checkpoint to take them from.", run.name);
    }
  }
  const Table table = differing_settings(header, manifests);
  if (table.size() > 1)
    return card("Settings that differ", "As of each run's newest checkpoint." + caption, to_html(table),
                true);
  return card("Settings that differ", (manifests.size() > 1 ? "None." : "Unknown.") + caption, "", true);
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
  std::string cards = card("Summary", "", to_html(summary), true) + settings_card(runs);
  for (const MetricPlot& plot : kMetricPlots) cards += metric_card(plot, runs);
  cards += named_metric_cards(runs);
  for (const Run& run : runs) {
    if (run.sample) cards += card("Sample from " + run.name, "", "<pre>\n" + escape(*run.sample) + "</pre>");
  }
  return page("Widegrad runs", format_count(std::ssize(runs), "run"), cards);
}

}  // namespace wg::report
