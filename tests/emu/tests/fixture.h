// Direct use of the CUDA API, for tests of its double.
#pragma once

#include <vector>

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <widegrad/core/cuda/check.h>

namespace wg::testing {

/// Two streams, an event, and exact-size allocations that last as long as the test.
class RawCuda : public ::testing::Test {
 protected:
  RawCuda() {
    // A plain fork is unsafe once there are threads, and TSan counts fibers as threads too.
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    WG_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    WG_CUDA(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
    WG_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }
  ~RawCuda() override {
    for (void* allocation : allocations_) cudaFree(allocation);
    cudaEventDestroy(event);
    cudaStreamDestroy(side);
    cudaStreamDestroy(stream);
    cudaGetLastError();
  }

  template <class T = float>
  T* fresh(size_t count) {
    WG_CUDA(cudaMalloc(&allocations_.emplace_back(), count * sizeof(T)));
    return static_cast<T*>(allocations_.back());
  }

  template <class T = float>
  T* upload(const std::vector<T>& values) {
    T* data = fresh<T>(values.size());
    WG_CUDA(cudaMemcpyAsync(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream));
    WG_CUDA(cudaStreamSynchronize(stream));
    return data;
  }

  template <class T>
  std::vector<T> download(const T* data, size_t count) {
    std::vector<T> values(count);
    WG_CUDA(cudaMemcpyAsync(values.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
    WG_CUDA(cudaStreamSynchronize(stream));
    return values;
  }

  /// Later work on `later` waits for the work queued on `earlier`.
  void order(cudaStream_t earlier, cudaStream_t later) {
    WG_CUDA(cudaEventRecord(event, earlier));
    WG_CUDA(cudaStreamWaitEvent(later, event, 0));
  }

  cudaStream_t stream = nullptr, side = nullptr;
  cudaEvent_t event = nullptr;

 private:
  std::vector<void*> allocations_;
};

using Floats = std::vector<float>;

}  // namespace wg::testing

/// Expects the statements, and the device work that they queue, to end the process with `message`.
#define WG_EXPECT_VIOLATION(message, ...) \
  EXPECT_DEATH(({                         \
                 __VA_ARGS__;             \
                 cudaDeviceSynchronize(); \
               }),                        \
               message)
