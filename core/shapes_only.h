// Running code for its shapes alone, to count the memory and the arithmetic that it would take.
#pragma once

#include <memory>

#include <widegrad/core/device.h>
#include <widegrad/core/scope.h>

namespace wg {

/// Within this scope the thread's new tensors take no memory, and kernels do not run. The tensors are on the
/// CPU. Whatever reads one gets zeros, and after the scope is refused; shapes stay valid.
class [[nodiscard]] ShapesOnly : detail::Scoped {
 public:
  struct Counts {
    Device device;           ///< What they are for. It need not exist.
    int64_t live_bytes = 0;  ///< What the tensors would hold now.
    int64_t peak_bytes = 0;
    double flops = 0;  ///< Of matrix products and attention.
    /// Of the backward passes of attention that cuDNN refuses on some cards or all: their largest head, the
    /// most scratch memory that plain attention takes for one, and the arithmetic that it adds to all.
    struct Fallback {
      int64_t head_dim = 0, bytes = 0;
      double flops = 0;
    } fallback = {};
    bool open = true;  ///< The scope has not ended.
  };

  explicit ShapesOnly(Device planned = {});
  ~ShapesOnly();

  Counts& counts() const { return *counts_; }

 private:
  std::shared_ptr<Counts> counts_, outer_;
};

/// The counts of this thread's innermost ShapesOnly, or null outside one.
const std::shared_ptr<ShapesOnly::Counts>& shapes_only();

/// The device whose sizes of chunks and workspaces apply to a tensor on `actual`.
inline Device planned_device(Device actual) { return shapes_only() ? shapes_only()->device : actual; }

}  // namespace wg
