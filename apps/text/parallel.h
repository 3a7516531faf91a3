// Runs independent pieces of work on every core. Internal.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <vector>

#include <widegrad/core/device.h>
#include <widegrad/core/threads.h>

namespace wg::data {

/// Text goes to a thread in pieces of about this many bytes.
inline constexpr size_t kPieceBytes = size_t{128} << 10;

/// Calls `work` for each number below `count`. Where several throw, the lowest number's exception comes out,
/// so an error does not depend on timing.
inline void for_each_piece(int64_t count, const std::function<void(int64_t)>& work) {
  std::vector<std::exception_ptr> failures(count);
  wg::detail::run_parts(count, [&](int64_t i) {
    try {
      work(i);
    } catch (...) {
      failures[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace wg::data
