// A stretch of GPU work, recorded once and then launched as a whole, which takes the host out of the loop.
//
//   step();                            // once as usual, so that plans and workspaces exist
//   const Graph graph(device, step);   // runs nothing
//   for (...) {
//     ids.copy_from_async(next_batch);
//     graph.launch();
//   }
#pragma once

#include <functional>
#include <memory>

#include <widegrad/core/stream.h>

struct CUgraphExec_st;

namespace wg {

/// A launch repeats the same kernels with the same arguments and addresses, and runs no host code. Whatever
/// varies has to be in tensors that the caller keeps alive and writes in place. Memory that is allocated or
/// freed during the recording stays with the graph for as long as the graph lives.
class Graph {
 public:
  /// Records what `work` queues on the current stream of a GPU. Other streams may take part by waiting for an
  /// event recorded inside `work`, and have to rejoin the same way. `work` must not wait for the device, or
  /// for an event recorded earlier.
  Graph(Device device, const std::function<void()>& work);

  /// Queues the work on the stream that it was recorded on. The host does not wait.
  void launch() const;

  /// Changes whenever any graph is launched, or begins or ends its recording. A graph writes to tensors
  /// without the host's knowing, so what was worked out from one holds only until then.
  static uint64_t epoch();

 private:
  Stream stream_;
  std::shared_ptr<void> memory_;
  std::shared_ptr<CUgraphExec_st> native_;
};

}  // namespace wg
