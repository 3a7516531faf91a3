// The rules by which a run reads and tokenizes its data. It keeps those that it began with.
#pragma once

#include <widegrad/apps/data/read_options.h>
#include <widegrad/apps/run/manifest.h>

namespace wg::train {

/// A run of the first rules is known by lacking this setting.
inline constexpr const char* kRulesSetting = "data-rules";

/// Those of the run that `saved` is from, or the current ones if there is none.
inline data::Rules rules_of(const std::optional<Manifest>& saved) {
  if (!saved) return data::Rules::current;
  const auto rules = saved->settings.find(kRulesSetting);
  if (rules == saved->settings.end()) return data::Rules::first;
  const std::string current = std::to_string(static_cast<int>(data::Rules::current));
  WG_REQUIRE(
      rules->second == current,
      "the run reads its data by rules of version {}, and this release knows up to {}; use a newer one",
      rules->second, current);
  return data::Rules::current;
}

}  // namespace wg::train
