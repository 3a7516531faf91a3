// Starting kernels. Everything that differs when tests/emu compiles the backend as C++ is in this file.
#pragma once

#include <algorithm>
#include <cstdint>

#include <cuda_runtime.h>

#include <widegrad/core/allocator.h>
#include <widegrad/core/cuda/check.h>
#include <widegrad/core/stream.h>

namespace wg::kernels::cuda {

inline constexpr int kWarp = 32;
/// The block size of most kernels.
inline constexpr int kThreads = 256;

struct Grid {
  Device device;
  dim3 blocks;
  dim3 threads;
  /// For dynamic_shared(). At most 48 KiB, static shared memory included, unless allow_shared() raises that.
  int64_t shared_bytes = 0;
};

/// Whole warps for `items` threads, and at most `limit`.
inline unsigned threads_for(int64_t items, int limit = kThreads) {
  return static_cast<unsigned>(std::clamp<int64_t>(round_up(items, kWarp), kWarp, limit));
}

/// A block count as a grid's x extent.
inline unsigned blocks_for(int64_t items, int64_t per_block) {
  const int64_t blocks = ceil_div(items, per_block);
  WG_REQUIRE(blocks <= INT32_MAX, "a CUDA kernel would need {} blocks; split the tensor", blocks);
  return static_cast<unsigned>(blocks);
}

/// How many blocks run at once when each multiprocessor holds `per_processor` of them.
inline int64_t resident_blocks(Device device, int64_t per_processor) {
  return device_info(device).processors * per_processor;
}

/// At least one thread per item, numbered by thread_index().
inline Grid linear_grid(Device device, int64_t items) {
  const unsigned threads = threads_for(items);
  return {device, blocks_for(items, threads), threads};
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Queues a kernel on the current stream. `name` appears in errors.
template <class... Params, class... Args>
void launch(const char* name, void (*kernel)(Params...), const Grid& grid, const Args&... args) {
  cudaStream_t stream = Stream::current(grid.device).native();
  const auto shared_bytes = static_cast<size_t>(grid.shared_bytes);
#ifdef WG_EMULATED_CUDA
  ::wg::emu::launch(name, kernel, grid.blocks, grid.threads, shared_bytes, stream,
                    static_cast<Params>(args)...);
#else
  kernel<<<grid.blocks, grid.threads, shared_bytes, stream>>>(static_cast<Params>(args)...);
#endif
  ::wg::cuda::check(cudaGetLastError(), name);
}

/// Lets `kernel` have a whole multiprocessor's shared memory for one block, and returns the amount.
template <class... Params>
int64_t allow_shared(void (*kernel)(Params...), Device device) {
  constexpr int kSpare = 2048;  // for the kernel's static shared memory, and the 1 KiB that the driver takes
  Stream::current(device);      // makes the device current in this thread
  int total = 0;
  WG_CUDA(cudaDeviceGetAttribute(&total, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.index()));
  WG_CUDA(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, total - kSpare));
  return total - kSpare;
}

/// The block's Grid::shared_bytes, 16-byte aligned.
template <class T>
__device__ T* dynamic_shared() {
#ifdef WG_EMULATED_CUDA
  return reinterpret_cast<T*>(::wg::emu::dynamic_shared());
#else
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
#endif
}

/// Tells the emulator which memory the next kernel may touch, and how many bytes it moves there. A
/// pointer to const says that it only reads.
template <class Byte>
void note_operand([[maybe_unused]] Byte* data, [[maybe_unused]] int64_t span_bytes,
                  [[maybe_unused]] int64_t traffic_bytes) {
#ifdef WG_EMULATED_CUDA
  ::wg::emu::note_operand(data, span_bytes, traffic_bytes);
#endif
}

}  // namespace wg::kernels::cuda
