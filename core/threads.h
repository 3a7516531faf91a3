// The one way to run work on several cores. Internal.
#pragma once

#include <cstdint>
#include <functional>

namespace wg::detail {

/// Calls `part` for each number below `count`, on up to num_threads() threads, of which the caller is one. A
/// part goes to whichever is free, so a thread that has lost its core holds up only a part that it has begun.
/// Inside another parallel loop the caller runs them all. `part` must not throw.
void run_parts(int64_t count, const std::function<void(int64_t)>& part);

}  // namespace wg::detail
