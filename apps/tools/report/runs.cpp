#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include <widegrad/apps/tools/report/chart.h>
#include <widegrad/apps/tools/report/html.h>
#include <widegrad/apps/tools/report/runs.h>
#include <widegrad/core/error.h>
#include <widegrad/core/format.h>
#include <widegrad/core/text.h>

namespace wg::report {
namespace {

using train::StepMetrics;

constexpr const char* kRunsTitle = "Widegrad runs";

struct MetricPlot {
  std::string title;
  std::function<std::optional<double>(const StepMetrics&)> read;
  bool noisy;
  Scale scale = Scale::linear;
  std::optional<double> StepMetrics::*before = nullptr;  ///< Its value before the first step.
};

const MetricPlot kMetricPlots[] = {
    {"Training loss", &StepMetrics::loss, true},
    {"Validation loss", &StepMetrics::val_loss, false, Scale::linear, &StepMetrics::initial_val_loss},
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
    if (!value) return Cell{"none"};
    return Cell{std::abs(*value) < 1e4 ? fmt::format("{:.4f}", *value) : fmt::format("{:.3g}", *value)};
  };
  return {{printable(run.name)},
          {format_count(run.metrics.empty() ? 0 : run.metrics.back().step)},
          loss(run.metrics.empty() ? std::nullopt : std::optional(run.metrics.back().loss)),
          loss(last_val),
          loss(best_val),
          {speeds.empty() ? "none" : format_count(std::llround(speeds[speeds.size() / 2]))},
          {format_count(skipped)}};
}

/// It ends blown up, or was so for a tenth of its steps.
bool has_failed(const std::vector<StepMetrics>& steps) {
  size_t count = 0;
  for (size_t i = 0; i < steps.size(); ++i) count += is_blown_up(steps, i) ? 1 : 0;
  return count > 0 && (10 * count > steps.size() || is_blown_up(steps, steps.size() - 1));
}

/// Empty when no run has that metric.
std::string metric_card(const MetricPlot& plot, const std::vector<Run>& runs) {
  size_t longest = 0;
  std::vector<double> ordinary, before_failing;
  Chart chart{{"step"}, {plot.title, plot.scale}};
  for (const Run& run : runs) {
    Series& series = chart.series.emplace_back(Series{printable(run.name)});
    const bool failed = has_failed(run.metrics);
    if (plot.before != nullptr && !run.metrics.empty() && run.metrics[0].*plot.before) {
      series.points.push_back({0, (run.metrics[0].*plot.before).value_or(0)});
      ordinary.push_back(series.points[0].y);
    }
    for (size_t i = 0; i < run.metrics.size(); ++i) {
      const std::optional<double> value = plot.read(run.metrics[i]);
      if (!value) continue;
      series.points.push_back({static_cast<double>(run.metrics[i].step), *value});
      if (!is_blown_up(run.metrics, i)) (failed ? before_failing : ordinary).push_back(*value);
    }
    longest = std::max(longest, series.points.size());
  }
  if (longest == 0) return {};
  const size_t window = plot.noisy ? longest / 100 : 0;
  // A run that failed may have been far above the others from its start, as in its learning rate.
  const double top = ordinary.empty() ? INFINITY : std::ranges::max(ordinary);
  std::ranges::copy_if(before_failing, std::back_inserter(ordinary),
                       [&](double value) { return value <= top; });
  std::string caption;
  if (window >= 2) {
    for (Series& series : chart.series) series.points = smoothed(series.points, window);
    caption = fmt::format("Mean of the last {} steps. ", window);
  }
  caption += keep_in_view(chart, ordinary);
  return card(plot.title, caption, to_svg(chart));
}

/// The norm of each numbered block's gradient, early and late in a run. Empty without diagnostics.
std::string block_norms_card(const Run& run) {
  Chart chart{{"block"}, {"gradient norm", Scale::log10}};
  for (const size_t i : std::set<size_t>{0, run.metrics.size() / 2, run.metrics.size() - 1}) {
    if (i >= run.metrics.size()) continue;
    Series series{fmt::format("step {}", run.metrics[i].step)};
    for (const auto& [key, norm] : run.metrics[i].named) {
      const size_t digits = key.find_last_not_of("0123456789") + 1;
      if (key.starts_with(train::kBlockNormStart) && digits < key.size())
        series.points.push_back({std::strtod(key.c_str() + digits, nullptr), norm});
    }
    std::ranges::sort(series.points, {}, &Point::x);
    if (!series.points.empty()) chart.series.push_back(series);
  }
  return chart.series.empty() ? "" : card("Gradient norm by block", printable(run.name), to_svg(chart));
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
  for (const Run& run : runs) cards += block_norms_card(run);
  for (const std::string& name : names) {
    if (name.starts_with(train::kBlockNormStart)) continue;
    for (const std::string& key : {name, "val_" + name}) {
      const auto read = [&](const StepMetrics& step) {
        return step.named.contains(key) ? std::optional(step.named.at(key)) : std::nullopt;
      };
      cards += metric_card({key, read, key == name}, runs);
    }
  }
  return cards;
}

/// `text` with only the last name of each path that begins at the root or above the folder that it is from. A
/// path may hold spaces, so it ends at a quote or with the text.
std::string without_folders(std::string text) {
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    const bool begins = at == 0 || std::string_view("\"' [(,=:").find(text[at - 1]) != std::string_view::npos;
    if (!begins || !(rest.starts_with('/') || rest.starts_with("../")) || rest.starts_with("/ ")) continue;
    const std::string_view path = rest.substr(0, rest.find('"'));
    const size_t last = path.rfind('/', path.find_last_not_of('/'));
    if (path != "/") text.replace(at, last, "\u2026");
  }
  return text;
}

