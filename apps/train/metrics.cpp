
#include <cmath>

#include <widegrad/apps/train/metrics.h>
#include <widegrad/core/json.h>
#include <widegrad/core/text.h>

namespace wg::train {
namespace {

constexpr std::pair<const char*, double StepMetrics::*> kPlainMetrics[] = {
    {"loss", &StepMetrics::loss},
    {"grad_norm", &StepMetrics::grad_norm},
    {"lr", &StepMetrics::lr},
    {"tokens_per_s", &StepMetrics::tokens_per_s}};

constexpr std::pair<const char*, std::optional<double> StepMetrics::*> kOptionalMetrics[] = {
    {"val_loss", &StepMetrics::val_loss},
    {"loss_scale", &StepMetrics::loss_scale},
    {"lost_updates", &StepMetrics::lost_updates},
    {"descent_quality", &StepMetrics::descent_quality},
    {"mfu", &StepMetrics::mfu}};

StepMetrics parse_metrics_line(const Json& line) {
  StepMetrics metrics{.step = line.get<int64_t>("step"), .skipped = line.get("skipped", false)};
  const Json::Members members = line.members();
  const std::map<std::string, Json> values(members.begin(), members.end());
  const auto read = [&](const auto& fields) {
    for (const auto& [key, field] : fields) {
      if (values.contains(key)) metrics.*field = line.get<double>(key, NAN);
    }
  };
  read(kPlainMetrics);
  read(kOptionalMetrics);
  return metrics;
}

}  // namespace

std::string json_number(double value) { return Json(value).dump(); }

std::vector<std::pair<std::string, double>> named_values(const StepMetrics& metrics) {
  std::vector<std::pair<std::string, double>> values;
  for (const auto& [key, field] : kPlainMetrics) values.emplace_back(key, metrics.*field);
  for (const auto& [key, field] : kOptionalMetrics) {
    if (const auto& value = metrics.*field) values.emplace_back(key, *value);
  }
  return values;
}

std::string to_json(const StepMetrics& metrics) {
  Json::Members members = {{"step", metrics.step}};
  for (const auto& [key, value] : named_values(metrics)) members.emplace_back(key, value);
  members.emplace_back("skipped", metrics.skipped);
  return Json::object(members).line();
}

std::vector<StepMetrics> read_metrics(const std::filesystem::path& path) {
  const auto file = std::filesystem::is_directory(path) ? path / "metrics.jsonl" : path;
  const std::string text = read_text(file);
  std::string_view rest = text;
  std::vector<StepMetrics> steps;
  for (int64_t number = 1; !rest.empty(); ++number) {
    const size_t end = rest.find('\n');
    std::string_view line = rest.substr(0, end);
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    line = line.substr(0, line.find_last_not_of(" \t\r") + 1);
    if (line.empty() || (end == std::string_view::npos && !line.ends_with('}'))) continue;
    steps.push_back(parse_metrics_line(Json::parse(line, fmt::format("{}, line {}", file.string(), number))));
  }
  return steps;
}

}  // namespace wg::train
