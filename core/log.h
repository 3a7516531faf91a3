// Log lines on standard error. spdlog does the work, and stays out of this header.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <fmt/format.h>

namespace wg::logging {

enum class Level { debug, info, warning, error, off };

/// The default is info, or what the environment variable WIDEGRAD_LOG names.
void set_level(Level level);

/// Starts every later line with `prefix`, such as "rank 2: ".
void set_prefix(std::string prefix);

/// Sends lines to `handler` instead of standard error. An empty handler restores the default.
void set_handler(std::function<void(Level, std::string_view)> handler);

/// On standard error, control characters are escaped and further lines get a margin.
void write(Level level, std::string_view line);

namespace detail {
/// Calls `work`, and drops the lines that it logs on this thread. It is for a first look at what is read
/// again later.
void quietly(const std::function<void()>& work);
}  // namespace detail

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
}
template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}
template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::warning, fmt::format(format, std::forward<Args>(args)...));
}
template <class... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::error, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace wg::logging
