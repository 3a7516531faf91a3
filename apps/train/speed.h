// What a run's speed is measured against, and where its time went.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <widegrad/core/profile.h>

namespace wg::train {

/// The vendor's figure for dense 16-bit FLOP/s with fp32 sums, by the GPU's name; 0 for one that is not
/// listed.
double peak_flops(std::string_view gpu_name);

/// A table of time per kernel, for `steps` steps that took `seconds` in all.
std::string profile_table(const std::vector<profile::Entry>& entries, int64_t steps, double seconds);

/// Profiles a run's steps, if it is on.
class StepProfiler {
 public:
  explicit StepProfiler(bool on) : on_(on) {}

  /// Calls `step`. The first pays for plans and fresh memory, so it counts only if it is also the last.
  void run(const std::function<void()>& step, bool last);
  /// Logs the table, if any step was profiled.
  void log() const;

 private:
  bool on_, warm_ = false;
  int64_t steps_ = 0;
  double seconds_ = 0;
};

}  // namespace wg::train
