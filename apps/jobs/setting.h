// Setting: a field of a job that knows whether it was given.
#pragma once

#include <concepts>
#include <utility>

namespace wg::train {

template <class T>
struct Default {
  T value;
};
template <class T>
Default(T) -> Default<T>;

/// Give it a value as you would a T. One that is left out keeps the value of the job's run or, for a new run,
/// its default.
template <class T>
class Setting {
 public:
  Setting(Default<T> fallback) : value_(std::move(fallback.value)), given_(false) {}
  Setting(T value) : value_(std::move(value)) {}
  template <std::convertible_to<T> U>
  requires std::is_class_v<T> Setting(const U& value) : value_(value) {}

  bool given() const { return given_; }
  const T& operator*() const { return value_; }
  const T* operator->() const { return &value_; }
  operator const T&() const { return value_; }

 private:
  T value_;
  bool given_ = true;
};

}  // namespace wg::train
