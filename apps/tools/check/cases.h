// The table of op cases: each runs kernels on a device and compares them with plain fp64 arithmetic. The
// tests run it on the CPU and on emulated CUDA, and `widegrad doctor` runs it on the real device.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <widegrad/core/device.h>

namespace wg::check {

/// The element, among all of a case's results, that is furthest from its reference for its tolerance.
struct Outcome {
  double error = 0;      ///< Relative. Infinite for a stray NaN or a write outside the result.
  double tolerance = 0;  ///< One rounding to the result's dtype, plus the noise of fp32 arithmetic.
  std::string detail;    ///< Which result and element, with both values.

  bool passed() const { return error <= tolerance; }
};

struct Case {
  std::string family;  ///< The kernels' header, such as "matmul".
  std::string name;    ///< The shapes, dtypes and layouts.
  /// Throws what the kernels throw.
  std::function<Outcome(Device)> run;
};

std::vector<std::string> families();

/// The fixed table, family by family.
std::vector<Case> op_cases();

/// `count` small cases of each family, with shapes, layouts and dtypes that depend only on `seed`.
std::vector<Case> random_cases(uint64_t seed, int count);

}  // namespace wg::check
