// The page that compares training runs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <widegrad/apps/run/manifest.h>
#include <widegrad/apps/run/metrics.h>

namespace wg::report {

struct Run {
  std::string name;
  std::vector<train::StepMetrics> metrics;
  std::optional<std::string> sample;        ///< Text that its model wrote.
  std::optional<train::Manifest> manifest;  ///< Of its newest checkpoint.
};

/// For each folder, as few of its last names as tell it from the others.
std::vector<std::string> run_names(const std::vector<std::filesystem::path>& folders);

/// Whether the loss, before or after the update of steps[index], is well above where it began. What such
/// steps measured does not set a chart's scale.
bool is_blown_up(const std::vector<train::StepMetrics>& steps, size_t index);

/// Of a path among the settings, it shows only the last name.
std::string runs_page(const std::vector<Run>& runs);
bool is_runs_page(std::string_view text);

}  // namespace wg::report
