#include <chrono>
#include <utility>

#include <widegrad/apps/train/speed.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::train {

double peak_flops(std::string_view gpu_name) {
  // In TFLOP/s. The first match counts, so a variant comes before its family.
  constexpr std::pair<const char*, double> kPeaks[] = {
      {"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835}, {" H100", 989}, {"H200", 989},
      {" A100-", 312},    {" A100 ", 312},   {" B200", 2250},   {" L40S", 362}};
  for (const auto& [part, teraflops] : kPeaks) {
    if (gpu_name.find(part) != std::string_view::npos) return teraflops * 1e12;
  }
  return 0;
}

std::string profile_table(const std::vector<profile::Entry>& entries, int64_t steps, double seconds) {
  std::string table = fmt::format("{:<28}{:>12}{:>12}{:>8}", "kernel", "calls/step", "ms/step", "share");
  const auto add_row = [&](std::string_view name, const std::string& calls, double time) {
    table += fmt::format("\n{:<28}{:>12}{:>12.3f}{:>7.1f}%", name, calls, 1e3 * time / double(steps),
                         100 * time / seconds);
  };
  double rest = seconds;
  for (const profile::Entry& entry : entries) {
    add_row(entry.name, fmt::format("{:.4g}", double(entry.calls) / double(steps)), entry.seconds);
    rest -= entry.seconds;
  }
  add_row("outside kernels", "", rest);
  add_row("total", "", seconds);
  return table;
}

void StepProfiler::run(const std::function<void()>& step, bool last) {
  if (!on_ || !(std::exchange(warm_, true) || last)) return step();
  profile::set_enabled(true);
  const wg::detail::ScopeExit unprofiled([] { profile::set_enabled(false); });
  const auto began = std::chrono::steady_clock::now();
  step();
  seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  ++steps_;
}

void StepProfiler::log() const {
  if (steps_ == 0) return;
  logging::info("time per kernel, over {}:\n{}", format_count(steps_, "step"),
                profile_table(profile::take(), steps_, seconds_));
}

}  // namespace wg::train
