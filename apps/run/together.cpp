#include <atomic>
#include <future>

#include <widegrad/apps/run/signals.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/core/file.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/rendezvous/placement.h>

namespace wg::train {

std::vector<std::string> together(dist::Communicator& communicator, std::string_view label,
                                  const std::function<std::string()>& action) {
  if (communicator.size() == 1) return {action()};
  // The last character says how it went.
  std::string outcome;
  try {
    outcome = action() + '+';
  } catch (const InputError& error) {
    outcome = std::string(error.what()) + 'i';
  } catch (const OutOfMemory& error) {
    outcome = std::string(error.what()) + 'm';
  } catch (const std::exception& error) {
    outcome = std::string(error.what()) + 'e';
  }
  std::vector<std::string> texts = communicator.all_gather_text(outcome, label);
  for (std::string& text : texts) {
    const char kind = text.back();
    text.pop_back();
    if (kind == 'i') throw InputError(text);
    if (kind == 'm') throw OutOfMemory(text);
    if (kind == 'e') throw Error(text);
  }
  return texts;
}

void on_first_rank(dist::Communicator& communicator, std::string_view label,
                   const std::function<void()>& action) {
  together(communicator, label, [&] {
    if (communicator.rank() == 0) action();
    return std::string();
  });
}

void await_path(const std::filesystem::path& path, const dist::Communicator& communicator) {
  // The other ranks wait meanwhile.
  const double patience = communicator.size() == 1 ? 0 : std::min(90.0, dist::read_timeout({}) / 2);
  for (int tenths = 0; !path_exists(path); ++tenths) {
    WG_REQUIRE(tenths < 10 * patience, "rank {} cannot see {}; use a file system that all ranks share",
               communicator.rank(), shown_path(path));
    if (tenths == 30) logging::warning("waiting for {} to appear on this machine", shown_path(path));
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    // Opening a folder makes an NFS client ask whether it has changed.
    for (auto above = std::filesystem::absolute(path); above.has_relative_path();) {
      std::error_code ignored;
      const std::filesystem::directory_iterator opened(above = above.parent_path(), ignored);
    }
  }
}

std::vector<std::string> together_without_timeout(
    dist::Communicator& communicator, std::string_view label,
    const std::function<std::string(const std::function<bool()>&)>& action) {
  if (communicator.size() == 1) return {action(StopSignals::received)};
  std::atomic<bool> stop = false;
  std::future<std::string> result =
      std::async(std::launch::async, [&] { return action([&] { return stop.load(); }); });
  // If a collective throws, the future's destructor waits for the action.
  const wg::detail::ScopeExit abandon([&] { stop = true; });
  for (bool busy = true; busy;) {
    const bool done = result.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready;
    const std::string own = {done ? '-' : 'b', StopSignals::received() ? 's' : '-'};
    busy = false;
    for (const std::string& state : communicator.all_gather_text(own, label)) {
      busy = busy || state[0] == 'b';
      if (state[1] == 's') stop = true;
    }
  }
  WG_ENSURE(!stop, "interrupted");
  return together(communicator, label, [&] { return result.get(); });
}

}  // namespace wg::train
