#include <atomic>

#include <widegrad/core/graph.h>
#include <widegrad/core/runtime.h>

namespace wg {
namespace {

std::atomic<uint64_t> recordings_begun = 0;
thread_local uint64_t current_recording = 0;

}  // namespace

Graph::Graph(Device device, const std::function<void()>& work) {
  WG_REQUIRE(device.is_cuda(), "a CUDA graph needs a GPU, and the device is {}", device);
  stream_ = Stream::current(device);
  detail::GpuRuntime& runtime = detail::gpu_runtime(device);
  const detail::ScopeExit ended([outer = current_recording] { current_recording = outer; });
  current_recording = ++recordings_begun;
  memory_ = detail::reserve_memory(stream_, [&] { native_ = runtime.capture(stream_.native(), work); });
}

uint64_t Graph::recording() { return current_recording; }

void Graph::launch() const { detail::gpu_runtime(stream_.device()).launch(native_.get(), stream_.native()); }

}  // namespace wg
