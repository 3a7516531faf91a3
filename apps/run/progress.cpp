#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include <sys/ioctl.h>
#include <unistd.h>

#include <widegrad/apps/run/progress.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::train {
namespace {

std::atomic<bool> progress_showing = false;

bool stderr_is_terminal() {
  const char* term = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (term == nullptr || std::string_view(term) != "dumb");
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string label, int64_t total, int64_t done, Unit unit)
    : label_(std::move(label)),
      total_(total),
      first_(done),
      unit_(unit),
      active_(!progress_showing.exchange(true)),
      terminal_(stderr_is_terminal()) {}

Progress::~Progress() {
  if (!active_) return;
  if (terminal_ && shown_) std::fputs("\n", stderr);
  progress_showing = false;
}

void Progress::update(int64_t done, std::string_view note) {
  const auto now = Clock::now();
  const double since = std::chrono::duration<double>(now - last_).count();
  // Work that ends before its first line is due prints nothing at all.
  const bool due = since >= (terminal_ ? 0.1 : shown_ ? 10 : 2) || (shown_ && done == total_);
  if (!active_ || !due) return;
  last_ = now;
  shown_ = true;

  const auto amount = [&](int64_t n) { return unit_ == Unit::bytes ? format_bytes(n) : std::to_string(n); };
  std::string text = fmt::format("{}/{}", amount(done), amount(total_));
  const double elapsed = std::chrono::duration<double>(now - start_).count();
  if (done >= total_) {
    text += " in " + format_duration(elapsed);
  } else if (done > first_) {
    text += " ETA " + format_duration(elapsed * double(total_ - done) / double(done - first_));
  }
  if (!note.empty()) text += fmt::format(" | {}", note);
  if (!terminal_) return logging::info("{} {}", label_, text);

  // One column stays free, because a line that wraps cannot be redrawn.
  const size_t columns = terminal_columns() - 1, used = label_.size() + text.size() + 4;
  const size_t width = std::clamp<size_t>(columns - std::min(columns, used), 8, 30);
  const double share = std::clamp(double(done) / double(std::max<int64_t>(total_, 1)), 0.0, 1.0);
  const std::string filled(static_cast<size_t>(share * double(width)), '=');
  const std::string line = fmt::format("{} [{:<{}}] {}", label_, filled, width, text).substr(0, columns);
  // The cursor goes back to the margin, so that a log line takes the bar's place and the bar follows it down.
  std::fputs(fmt::format("\r{}\x1b[K\r", line).c_str(), stderr);
}

}  // namespace wg::train
