// For whatever has to be undone at the end of a scope. Internal.
#pragma once

#include <functional>

namespace wg::detail {

/// The base of a class whose destructor undoes something, and which therefore cannot be copied or moved.
struct Scoped {
  Scoped() = default;
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
};

/// Runs a function when it is destroyed.
struct [[nodiscard]] ScopeExit : Scoped {
  explicit ScopeExit(std::function<void()> at_exit) : action(std::move(at_exit)) {}
  ~ScopeExit() { action(); }
  std::function<void()> action;
};

}  // namespace wg::detail
