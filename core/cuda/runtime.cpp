#include <exception>

#include <nvtx3/nvToolsExt.h>

#include <widegrad/core/cuda/check.h>
#include <widegrad/core/format.h>
#include <widegrad/core/runtime.h>

namespace wg {
namespace {

/// The cure for an error that comes from the machine or the build, with its separator. Empty for others.
const char* cure_for(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
      return "; build again with -DCMAKE_CUDA_ARCHITECTURES=native";
    case cudaErrorSystemNotReady:
      return "; on a machine with NVSwitch, start the nvidia-fabricmanager service";
    case cudaErrorSystemDriverMismatch:
    case cudaErrorCompatNotSupportedOnDevice:
      return "; take any CUDA compat folder off the library path, or reboot if the driver was just updated";
    case cudaErrorDevicesUnavailable:
      return "; another process holds the GPU in exclusive mode, so stop it or choose another GPU";
    default:
      return "";
  }
}

class CudaRuntime final : public detail::GpuRuntime {
 public:
  int count_devices(std::string& reason) override {
    int count = 0, driver = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0) return count;
    cudaGetLastError();
    cudaDriverGetVersion(&driver);
    if (driver == 0 || status == cudaErrorStubLibrary) {
      reason = "no NVIDIA driver is loaded; install one, or start the container with --gpus all";
    } else if (status == cudaErrorInsufficientDriver) {
      reason =
          fmt::format("the NVIDIA driver supports CUDA {}.{} and this build needs {}.0; update the driver",
                      driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    } else if (status == cudaSuccess || status == cudaErrorNoDevice) {
      reason = "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    } else {
      reason = fmt::format("CUDA does not start: {}; check nvidia-smi{}", cudaGetErrorString(status),
                           cure_for(status));
    }
    return 0;
  }

  DeviceInfo describe(int index) override {
    cudaDeviceProp properties{};
    WG_CUDA(cudaGetDeviceProperties(&properties, index));
    // MIG slices of one card share a PCI address, but not a UUID.
    std::string id = fmt::format("{:04x}:{:02x}:{:02x}/", properties.pciDomainID, properties.pciBusID,
                                 properties.pciDeviceID);
    for (const char byte : properties.uuid.bytes) id += fmt::format("{:02x}", static_cast<uint8_t>(byte));
    return {properties.name, static_cast<int64_t>(properties.totalGlobalMem), properties.multiProcessorCount,
            10 * properties.major + properties.minor, id};
  }

  void set_device(int index) override { WG_CUDA(cudaSetDevice(index)); }

  int64_t free_bytes() override {
    size_t unused = 0, total = 0;
    WG_CUDA(cudaMemGetInfo(&unused, &total));
    return static_cast<int64_t>(unused);
  }

  std::byte* allocate(int64_t bytes, bool pinned) override {
    void* data = nullptr;
    const cudaError_t status = pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    if (pinned && status == cudaErrorInvalidValue && bytes > int64_t{2} << 30) {
      cudaGetLastError();
      throw Error(
          fmt::format("cudaMallocHost refused a block of {}. Linux 6.11 is reported to pin no more than 2 "
                      "GiB at once; use "
                      "another kernel, or more ranks, whose shards are smaller",
                      format_bytes(bytes)));
    }
    cuda::check(status, pinned ? "cudaMallocHost" : "cudaMalloc");
    return static_cast<std::byte*>(data);
  }

  void release(std::byte* data, bool pinned) override {
    // Queued work may still use the block. Errors are dropped: this runs in destructors, also at exit.
    cudaDeviceSynchronize();
    pinned ? cudaFreeHost(data) : cudaFree(data);
    cudaGetLastError();
  }

  void copy(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes,
            cudaStream_t stream) override {
    const cudaMemcpyKind kind = from_device.is_cpu() ? cudaMemcpyHostToDevice
                                : to_device.is_cpu() ? cudaMemcpyDeviceToHost
                                                     : cudaMemcpyDeviceToDevice;
    WG_CUDA(cudaMemcpyAsync(to, from, bytes, kind, stream));
  }

  void zero(std::byte* data, int64_t bytes, cudaStream_t stream) override {
    WG_CUDA(cudaMemsetAsync(data, 0, bytes, stream));
  }

  cudaStream_t create_stream(Stream::Priority priority) override {
    int least = 0, greatest = 0;
    WG_CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    cudaStream_t stream = nullptr;
    WG_CUDA(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                         priority == Stream::Priority::high ? greatest : least));
    return stream;
  }

  std::shared_ptr<CUevent_st> create_event() override {
    cudaEvent_t event = nullptr;
    WG_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return {event, cudaEventDestroy};
  }

  void record(cudaEvent_t event, cudaStream_t stream) override { WG_CUDA(cudaEventRecord(event, stream)); }
  void wait(cudaStream_t stream, cudaEvent_t event) override {
    WG_CUDA(cudaStreamWaitEvent(stream, event, 0));
  }

  bool done(cudaEvent_t event) override {
    const cudaError_t status = cudaEventQuery(event);
    if (status != cudaErrorNotReady) cuda::check(status, "cudaEventQuery");
    return status == cudaSuccess;
  }

  bool capturing(cudaStream_t stream) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    WG_CUDA(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
  }

  void synchronize(cudaEvent_t event) override { WG_CUDA(cudaEventSynchronize(event)); }
  void synchronize(cudaStream_t stream) override { WG_CUDA(cudaStreamSynchronize(stream)); }

  std::shared_ptr<CUgraphExec_st> capture(cudaStream_t stream, const std::function<void()>& work) override {
    // The relaxed mode lets the allocator go on working. Waiting for captured work is an error all the same.
    WG_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &graph);
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
    if (failure) {
      cudaGetLastError();
      std::rethrow_exception(failure);
    }
    cuda::check(status, "capturing a CUDA graph");
    cudaGraphExec_t executable = nullptr;
    // Without the flag, collectives would lose their stream's priority over compute kernels.
    WG_CUDA(cudaGraphInstantiateWithFlags(&executable, graph, cudaGraphInstantiateFlagUseNodePriority));
    return {executable, cudaGraphExecDestroy};
  }

  void launch(cudaGraphExec_t graph, cudaStream_t stream) override {
    WG_CUDA(cudaGraphLaunch(graph, stream));
  }

  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }
};

}  // namespace

void cuda::check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, so that the next launch is not blamed for it
  const std::string message = fmt::format("{} failed: {} ({}){}", what, cudaGetErrorString(status),
                                          cudaGetErrorName(status), cure_for(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

detail::GpuRuntime& detail::gpu_runtime() {
  static auto& runtime = *new CudaRuntime;
  return runtime;
}

}  // namespace wg
