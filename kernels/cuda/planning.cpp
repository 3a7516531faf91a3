#include <algorithm>
#include <limits>
#include <memory>
#include <vector>

#include <fmt/ranges.h>

#include <widegrad/core/cuda/check.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/cuda/cublaslt_loader.h>
#include <widegrad/kernels/cuda/planning.h>
#include <widegrad/kernels/tuning.h>

namespace wg::kernels::cuda {
namespace {

using TimingEvent = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

TimingEvent record_time(cudaStream_t stream) {
  cudaEvent_t created = nullptr;
  WG_CUDA(cudaEventCreate(&created));
  TimingEvent event(created, cudaEventDestroy);
  WG_CUDA(cudaEventRecord(event.get(), stream));
  return event;
}

float milliseconds_per_run(cudaStream_t stream, const std::function<void()>& run) {
  constexpr int kRuns = 3;
  run();  // loads the kernel, and keeps the device busy while the timed runs are queued
  const TimingEvent start = record_time(stream);
  for (int i = 0; i < kRuns; ++i) run();
  const TimingEvent stop = record_time(stream);
  WG_CUDA(cudaEventSynchronize(stop.get()));
  float elapsed = 0;
  WG_CUDA(cudaEventElapsedTime(&elapsed, start.get(), stop.get()));
  return elapsed / kRuns;
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_plans() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

int fastest(Device device, const std::string& what, int count, const std::function<void(int)>& run) {
  if (count < 2) return 0;
  const std::string key =
      fmt::format("{}, cuBLASLt {}: {}", device_info(device).name, cublasLtGetVersion(), what);
  if (const int saved = detail::tuned_choice(key); saved >= 0 && saved < count) return saved;

  // Two rounds, because the clock drifts as the card warms up.
  std::vector<float> times(count, std::numeric_limits<float>::infinity());
  for (int trial = 0; trial < 2 * count; ++trial) {
    const int number = trial % count;
    try {
      const float time = milliseconds_per_run(Stream::current(device).native(), [&] { run(number); });
      times[number] = std::min(times[number], time);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      logging::debug("{}: choice {} does not run: {}", what, number, error.what());
    }
  }
  const auto best = static_cast<int>(std::min_element(times.begin(), times.end()) - times.begin());
  logging::debug("{}: choice {}, of times {:.3f} ms", what, best, fmt::join(times, ", "));
  detail::set_tuned_choice(key, best);
  return best;
}

}  // namespace wg::kernels::cuda
