// Ends the process when a GPU collective cannot finish. A kernel that waits for a lost rank spins for ever,
// and the host may be blocked behind it in any CUDA call, so there is no thread to throw an exception on.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include <widegrad/core/stream.h>
#include <widegrad/dist/rendezvous/roster.h>

namespace wg::dist {

class Watchdog {
 public:
  /// `probe` returns the library's asynchronous error, or nothing. It runs on the watchdog's thread.
  Watchdog(Roster& roster, Device device, std::function<std::string()> probe);

  /// Runs `call`, which may block. The operation lasts until it has returned and the event that it returns is
  /// done.
  void watch(std::string name, const std::function<Event()>& call);

  /// Forgets what is pending and stops probing. From here on, a rank that exits is no reason for alarm.
  void stand_down();

 private:
  struct Operation {
    Operation(std::string what, Roster& roster) : name(std::move(what)), waiting(roster) {}

    std::string name;
    Clock::time_point start = Clock::now();
    std::optional<Event> end;  ///< Unset while the host is still inside the call.
    Roster::Waiting waiting;
  };

  void patrol(const std::stop_token& stop);
  void inspect();
  void guard_patrol(const std::stop_token& stop);

  Roster& roster_;
  Device device_;
  std::function<std::string()> probe_;

  std::mutex mutex_;
  std::list<Operation> pending_;
  std::optional<Clock::time_point> broken_since_;
  bool stood_down_ = false;
  std::atomic<Clock::time_point> last_round_ = Clock::now();
  std::jthread sentry_, patrol_;  // In this order, the sentry still watches while the patrol ends.
};

}  // namespace wg::dist
