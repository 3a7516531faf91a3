#include <atomic>

#include <widegrad/core/graph.h>
#include <widegrad/core/runtime.h>

namespace wg {
namespace {

std::atomic<uint64_t> graph_epoch = 0;

}  // namespace

Graph::Graph(Device device, const std::function<void()>& work) {
  WG_REQUIRE(device.is_cuda(), "a CUDA graph needs a GPU, and the device is {}", device);
  stream_ = Stream::current(device);
  detail::GpuRuntime& runtime = detail::gpu_runtime(device);
  ++graph_epoch;
  const detail::ScopeExit ended([] { ++graph_epoch; });
  memory_ = detail::reserve_memory(stream_, [&] { native_ = runtime.capture(stream_.native(), work); });
}

void Graph::launch() const {
  ++graph_epoch;
  detail::gpu_runtime(stream_.device()).launch(native_.get(), stream_.native());
}

uint64_t Graph::epoch() { return graph_epoch; }

}  // namespace wg
