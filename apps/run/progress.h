// Progress on standard error: a bar with an ETA on a terminal, and an occasional plain line anywhere else.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include <widegrad/core/scope.h>

namespace wg::train {

/// Log lines appear above the bar. Where several bars exist, only the oldest shows.
class Progress : wg::detail::Scoped {
 public:
  enum class Unit { count, bytes };

  /// `done` is the work that was finished before now, which the ETA leaves out.
  Progress(std::string label, int64_t total, int64_t done = 0, Unit unit = Unit::count);
  ~Progress();

  /// Cheap enough to call for every item. `note` follows the count, as in "loss 2.31".
  void update(int64_t done, std::string_view note = {});

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  int64_t total_, first_;
  Unit unit_;
  bool active_, terminal_, shown_ = false;
  Clock::time_point start_ = Clock::now(), last_ = start_;
};

}  // namespace wg::train
