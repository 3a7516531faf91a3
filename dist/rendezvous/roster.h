// A rank's line to the rest of its run. Ranks swap addresses over it, and learn from it who is at fault when
// a collective fails, which neither Gloo nor NCCL can say.
#pragma once

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <widegrad/dist/rendezvous/channel.h>

namespace wg::dist {

/// Starts a thread with every signal blocked, as are the threads that it starts. The program's handlers then
/// run on its own threads, and a write to a dead rank's socket is an error instead of SIGPIPE.
template <class... Args>
std::jthread background_thread(Args&&... args) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const wg::detail::ScopeExit restore([&] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); });
  return std::jthread(std::forward<Args>(args)...);
}

class Roster {
 public:
  /// While one of these exists, this rank answers a roll call by saying that it waits for the others.
  class Waiting : wg::detail::Scoped {
   public:
    explicit Waiting(Roster& roster) : count_(roster.waiting_) { ++count_; }
    ~Waiting() { --count_; }

   private:
    std::atomic<int>& count_;
  };

  /// Connects to rank 0's hub, or starts it. The first all_gather() is where the ranks meet.
  Roster(Placement placement, double timeout_seconds);
  ~Roster() { hang_up(); }

  int rank() const { return placement_.rank; }
  int size() const { return placement_.size; }
  std::chrono::milliseconds timeout() const { return timeout_; }

  /// Every rank's `text`, in rank order.
  std::vector<std::string> all_gather(std::string text);
  /// The numeric address at which the other ranks reach this one; empty when all share a machine. Collective.
  std::string find_own_address();

  /// Whether a rank has gone or been blamed. No later collective can succeed.
  bool broken() const;
  /// The message for `operation`, which began at `start` and has failed or timed out. Takes a few seconds at
  /// most to find the rank at fault.
  std::string explain(std::string_view operation, Clock::time_point start);

  /// Waits a moment for the others to finish too, so that closing connections cuts nobody's last collective
  /// short. Only the first call waits.
  void leave();
  /// Tells the others that this rank has exited, before it closes connections that may wait for them.
  void hang_up() const { channel_.hang_up(); }

 private:
  void listen();
  void send(const Message& message);
  std::optional<std::vector<std::string>> try_all_gather(std::string text, Clock::time_point deadline);

  const Placement placement_;
  const std::chrono::milliseconds timeout_;
  std::jthread hub_;  // Runs until channel_ closes, so it is declared first.
  Channel channel_;
  std::mutex sending_;
  std::atomic<int> waiting_ = 0;
  std::atomic<bool> left_ = false;

  mutable std::mutex mutex_;
  std::condition_variable heard_;
  std::optional<std::vector<std::string>> gathered_;
  std::string fault_;
  bool refused_ = false;

  std::jthread listener_;
};

}  // namespace wg::dist
