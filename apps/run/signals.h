// Turns dist::stop_signals() into a request to stop.
#pragma once

#include <string_view>

#include <widegrad/core/scope.h>

namespace wg::train {

/// Catches the signals while any instance exists. A repeated signal means no more than the first,
/// because a rank gets one from its terminal and one from its launcher.
class StopSignals : wg::detail::Scoped {
 public:
  /// The first signal prints the oldest instance's `notice`, which is a literal.
  explicit StopSignals(std::string_view notice = "\nsaving and stopping at the next step\n");
  ~StopSignals();

  /// Whether one has arrived since the oldest instance was made.
  static bool received();
};

}  // namespace wg::train
