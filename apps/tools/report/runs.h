// The page that compares training runs.
#pragma once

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

std::string runs_page(const std::vector<Run>& runs);

}  // namespace wg::report
