// How emulated device work reaches a stream: kernel launches, and the calls of the libraries' doubles.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <type_traits>

#include <cuda_runtime_api.h>

namespace wg::emu {

/// Prints the broken rule and aborts. Hardware would answer the same mistake with a wrong result or a hang.
[[noreturn]] void violation(const char* format, ...) __attribute__((format(printf, 1, 2)));

/// Declares memory that this thread's next launch() or enqueue() reads, and how many bytes that moves. The
/// range has to lie inside one live device allocation, and no unordered stream may write it.
void note_operand(const void* pointer, int64_t span_bytes, int64_t traffic_bytes);
/// The same for memory that it writes, which no unordered stream may touch at all.
void note_operand(void* pointer, int64_t span_bytes, int64_t traffic_bytes);

/// Queues a library's work. Only the thread that runs `work` can reach device memory. A dry run skips it, and
/// counts `flops` under `name`.
void enqueue(cudaStream_t stream, std::function<void()> work, const char* name = "library call",
             int64_t flops = 0);

/// The running block's dynamic shared memory, which starts as NaN.
void* dynamic_shared();

namespace detail {

struct Launch {
  const char* name;
  const void* kernel;
  dim3 grid, block;
  size_t shared_bytes;
  int64_t flops = 0;  ///< Above 0, it is counted among the matrix products.
};

void launch(const Launch& launch, cudaStream_t stream, std::initializer_list<const void*> pointers,
            std::function<void()> thread);

template <class T>
const void* as_pointer(const T& argument) {
  if constexpr (std::is_convertible_v<T, const void*>) return argument;
  return nullptr;
}

}  // namespace detail

/// What kernel<<<grid, block, shared_bytes, stream>>>(args...) is under nvcc. `name` is a string literal.
template <class... Params, class... Args>
void launch(const char* name, void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
            cudaStream_t stream, Args... args) {
  static_assert((std::is_trivially_copyable_v<Params> && ...), "kernel arguments are copied as bytes");
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer argument's own size is what counts
  static_assert((sizeof(Params) + ... + 0) <= 4096, "kernel arguments are limited to 4 KiB");
  [&](Params... params) {
    detail::launch({name, reinterpret_cast<const void*>(kernel), grid, block, shared_bytes}, stream,
                   {detail::as_pointer(params)...}, [=] { kernel(params...); });
  }(args...);
}

}  // namespace wg::emu
