// How the CUDA backend settles on a plan for each shape of GEMM and attention. These settings are per
// process, and do nothing on the CPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <widegrad/core/scope.h>

namespace wg::kernels {

/// With this on, the first use of each GEMM shape times cuBLASLt's algorithms, and any kernel that has an
/// activation in the product's epilogue against the two apart. Timings vary, and with them the order
/// of sums: a run repeats bit for bit only with the same choices. Off by default.
void set_autotune(bool on);
bool autotune();

/// The choices made or imported so far, as lines of text.
std::string export_tuning();
/// Lets autotuning adopt exported choices in place of timing again. Call it before the first step. A choice
/// names its GPU and library version, and is unused on any other. Refuses text that it cannot read.
void import_tuning(std::string_view text);

/// With this on, which is the default, each plan is compared with a reference when it is first built. That
/// waits for the device, once per shape.
void set_plan_checks(bool on);
bool plan_checks();

/// One line for each plan that failed its check or its run, and each product that cuBLASLt refused. Each was
/// logged as a warning and replaced by a slower way to the right result.
std::vector<std::string> plan_fallbacks();

namespace detail {
/// While one exists, this thread's shapes are not expected to recur, so attention builds no plans for them.
class [[nodiscard]] FleetingShapes : wg::detail::Scoped {
 public:
  FleetingShapes();
  ~FleetingShapes();

  static bool active();
};

/// While one exists, every fused kernel that passes its check is taken, however slow. It is for testing them.
class [[nodiscard]] EveryFusion : wg::detail::Scoped {
 public:
  EveryFusion();
  ~EveryFusion();

  static bool active();
};

void note_fallback(const std::string& line);
/// The choice stored under `key`, or -1.
int tuned_choice(const std::string& key);
void set_tuned_choice(const std::string& key, int choice);
}  // namespace detail

}  // namespace wg::kernels
