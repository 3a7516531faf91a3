// A step is hundreds of short loops, which suits neither of the usual libraries. OpenMP's loops wait for
// every thread of the team, and collapse when another program wants a core. oneTBB's threads sleep between
// loops, and waking them is slow on a virtual machine. Here nobody waits for a thread that has not begun a
// part, and a thread that waits gives its core to any other that wants it.
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include <omp.h>
#include <sched.h>

#include <widegrad/core/device.h>
#include <widegrad/core/error.h>
#include <widegrad/core/log.h>
#include <widegrad/core/scope.h>
#include <widegrad/core/threads.h>

namespace wg::detail {
namespace {

/// Inside a part, and in destructors that run after the team's.
thread_local bool works_alone = false;

/// Under OMP_PLACES or OMP_PROC_BIND, OpenMP pins the first thread to one place, which a helper would
/// inherit.
void spread_over_openmp_places() {
  cpu_set_t cores = {};
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  if (CPU_COUNT(&cores) > 0) sched_setaffinity(0, sizeof cores, &cores);
}

/// Returns once `counter` no longer holds `old`.
void await_change(const std::atomic<int>& counter, int old) {
  // About a time slice. With much more, a helper holds a free core while the caller has to share another.
  constexpr std::chrono::milliseconds kAwake(2);
  const auto bedtime = std::chrono::steady_clock::now() + kAwake;
  while (counter == old && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
  counter.wait(old);
}

/// What a thread shares with its helpers.
struct SharedLoop {
  static constexpr int kClosed = -1;

  // These stay as they are while any part is unfinished.
  const std::function<void(int64_t)>* part = nullptr;
  int64_t count = 0;
  alignas(64) std::atomic<int> unclaimed = 0;
  alignas(64) std::atomic<int> unfinished = 0;

  void run_unclaimed() {
    // OpenMP code in a part must not start a team of its own.
    const int openmp_threads = omp_get_max_threads();
    omp_set_num_threads(1);
    works_alone = true;
    for (int left = unclaimed; left > 0;) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      (*part)(count - left);
      if (--unfinished == 0) unfinished.notify_one();
      left = unclaimed;
    }
    works_alone = false;
    omp_set_num_threads(openmp_threads);
  }
};

/// Its helpers are detached, so that a forked child, which has none, can still work and exit.
class Team : Scoped {
 public:
  explicit Team(int threads) : threads_(threads) {
    const auto help = [loop = loop_] {
      spread_over_openmp_places();
      for (; loop->unclaimed != SharedLoop::kClosed; await_change(loop->unclaimed, 0)) loop->run_unclaimed();
    };
    try {
      for (int i = 1; i < threads; ++i) std::thread(help).detach();
    } catch (const std::system_error& error) {
      logging::warning("not all of {} threads could start ({}); going on with fewer", threads, error.what());
    }
  }
  ~Team() {
    loop_->unclaimed = SharedLoop::kClosed;
    loop_->unclaimed.notify_all();
  }

  int threads() const { return threads_; }

  void run(int count, const std::function<void(int64_t)>& part) noexcept {
    loop_->part = &part;
    loop_->count = loop_->unfinished = count;
    loop_->unclaimed = count;
    loop_->unclaimed.notify_all();
    loop_->run_unclaimed();
    for (int left = loop_->unfinished; left > 0; left = loop_->unfinished)
      await_change(loop_->unfinished, left);
  }

 private:
  int threads_;
  std::shared_ptr<SharedLoop> loop_ = std::make_shared<SharedLoop>();
};

}  // namespace

void run_parts(int64_t count, const std::function<void(int64_t)>& part) {
  const int threads = count < 2 || works_alone || omp_in_parallel() != 0 ? 1 : num_threads();
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) part(i);
    return;
  }
  WG_REQUIRE(count <= INT32_MAX, "a parallel loop has at most 2^31 parts, got {}", count);
  thread_local std::optional<Team> team;
  thread_local const ScopeExit at_thread_exit([] { works_alone = true; });
  if (!team || team->threads() != threads) team.emplace(threads);
  team->run(static_cast<int>(count), part);
}

}  // namespace wg::detail
