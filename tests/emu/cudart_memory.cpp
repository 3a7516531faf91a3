// The double of cudart: allocation, copies and fills. The calls that use the legacy default stream, such as
// cudaMemcpy, are left out, so that using one fails to link.
#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/emu/capture.h"
#include "tests/emu/faults.h"
#include "tests/emu/memory.h"

namespace wg::emu {
namespace {

cudaError_t allocate_in(Space space, void** pointer, size_t bytes, const char* call) {
  const QueueLock lock = lock_queues();
  if (const cudaError_t status = check_capture_mode(call)) return status;
  if (space == Space::pinned && faults().pins_at_most_2_gib && bytes > size_t{2} << 30)
    return failure(cudaErrorInvalidValue);
  *pointer = bytes == 0 ? nullptr : allocate(bytes, space);
  if (*pointer == nullptr && bytes != 0) return failure(cudaErrorMemoryAllocation);
  ++counters().allocations;
  return cudaSuccess;
}

cudaError_t free_in(Space space, void* pointer, const char* call) {
  QueueLock lock = lock_queues();
  if (const cudaError_t status = check_capture_mode(call)) return status;
  if (pointer == nullptr) return cudaSuccess;
  const std::optional<Allocation> allocation = find_allocation(pointer);
  WG_EMU_REQUIRE(allocation && allocation->data == pointer && allocation->space == space,
                 "%s: %p is not the start of a live allocation of this kind", call, pointer);
  wait_for(everything(), lock);
  deallocate(pointer);
  return cudaSuccess;
}

/// One side of a copy.
struct CopyEnd {
  explicit CopyEnd(const void* pointer) {
    const std::optional<Allocation> allocation = find_allocation(pointer);
    pageable = !allocation;
    device = allocation && allocation->space == Space::device;
  }
  bool pageable, device;
};

const char* copy_name(const CopyEnd& to, const CopyEnd& from) {
  if (from.device) return to.device ? "copy on the device" : "copy to the host";
  return "copy to the device";
}

/// In a dry run the device holds nothing, and reads as zeros.
bool move_bytes(void* to, const CopyEnd& to_end, const void* from, size_t bytes) {
  if (!settings().dry_run) {
    std::memcpy(to, from, bytes);
  } else if (!to_end.device && (to_end.pageable || bytes < kBulkBytes)) {
    std::memset(to, 0, bytes);
  }
  return true;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate_in(Space::device, pointer, bytes, __func__);
}
cudaError_t cudaFree(void* pointer) { return free_in(Space::device, pointer, __func__); }
cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate_in(Space::pinned, pointer, bytes, __func__);
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return allocate_in(Space::pinned, pointer, bytes, __func__);
}
cudaError_t cudaFreeHost(void* pointer) { return free_in(Space::pinned, pointer, __func__); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = settings().memory_bytes;
  *free = *total - std::min(*total, device_bytes_in_use());
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  WG_EMU_REQUIRE(CopyEnd(pointer).device, "cudaMemsetAsync: %p is not device memory", pointer);
  note_operand(pointer, static_cast<int64_t>(bytes), static_cast<int64_t>(bytes));
  submit(stream, make_operation("memset", WorkKind::kernel, [=] {
           std::memset(pointer, value, bytes);
           return true;
         }));
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const CopyEnd target(to), source(from);
  const cudaMemcpyKind actual = !source.device  ? cudaMemcpyHostToDevice
                                : target.device ? cudaMemcpyDeviceToDevice
                                                : cudaMemcpyDeviceToHost;
  WG_EMU_REQUIRE((source.device || target.device) && (kind == cudaMemcpyDefault || kind == actual),
                 "cudaMemcpyAsync: direction %d does not fit a copy from %s to %s memory", kind,
                 source.device ? "device" : "host", target.device ? "device" : "host");
  const auto distance =
      static_cast<size_t>(std::abs(static_cast<char*>(to) - static_cast<const char*>(from)));
  WG_EMU_REQUIRE(distance >= bytes, "cudaMemcpyAsync: the source and the destination overlap");

  const auto span = static_cast<int64_t>(bytes);
  if (!source.pageable) note_operand(from, span, source.device ? span : 0);
  if (!target.pageable) note_operand(to, span, target.device ? span : 0);
  if (source.pageable || target.pageable) {
    // The real call may or may not wait for the stream. This one counts as a wait and does not wait.
    const QueueLock lock = lock_queues();
    WG_EMU_REQUIRE(!checked(stream, __func__).position.capture,
                   "cudaMemcpyAsync: a captured copy needs pinned host memory");
    ++counters().host_waits;
  }
  // Pageable memory is staged before the call returns. Pinned memory is read as late as possible.
  std::vector<char> staged;
  if (source.pageable && !settings().dry_run) {
    staged.assign(static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
  }
  Operation copy = make_operation(copy_name(target, source), WorkKind::copy, [=, staged = std::move(staged)] {
    return move_bytes(to, target, source.pageable ? staged.data() : from, bytes);
  });
  if (source.device != target.device && span >= kBulkBytes)
    copy.seconds = static_cast<double>(span) / kHostLinkBytes;
  submit(stream, std::move(copy));
  return cudaSuccess;
}

}  // extern "C"
}  // namespace wg::emu
