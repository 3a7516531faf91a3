#include <algorithm>
#include <cmath>
#include <fstream>

#include <widegrad/apps/run/metrics.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>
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
    {"initial_val_loss", &StepMetrics::initial_val_loss},
    {"loss_scale", &StepMetrics::loss_scale},
    {"lost_updates", &StepMetrics::lost_updates},
    {"descent_quality", &StepMetrics::descent_quality},
    {"mfu", &StepMetrics::mfu}};

bool is_built_in_metric(const std::string& key) {
  const auto is_key = [&](const auto& field) { return field.first == key; };
  return key == "step" || key == "skipped" || std::ranges::any_of(kPlainMetrics, is_key) ||
         std::ranges::any_of(kOptionalMetrics, is_key);
}

}  // namespace

StepMetrics parse_metrics(std::string_view text, const std::string& source) {
  const Json line = Json::parse(text, source);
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
  for (const auto& [key, value] : members) {
    // Other programs may have added keys of any type.
    const bool numeric = value.is_null() || value.dump().find_first_of("-0123456789") == 0;
    if (numeric && !is_built_in_metric(key)) metrics.named[key] = line.get<double>(key, NAN);
  }
  return metrics;
}

void require_metric_name(const std::string& name) {
  WG_REQUIRE(!name.empty() && printable(name) == name,
             "log_metric: a name has to be one line of UTF-8, got '{}'", excerpt(name));
  WG_REQUIRE(!is_built_in_metric(name), "log_metric: the trainer logs '{}' itself; choose another name",
             name);
  WG_REQUIRE(!name.starts_with("val_"),
             "log_metric: '{}' begins with val_, which marks validation's values; choose another name", name);
}

std::string json_number(double value) { return Json(value).dump(); }

std::vector<std::pair<std::string, double>> named_values(const StepMetrics& metrics) {
  std::vector<std::pair<std::string, double>> values;
  for (const auto& [key, field] : kPlainMetrics) values.emplace_back(key, metrics.*field);
  for (const auto& [key, field] : kOptionalMetrics) {
    if (const auto& value = metrics.*field) values.emplace_back(key, *value);
  }
  values.insert(values.end(), metrics.named.begin(), metrics.named.end());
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
    steps.push_back(parse_metrics(line, fmt::format("{}, line {}", file.string(), number)));
  }
  return steps;
}

std::map<int64_t, double> validation_losses(const std::filesystem::path& run) {
  std::map<int64_t, double> losses;
  std::ifstream file(run / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) {
    if (line.find(R"("val_loss")") == std::string::npos) continue;
    try {
      const StepMetrics metrics = parse_metrics(line, "metrics.jsonl");
      if (std::isfinite(metrics.val_loss.value_or(NAN))) losses[metrics.step] = metrics.val_loss.value();
    } catch (const InputError& error) {
      logging::debug("{}", error.what());
    }
  }
  return losses;
}

}  // namespace wg::train
