// Queues of device work and the events that order them. On the CPU work runs at once, so these do nothing.
#pragma once

#include <memory>

#include <widegrad/core/device.h>
#include <widegrad/core/scope.h>

struct CUstream_st;
struct CUevent_st;

namespace wg {

class Event;

/// A cheap handle. Streams live as long as the process.
class Stream {
 public:
  enum class Priority { normal, high };

  Stream() = default;
  /// The stream that this thread's kernels, copies and allocations go to. Never CUDA's legacy default stream.
  static Stream current(Device device);
  static Stream create(Device device, Priority priority = Priority::normal);

  Device device() const { return device_; }
  /// The cudaStream_t; null on the CPU.
  CUstream_st* native() const { return native_; }
  bool operator==(const Stream&) const = default;

  /// Later work on this stream starts after `event`. The host does not wait.
  void wait(const Event& event) const;
  /// The host waits for all work queued so far.
  void synchronize() const;
  /// Whether its work is going into a CUDA graph, in which case the host must not wait for it.
  bool capturing() const;

 private:
  Device device_;
  CUstream_st* native_ = nullptr;
};

/// A point in a stream. One that was never recorded counts as done.
class Event {
 public:
  void record(Stream stream);
  bool done() const;
  void synchronize() const;

 private:
  friend class Stream;
  std::shared_ptr<CUevent_st> native_;
};

/// Makes a stream the current one, for this thread and scope.
class StreamScope : wg::detail::Scoped {
 public:
  explicit StreamScope(Stream stream);
  ~StreamScope();

 private:
  Stream previous_;
};

/// The host waits for the device's current stream.
inline void synchronize(Device device) { Stream::current(device).synchronize(); }

}  // namespace wg
