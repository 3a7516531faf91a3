#include <atomic>
#include <cerrno>
#include <csignal>
#include <map>
#include <mutex>
#include <string_view>

#include <unistd.h>

#include <widegrad/apps/run/signals.h>
#include <widegrad/dist/launch.h>

namespace wg::train {
namespace {

std::atomic<bool> stop_signal_received = false;
std::mutex stop_signal_mutex;
int stop_signal_scopes = 0;
std::map<int, struct sigaction> displaced_handlers;
std::string_view stop_notice;

/// A step can be long, so the user hears at once that the signal arrived.
void on_stop_signal(int /*signal*/) {
  if (stop_signal_received.exchange(true)) return;
  const int interrupted_error = errno;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, stop_notice.data(), stop_notice.size());
  errno = interrupted_error;
}

}  // namespace

StopSignals::StopSignals(std::string_view notice) {
  const std::lock_guard lock(stop_signal_mutex);
  if (stop_signal_scopes++ > 0) return;
  stop_notice = notice;
  struct sigaction action = {};
  action.sa_handler = on_stop_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : dist::stop_signals()) sigaction(signal, &action, &displaced_handlers[signal]);
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(stop_signal_mutex);
  if (--stop_signal_scopes > 0) return;
  for (const auto& [signal, action] : displaced_handlers) sigaction(signal, &action, nullptr);
  displaced_handlers.clear();
  stop_signal_received = false;
}

bool StopSignals::received() { return stop_signal_received; }

}  // namespace wg::train
