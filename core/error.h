// The exceptions that Widegrad throws, and the two macros that raise them with a formatted message.
#pragma once

#include <stdexcept>
#include <string>

// fmt 9 turns constexpr off for nvcc, although its C++20 code depends on it.
#if defined(__CUDACC__) && !defined(FMT_USE_CONSTEXPR)
#define FMT_USE_CONSTEXPR 1
#endif
#include <fmt/format.h>

namespace wg {

/// Any failure.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller can fix it: a bad argument, shape, setting or file.
class InputError : public Error {
 public:
  using Error::Error;
};

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

namespace detail {
[[noreturn]] void throw_input_error(fmt::string_view format, fmt::format_args args);
[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args args);

/// Lets fmt print a type through its to_string().
template <class T>
struct FormatAsString : fmt::formatter<fmt::string_view> {
  template <class Context>
  auto format(const T& value, Context& context) const {
    return fmt::formatter<fmt::string_view>::format(to_string(value), context);
  }
};
}  // namespace detail

/// Throws InputError. A message names the op, file or setting, what it got and what it needs.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<const Args&...> format, const Args&... args) {
  detail::throw_input_error(format, fmt::make_format_args(args...));
}

/// Throws Error.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... args) {
  detail::throw_error(format, fmt::make_format_args(args...));
}

}  // namespace wg

/// refuse() unless `condition` holds. The message's arguments are evaluated only on failure.
#define WG_REQUIRE(condition, ...) ((condition) ? void() : ::wg::refuse(__VA_ARGS__))

/// fail() unless `condition` holds.
#define WG_ENSURE(condition, ...) ((condition) ? void() : ::wg::fail(__VA_ARGS__))
