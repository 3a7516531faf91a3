// Runs cases of the op table inside a test.
#pragma once

#include <widegrad/apps/tools/check/cases.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/tuning.h>

#include "tests/support/testing.h"

namespace wg::testing {

/// Expects every case of `family`, or of all families, to pass. Each tensor is its own allocation meanwhile.
inline void expect_cases_pass(const std::vector<check::Case>& cases, Device device,
                              const std::string& family = "") {
  set_memory_caching(false);
  int ran = 0;
  for (const check::Case& c : cases) {
    if (!family.empty() && c.family != family) continue;
    ++ran;
    try {
      const check::Outcome outcome = c.run(device);
      EXPECT_LE(outcome.error, outcome.tolerance) << c.name << ": " << outcome.detail;
    } catch (const Error& error) {
      ADD_FAILURE() << c.name << ": " << error.what();
    }
  }
  set_memory_caching(true);
  EXPECT_GT(ran, 0);
  // A fallback gives the right result, and so would hide a wrong plan.
  EXPECT_EQ(kernels::plan_fallbacks(), std::vector<std::string>());
}

}  // namespace wg::testing
