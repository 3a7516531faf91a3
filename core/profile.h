// Time per kernel, and NVTX ranges for Nsight on a GPU.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include <widegrad/core/device.h>
#include <widegrad/core/scope.h>

namespace wg::profile {

struct Entry {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;  ///< Without the scopes nested inside it.
};

/// While this is on, every scope waits for the device, so a GPU run as a whole gets slower.
void set_enabled(bool on);

/// This thread's totals since the last call, slowest first.
std::vector<Entry> take();

/// Times a stretch of code under `name`, which has to outlive the scope.
class Scope : wg::detail::Scoped {
 public:
  Scope(const char* name, Device device);
  ~Scope();

 private:
  const char* name_ = nullptr;
  Device device_;
  Scope* parent_ = nullptr;
  double nested_seconds_ = 0;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace wg::profile