/// A column for each run, and a row for each fact in which they differ.
Table differing_settings(const std::vector<Cell>& header, const std::vector<train::Manifest>& manifests) {
  Table table = {header};
  for (const auto& [title, section] : train::kManifestSections) {
    train::Facts all;
    for (const train::Manifest& manifest : manifests)
      all.insert((manifest.*section).begin(), (manifest.*section).end());
    for (const auto& fact : all) {
      std::vector<Cell> row = {{fmt::format("{}: {}", title, without_folders(fact.first))}};
      bool differs = false;
      for (const train::Manifest& manifest : manifests) {
        const auto found = (manifest.*section).find(fact.first);
        const bool absent = found == (manifest.*section).end();
        differs = differs || absent || found->second != fact.second;
        row.push_back({absent ? "not recorded" : without_folders(found->second)});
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
      header.push_back({printable(run.name)});
      manifests.push_back(*run.manifest);
    } else {
      caption += fmt::format(" {} has no checkpoint to take them from.", printable(run.name));
    }
  }
  const Table table = differing_settings(header, manifests);
  if (table.size() > 1)
    return card("Settings that differ", "As of each run's newest checkpoint." + caption,
                to_fitted_html(table), true);
  return card("Settings that differ", (manifests.size() > 1 ? "None." : "Unknown.") + caption, "", true);
}

}  // namespace

std::vector<std::string> run_names(const std::vector<std::filesystem::path>& folders) {
  std::vector<std::string> paths, names;
  paths.reserve(folders.size());
  for (const auto& folder : folders)
    paths.push_back((absolute(folder) / "").lexically_normal().parent_path());
  for (const std::string& path : paths) {
    size_t slash = path.rfind('/');
    const auto is_namesake = [&](const std::string& other) {
      return other != path && other.ends_with(path.substr(slash));
    };
    while (slash > 0 && std::ranges::any_of(paths, is_namesake)) slash = path.rfind('/', slash - 1);
    names.push_back(path.substr(slash + 1));
  }
  return names;
}

bool is_blown_up(const std::vector<StepMetrics>& steps, size_t index) {
  const double limit = steps[0].loss + std::max(0.25 * std::abs(steps[0].loss), 0.5);
  const auto is_above = [&](size_t i) { return i < steps.size() && !(steps[i].loss <= limit); };
  return is_above(index) || is_above(index + 1);
}

bool is_runs_page(std::string_view text) { return is_page(text, kRunsTitle); }

std::string runs_page(const std::vector<Run>& runs) {
  Table summary = {{{"run"},
                    {"steps"},
                    {"last loss"},
                    {"last val_loss"},
                    {"best val_loss"},
                    {"median tokens/s"},
                    {"skipped steps"}}};
  for (const Run& run : runs) summary.push_back(summary_row(run));
  std::string cards = card("Summary", "", to_fitted_html(summary), true);
  for (const MetricPlot& plot : kMetricPlots) cards += metric_card(plot, runs);
  cards += named_metric_cards(runs) + settings_card(runs);
  for (const Run& run : runs) {
    if (run.sample)
      cards += card("Sample from " + printable(run.name), "", "<pre>\n" + escape(*run.sample) + "</pre>");
  }
  return page(kRunsTitle, format_count(std::ssize(runs), "run"), cards);
}

}  // namespace wg::report
