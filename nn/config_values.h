// Checking and spelling the values of a model's config. Internal: it is not part of the stable API.
#pragma once

#include <cmath>

#include <widegrad/core/json.h>
#include <widegrad/core/text.h>

namespace wg::nn::detail {

/// The bounds keep a value positive and finite in fp32, in which kernels take it.
inline bool is_positive(double value) { return value >= 1e-30 && value <= 1e30; }

inline void require_positive(std::string_view field, double value) {
  WG_REQUIRE(is_positive(value), "the model's {} has to be from 1e-30 to 1e30, got {}", field, value);
}

inline double positive(const Json& value) {
  const auto number = value.as<double>();
  if (!is_positive(number)) value.reject(fmt::format("must be from 1e-30 to 1e30, got {}", number));
  return number;
}

/// Checkpoints compare a config's text, in which a whole number has no point.
inline Json stored_number(double value) {
  return value == std::trunc(value) && std::abs(value) < 1e16 ? Json(int64_t(value)) : Json(value);
}

[[noreturn]] inline void reject_unsupported(const Json& value, std::string_view supported) {
  value.reject(fmt::format("is {}, which Widegrad does not implement; it supports {}", excerpt(value.dump()),
                           supported));
}

}  // namespace wg::nn::detail
