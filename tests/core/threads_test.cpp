#include <atomic>
#include <thread>

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <widegrad/core/threads.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

class Threads : public ::testing::Test {
 protected:
  void SetUp() override { set_num_threads(3); }
  void TearDown() override { set_num_threads(threads_); }

  static bool visits_each_once(int64_t count) {
    std::vector<int> visits(count);
    detail::run_parts(count, [&](int64_t i) { ++visits[i]; });
    return visits == std::vector(count, 1);
  }

 private:
  int threads_ = num_threads();
};

TEST_F(Threads, APartThatStallsHoldsUpNoOther) {
  // With parts dealt out beforehand, some would wait behind the first for ever.
  std::atomic<int> done = 0;
  detail::run_parts(20, [&](int64_t i) {
    while (i == 0 && done < 19) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, 20);
}

TEST_F(Threads, WakeFromSleepAndFollowTheirNumber) {
  for (const int threads : {3, 3, 5, 2}) {
    set_num_threads(threads);
    std::atomic<int> arrived = 0, left = 0;
    const std::thread::id caller = std::this_thread::get_id();
    detail::run_parts(threads, [&](int64_t /*part*/) {
      for (++arrived; arrived < threads;) std::this_thread::yield();
      if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      ++left;
    });
    EXPECT_EQ(left, threads);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

TEST_F(Threads, ServeSeveralCallersAndLoopsWithinLoops) {
  std::atomic<int> faults = 0;
  const auto call = [&] {
    for (int64_t round = 0; round < 2000; ++round) faults += visits_each_once(round % 7) ? 0 : 1;
    detail::run_parts(4, [&](int64_t /*part*/) { faults += visits_each_once(5) ? 0 : 1; });
  };
  std::thread other(call);
  call();
  other.join();
  EXPECT_EQ(faults, 0);
}

/// For these the test program starts again.
using ThreadsDeathTest = Threads;

TEST_F(ThreadsDeathTest, HelpersLeaveTheCoreThatOpenMpPinsTheCallerTo) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto cores_of_a_helper = [] {
    std::atomic<int> cores = 0;
    const std::thread::id caller = std::this_thread::get_id();
    detail::run_parts(2, [&](int64_t /*part*/) {
      cpu_set_t own = {};
      if (std::this_thread::get_id() != caller && sched_getaffinity(0, sizeof own, &own) == 0)
        cores = CPU_COUNT(&own);
      while (cores == 0) std::this_thread::yield();
    });
    return cores.load();
  };
  setenv("OMP_PROC_BIND", "true", 1);
  EXPECT_EXIT(_exit(cores_of_a_helper() == device_info({}).processors ? 0 : 1), ::testing::ExitedWithCode(0),
              "");
  unsetenv("OMP_PROC_BIND");
}

TEST_F(ThreadsDeathTest, ALoopMayRunDuringExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto work_and_exit = [] {
    std::atexit([] { _exit(visits_each_once(8) ? 0 : 1); });
    visits_each_once(8);
    std::exit(2);
  };
  EXPECT_EXIT(work_and_exit(), ::testing::ExitedWithCode(0), "");
}

TEST_F(Threads, AForkedChildWorksAlone) {
  ASSERT_TRUE(visits_each_once(8));
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // a thread that is starting may hold a lock
  const pid_t child = fork();
  if (child == 0) _exit(visits_each_once(8) ? 0 : 1);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace wg::testing
