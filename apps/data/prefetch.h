// Reads batches ahead on a thread, so that the device does not wait for the disk.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/core/stream.h>

namespace wg::data {

/// A ring of pinned slots. Batch n uses slot n % kSlots, which belongs to the reading thread until `filled_`
/// passes n, and then to the caller and its device until `released_` does. Only the caller's thread talks to
/// the device, so the reading thread cannot disturb a graph capture.
class Prefetcher {
 public:
  /// The examples of batch `number`, which counts from 0: at most `capacity`, and possibly none. It is called
  /// on the prefetcher's thread.
  using Plan = std::function<std::vector<int64_t>(int64_t number)>;

  /// Reads `batches` batches, in order. `dataset` outlives the prefetcher.
  Prefetcher(const Dataset& dataset, Device device, int64_t capacity, int64_t batches, Plan plan);
  ~Prefetcher();

  /// The next batch, on the device, copied on the current stream. Each call overwrites the same buffers,
  /// so nothing is allocated and a captured graph can read them. Throws what reading this batch threw.
  Batch next();
  /// Waits until batch `number` has been read, and throws what that threw. It is the next one, or one of the
  /// kMaxAhead after that.
  void wait_for(int64_t number);
  static constexpr int64_t kMaxAhead = 2;

 private:
  /// The caller can be this many batches ahead of the device before it waits.
  static constexpr int64_t kCopiesInFlight = 4;
  static constexpr int64_t kSlots = 2 * kCopiesInFlight;

  struct Slot {
    Batch rows;
    int64_t count = 0;
    Event copied;
  };

  void read_ahead(const std::stop_token& stop);

  const Dataset& dataset_;
  const Device device_;
  const int64_t batches_;
  const Plan plan_;
  Batch out_;
  std::array<Slot, kSlots> slots_;
  int64_t taken_ = 0;

  std::mutex mutex_;  // guards the three below
  int64_t filled_ = 0, released_ = 0;
  std::exception_ptr failure_;
  std::condition_variable_any changed_;
  std::jthread reader_;
};

}  // namespace wg::data
