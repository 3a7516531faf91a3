// The double of cudart: streams, events and kernel launches.
#include <climits>
#include <thread>
#include <utility>

#include "tests/emu/capture.h"
#include "tests/emu/executor.h"
#include "tests/emu/faults.h"
#include "tests/emu/memory.h"

struct CUevent_st {
  int device;
  bool timed;
  bool recorded = false;
  wg::emu::Position position;
};

namespace wg::emu {
namespace {

/// Whether the host may wait for `position`, or poll it.
cudaError_t check_host_may_ask(const Position& position, const char* call, cudaError_t if_captured) {
  return position.capture ? spoil(*position.capture, call, if_captured) : check_capture_mode(call);
}

cudaError_t synchronize_with(const Position& position, QueueLock& lock, const char* call,
                             cudaError_t if_captured) {
  if (const cudaError_t status = check_host_may_ask(position, call, if_captured)) return status;
  wait_for(position.clock, lock);
  return cudaSuccess;
}

cudaError_t query_position(Position& position, const char* call, cudaError_t if_captured) {
  if (const cudaError_t status = check_host_may_ask(position, call, if_captured)) return status;
  return poll(position) ? cudaSuccess : cudaErrorNotReady;
}

void check_geometry(const detail::Launch& launch) {
  const dim3 &grid = launch.grid, &threads = launch.block;
  WG_EMU_REQUIRE(
      grid.x >= 1 && grid.x <= INT_MAX && grid.y >= 1 && grid.y <= 65535 && grid.z >= 1 && grid.z <= 65535,
      "%s: a grid of (%u, %u, %u) blocks is not between (1, 1, 1) and (2^31 - 1, 65535, 65535)", launch.name,
      grid.x, grid.y, grid.z);
  const double count = static_cast<double>(threads.x) * threads.y * threads.z;
  WG_EMU_REQUIRE(count >= 1 && count <= kMaxBlockThreads && threads.z <= 64,
                 "%s: a block of (%u, %u, %u) threads is empty, has more than 1024, or is deeper than 64",
                 launch.name, threads.x, threads.y, threads.z);
  WG_EMU_REQUIRE(launch.shared_bytes <= shared_memory_limit(launch.kernel),
                 "%s: asks for %zu bytes of dynamic shared memory, and may have %zu", launch.name,
                 launch.shared_bytes, shared_memory_limit(launch.kernel));
}

/// Called with the queues' lock held.
void run_kernel(const detail::Launch& launch, const std::function<void()>& thread) {
  static auto& shared_by_size = *new std::map<size_t, void*>;
  static auto& runs = *new std::map<const void*, int64_t>;
  void*& shared = shared_by_size[launch.shared_bytes];
  if (shared == nullptr) shared = allocate(launch.shared_bytes, Space::shared);
  // Backwards comes first, because the thread that others depend on is usually thread 0.
  execute(launch, thread, shared, runs[launch.kernel]++ % 2 == 0, settings().last_blocks);
  check_canaries(shared, launch.name);
}

}  // namespace

void detail::launch(const Launch& launch, cudaStream_t stream, std::initializer_list<const void*> pointers,
                    std::function<void()> thread) {
  check_geometry(launch);
  Operation operation = make_operation(
      launch.name, launch.flops > 0 ? WorkKind::gemm : WorkKind::kernel,
      [launch, thread = std::move(thread)] {
        run_kernel(launch, thread);
        return true;
      },
      launch.flops);
  for (const void* pointer : pointers) {
    if (pointer != nullptr) operation.operands.push_back({static_cast<const std::byte*>(pointer), 0, false});
  }
  submit(stream, std::move(operation));
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  WG_EMU_REQUIRE(flags == cudaStreamNonBlocking,
                 "a stream made without cudaStreamNonBlocking is tied to the legacy default stream");
  const QueueLock lock = lock_queues();
  *stream = create_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const QueueLock lock = lock_queues();
  checked(stream, __func__).destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  QueueLock lock = lock_queues();
  return synchronize_with(checked(stream, __func__).position, lock, __func__,
                          cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const QueueLock lock = lock_queues();
  return query_position(checked(stream, __func__).position, __func__, cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const QueueLock lock = lock_queues();
  WG_EMU_REQUIRE(event != nullptr && flags == 0, "cudaStreamWaitEvent: needs an event, and no flags");
  Position& position = checked(stream, __func__).position;
  if (!event->recorded) return cudaSuccess;
  if (position.capture || event->position.capture) return wait_in_capture(*stream, event->position);
  merge(position.clock, event->position.clock);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  QueueLock lock = lock_queues();
  for (const CUstream_st* stream : all_streams()) {
    if (stream->position.capture)
      return spoil(*stream->position.capture, __func__, cudaErrorStreamCaptureUnsupported);
  }
  wait_for(everything(), lock);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_device(), (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  WG_EMU_REQUIRE(event != nullptr, "cudaEventDestroy: the event is null");
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const QueueLock lock = lock_queues();
  WG_EMU_REQUIRE(event != nullptr && event->device == checked(stream, __func__).device,
                 "cudaEventRecord: the event is null, or was made on another device than the stream");
  event->position = stream->position;
  event->position.moved();
  event->recorded = true;
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  QueueLock lock = lock_queues();
  return synchronize_with(event->position, lock, __func__, cudaErrorCapturedEvent);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  while (wg::emu::faults().queries_block) std::this_thread::sleep_for(std::chrono::seconds(1));
  const QueueLock lock = lock_queues();
  return query_position(event->position, __func__, cudaErrorCapturedEvent);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const QueueLock lock = lock_queues();
  WG_EMU_REQUIRE(start->timed && start->recorded && end->timed && end->recorded,
                 "cudaEventElapsedTime: needs two recorded events made without cudaEventDisableTiming");
  if (!reached(start->position.clock) || !reached(end->position.clock)) return cudaErrorNotReady;
  *milliseconds = static_cast<float>(1e3 * (end->position.clock.seconds - start->position.clock.seconds));
  return cudaSuccess;
}

}  // extern "C"
}  // namespace wg::emu
