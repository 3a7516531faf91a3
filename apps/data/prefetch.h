// Reads batches ahead on a thread, so that the device does not wait for the disk.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <widegrad/apps/data/dataset.h>

namespace wg::data {

class Prefetcher {
 public:
  /// The examples of batch `number`, which counts from 0: at most `capacity`, and possibly none. It is called
  /// on the prefetcher's thread.
  using Plan = std::function<std::vector<int64_t>(int64_t number)>;

  /// Reads `batches` batches, in order. `dataset` outlives the prefetcher.
  Prefetcher(const Dataset& dataset, Device device, int64_t capacity, int64_t batches, Plan plan);
  ~Prefetcher();
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  /// The next batch, on the device, copied on the current stream. Each call overwrites the same two buffers,
  /// so nothing is allocated and a captured graph can read them. Throws what reading this batch threw.
  Batch next();
  /// Waits until batch `number` has been read, and throws what that threw. It is the next one, or one of the
  /// kMaxAhead after that.
  void wait_for(int64_t number);
  static constexpr int64_t kMaxAhead = 2;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace wg::data
