// State that is kept in pinned host memory, and copies of it that overlap the device's computing. Internal.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <widegrad/core/stream.h>
#include <widegrad/kernels/update.h>

namespace wg::optim::detail {

/// An offloaded shard passes through the device in slices of this many elements, of which three are there at
/// a time: one arrives, one is updated and one leaves.
inline constexpr int64_t kSliceElements = int64_t{1} << 23;
inline constexpr int64_t kSlicesInFlight = 3;

/// A flat shard of zeros on `device`, or if `offloaded` in pinned memory.
Tensor make_shard(int64_t elements, DType dtype, Device device, bool offloaded);

/// A copy between a GPU and pinned memory, on a stream for its direction. It begins after the work that is on
/// the current stream, and keeps both tensors alive until that stream has waited for it. So the allocator can
/// reuse them at once, however far ahead the host is.
class HostCopy {
 public:
  HostCopy() = default;
  HostCopy(const Tensor& to, const Tensor& from);
  HostCopy(HostCopy&& other) noexcept { *this = std::move(other); }
  HostCopy& operator=(HostCopy&& other) noexcept;
  ~HostCopy();

  /// Work that is queued here comes after the copy.
  Stream stream() const { return stream_; }
  /// Orders the current stream behind it. The host goes on.
  void wait();

 private:
  Tensor to_, from_;
  Stream stream_;
  Event done_;
};

/// Runs updates in order. Operands that are not on the device are copied there while the update before runs,
/// and copied back while the one after does.
class UpdateQueue : wg::detail::Scoped {
 public:
  using Apply = std::function<void(const kernels::Update&)>;

  explicit UpdateQueue(Device device) : device_(device) {}

  void push(kernels::Update update, const Apply& apply);
  /// Calls `action` once the updates so far are on the current stream.
  void then(std::function<void()> action);
  /// Puts them there now.
  void flush();
  /// The same, and orders the current stream behind the copies back.
  void finish();

 private:
  struct Job {
    kernels::Update update;
    Apply apply;
    std::vector<HostCopy> arrivals;
    std::vector<std::pair<Tensor, Tensor>> results;  ///< Each one's home, and its copy on the device.
    std::vector<std::function<void()>> actions;
  };

  Device device_;
  std::optional<Job> next_;
  std::vector<HostCopy> leaving_;
};

}  // namespace wg::optim::detail
