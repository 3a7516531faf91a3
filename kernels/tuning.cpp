#include <atomic>
#include <charconv>
#include <map>
#include <mutex>

#include <widegrad/core/error.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/tuning.h>

namespace wg::kernels {
namespace {

std::atomic<bool> autotune_on = false, plan_checks_on = true;
std::atomic<int> every_fusion_scopes = 0;

std::mutex tuning_mutex;  // guards the two below
std::map<std::string, int> tuned_choices;
std::vector<std::string> noted_fallbacks;

thread_local int fleeting_scopes = 0;

}  // namespace

void set_autotune(bool on) { autotune_on = on; }
bool autotune() { return autotune_on; }
void set_plan_checks(bool on) { plan_checks_on = on; }
bool plan_checks() { return plan_checks_on; }

std::string export_tuning() {
  const std::lock_guard lock(tuning_mutex);
  std::string text;
  for (const auto& [key, choice] : tuned_choices) text += fmt::format("{} {}\n", choice, key);
  return text;
}

void import_tuning(std::string_view text) {
  std::map<std::string, int> choices;
  for (int64_t number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.empty()) continue;
    int choice = -1;
    const char* end = line.data() + line.size();
    const char* rest = std::from_chars(line.data(), end, choice).ptr;
    WG_REQUIRE(choice >= 0 && end - rest > 1 && *rest == ' ',
               "autotuning choices: line {} is not a number followed by a shape; delete the saved choices to "
               "tune again",
               number);
    choices[std::string(rest + 1, end)] = choice;
  }
  for (const auto& [key, choice] : choices) detail::set_tuned_choice(key, choice);
}

std::vector<std::string> plan_fallbacks() {
  const std::lock_guard lock(tuning_mutex);
  return noted_fallbacks;
}

detail::FleetingShapes::FleetingShapes() { ++fleeting_scopes; }
detail::FleetingShapes::~FleetingShapes() { --fleeting_scopes; }
bool detail::FleetingShapes::active() { return fleeting_scopes > 0; }

detail::EveryFusion::EveryFusion() { ++every_fusion_scopes; }
detail::EveryFusion::~EveryFusion() { --every_fusion_scopes; }
bool detail::EveryFusion::active() { return every_fusion_scopes > 0; }

void detail::note_fallback(const std::string& line) {
  logging::warning("{}", line);
  const std::lock_guard lock(tuning_mutex);
  noted_fallbacks.push_back(line);
}

int detail::tuned_choice(const std::string& key) {
  const std::lock_guard lock(tuning_mutex);
  const auto found = tuned_choices.find(key);
  return found == tuned_choices.end() ? -1 : found->second;
}

void detail::set_tuned_choice(const std::string& key, int choice) {
  const std::lock_guard lock(tuning_mutex);
  tuned_choices[key] = choice;
}

}  // namespace wg::kernels
