// What core/ asks of the CUDA runtime, with no CUDA header in sight. Internal; cuda/runtime.cpp implements
// it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include <widegrad/core/stream.h>

struct CUgraphExec_st;

namespace wg::detail {

class GpuRuntime {
 public:
  virtual ~GpuRuntime() = default;

  /// Returns 0 and sets `reason` when no GPU is usable.
  virtual int count_devices(std::string& reason) = 0;
  virtual DeviceInfo describe(int index) = 0;
  virtual void set_device(int index) = 0;

  /// Of this thread's GPU.
  virtual int64_t free_bytes() = 0;
  /// Null when the memory has run out.
  virtual std::byte* allocate(int64_t bytes, bool pinned) = 0;
  virtual void release(std::byte* data, bool pinned) = 0;
  virtual void copy(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes,
                    CUstream_st* stream) = 0;
  virtual void zero(std::byte* data, int64_t bytes, CUstream_st* stream) = 0;

  virtual CUstream_st* create_stream(Stream::Priority priority) = 0;
  virtual std::shared_ptr<CUevent_st> create_event() = 0;
  virtual void record(CUevent_st* event, CUstream_st* stream) = 0;
  virtual void wait(CUstream_st* stream, CUevent_st* event) = 0;
  virtual bool done(CUevent_st* event) = 0;
  virtual void synchronize(CUevent_st* event) = 0;
  virtual void synchronize(CUstream_st* stream) = 0;

  virtual std::shared_ptr<CUgraphExec_st> capture(CUstream_st* stream, const std::function<void()>& work) = 0;
  virtual bool capturing(CUstream_st* stream) = 0;
  virtual void launch(CUgraphExec_st* graph, CUstream_st* stream) = 0;

  /// NVTX ranges.
  virtual void push_range(const char* name) = 0;
  virtual void pop_range() = 0;
};

/// Refuses in a CPU-only build.
GpuRuntime& gpu_runtime();

/// The same, after making `device` this thread's GPU. Refuses a GPU that is missing, or a second one.
GpuRuntime& gpu_runtime(Device device);

/// Calls `capture`. The GPU and pinned blocks that are allocated or freed meanwhile stay out of the cache
/// while the result lives, and their later reuse waits for `stream`.
std::shared_ptr<void> reserve_memory(Stream stream, const std::function<void()>& capture);

}  // namespace wg::detail
