// The caching allocator behind every tensor: its counters and controls.
#pragma once

#include <cstdint>

#include <widegrad/core/stream.h>

namespace wg {

/// Every allocation starts on a multiple of this, which is what cuBLASLt's fastest kernels assume.
inline constexpr int64_t kAlignment = 256;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor > 0 ? 1 : 0);
}
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

struct MemoryStats {
  int64_t live_bytes = 0;          ///< Held by tensors now.
  int64_t peak_bytes = 0;          ///< The most that live_bytes has been since reset_peak_memory().
  int64_t reserved_bytes = 0;      ///< Taken from the system: live, rounding and cache.
  int64_t system_allocations = 0;  ///< Calls to the system's allocator. Constant in a steady state.
};

MemoryStats memory_stats(Device device);
void reset_peak_memory(Device device);

/// Returns cached blocks to the system. On a GPU this waits for the device.
void empty_cache(Device device);

/// Without caching each tensor is its own allocation of the exact size, so that memory checkers see overruns.
/// Setting the environment variable WIDEGRAD_NO_CACHE starts a process that way.
void set_memory_caching(bool on);

}  // namespace wg
