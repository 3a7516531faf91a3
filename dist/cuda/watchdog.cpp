#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include <widegrad/core/cuda/check.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/cuda/watchdog.h>

namespace wg::dist {
namespace {

constexpr std::chrono::milliseconds kPatrolInterval{100};

/// Nearly every collective is done by this age, so a healthy run queries each event once, long after it
/// matters.
constexpr std::chrono::milliseconds kAgeOfInterest{500};

/// A rank may finish the run's last collective, and exit, a little before this one does.
constexpr std::chrono::seconds kGraceAfterFault{3};

[[noreturn]] void end_process(const std::string& reason) {
  logging::error("{}", reason);
  std::fflush(stdout);
  std::_Exit(1);
}

/// Sleeps until the next round. False as soon as the thread is asked to stop.
bool wait_for_round(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, kPatrolInterval,
                                                 [&] { return stop.stop_requested(); });
}

}  // namespace

Watchdog::Watchdog(Roster& roster, Device device, std::function<std::string()> probe)
    : roster_(roster),
      device_(device),
      probe_(std::move(probe)),
      sentry_(background_thread([this](const std::stop_token& stop) { guard_patrol(stop); })),
      patrol_(background_thread([this](const std::stop_token& stop) { patrol(stop); })) {}

void Watchdog::watch(std::string name, const std::function<Event()>& call) {
  std::unique_lock lock(mutex_);
  Operation& operation = pending_.emplace_back(std::move(name), roster_);
  lock.unlock();
  Event end;
  const wg::detail::ScopeExit returned([&] {
    lock.lock();
    operation.end = end;
  });
  end = call();
}

void Watchdog::stand_down() {
  const std::lock_guard lock(mutex_);
  pending_.clear();
  stood_down_ = true;
}

void Watchdog::patrol(const std::stop_token& stop) {
  try {
    WG_CUDA(cudaSetDevice(device_.index()));
    // Otherwise a query here would break a graph capture on another thread.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    WG_CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
    for (auto before = Clock::now(); wait_for_round(stop); before = Clock::now()) {
      const std::lock_guard lock(mutex_);
      // Time for which the process was suspended does not count against a collective.
      const Clock::time_point now = Clock::now();
      for (Operation& operation : pending_) {
        if (now - before > 5 * kPatrolInterval)
          operation.start = std::min(now, operation.start + (now - before));
      }
      inspect();
    }
  } catch (const std::exception& error) {
    end_process(error.what());
  }
}

/// A query can block behind a host thread that is stuck in the driver, and the patrol with it. So this thread
/// calls neither CUDA nor NCCL, and takes no lock that the patrol holds.
void Watchdog::guard_patrol(const std::stop_token& stop) {
  // Counted in rounds, so that the time for which the whole process was suspended is not held against it.
  Clock::time_point seen;
  std::chrono::milliseconds stuck_for{};
  while (wait_for_round(stop)) {
    const Clock::time_point last = last_round_;
    stuck_for = std::exchange(seen, last) == last ? stuck_for + kPatrolInterval : kPatrolInterval;
    if (stuck_for > roster_.timeout() + 2 * kPatrolInterval)
      end_process(roster_.explain("waiting for the GPU's driver", last));
  }
}

void Watchdog::inspect() {
  const Clock::time_point now = Clock::now();
  last_round_ = now;
  if (!broken_since_ && roster_.broken()) broken_since_ = now;
  for (; !pending_.empty() && now - pending_.front().start > kAgeOfInterest; pending_.pop_front()) {
    const Operation& oldest = pending_.front();
    if (oldest.end && oldest.end->done()) continue;

    const std::string error = stood_down_ ? "" : probe_();
    const bool abandoned =
        !stood_down_ && broken_since_ && now > std::max(*broken_since_, oldest.start) + kGraceAfterFault;
    if (error.empty() && !abandoned && now < oldest.start + roster_.timeout()) return;
    end_process(roster_.explain(oldest.name, oldest.start) + (error.empty() ? "" : "; NCCL says: " + error));
  }
}

}  // namespace wg::dist
