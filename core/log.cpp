#include <cstdlib>
#include <mutex>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <unistd.h>

#include <widegrad/core/log.h>
#include <widegrad/core/scope.h>
#include <widegrad/core/text.h>

namespace wg::logging {
namespace {

struct LogState {
  std::recursive_mutex mutex;
  spdlog::logger logger{"widegrad", std::make_shared<spdlog::sinks::stderr_color_sink_st>()};
  Level level = Level::info;
  std::string prefix;
  std::function<void(Level, std::string_view)> handler;

  LogState() {
    // On a terminal a line first erases the progress bar that may be there.
    logger.set_pattern(isatty(STDERR_FILENO) != 0 ? "\r\x1b[K%^%v%$" : "%v");
    logger.set_level(spdlog::level::trace);
    static_cast<spdlog::sinks::stderr_color_sink_st&>(*logger.sinks()[0]).set_color(spdlog::level::info, "");
    const char* name = std::getenv("WIDEGRAD_LOG");
    const std::string_view names[] = {"debug", "info", "warning", "error", "off"};
    for (int i = 0; name != nullptr && i < 5; ++i) {
      if (names[i] == name) level = static_cast<Level>(i);
    }
  }
};

// Never destroyed, so that other threads and static destructors can still log at exit.
LogState& log_state() {
  static auto& state = *new LogState;
  return state;
}

/// A message holds users' text, which must neither steer the terminal nor pass for a line of the log. Further
/// lines are set off by a margin, and in a warning or an error they begin only with a table, after a blank
/// line.
std::string safe_message(Level level, std::string_view message) {
  const size_t lines = level < Level::warning ? 0 : std::min(message.find("\n\n"), message.size());
  std::string text = printable(message.substr(0, lines), "\t");
  for (const char c : printable(message.substr(lines), "\n\t"))
    text += c == '\n' ? "\n  | " : std::string(1, c);
  return text;
}

}  // namespace

void set_level(Level level) {
  const std::lock_guard lock(log_state().mutex);
  log_state().level = level;
}

void set_prefix(std::string prefix) {
  const std::lock_guard lock(log_state().mutex);
  log_state().prefix = std::move(prefix);
}

void set_handler(std::function<void(Level, std::string_view)> handler) {
  const std::lock_guard lock(log_state().mutex);
  log_state().handler = std::move(handler);
}

static thread_local bool is_quiet = false;

void detail::quietly(const std::function<void()>& work) {
  const wg::detail::ScopeExit restore([was = std::exchange(is_quiet, true)] { is_quiet = was; });
  work();
}

void write(Level level, std::string_view line) {
  if (is_quiet) return;
  LogState& state = log_state();
  const std::lock_guard lock(state.mutex);
  if (level < state.level || level == Level::off) return;
  if (state.handler) return state.handler(level, line);
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  constexpr const char* kLabels[] = {"debug: ", "", "warning: ", "error: "};
  const auto index = static_cast<int>(level);
  state.logger.log(kLevels[index],
                   spdlog::string_view_t(state.prefix + kLabels[index] + safe_message(level, line)));
}

}  // namespace wg::logging
