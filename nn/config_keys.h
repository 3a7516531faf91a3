// The keys of a config while it is read or written. Each value remembers where it came from, so an error
// names it as its file does.
#pragma once

#include <widegrad/core/json.h>

namespace wg::nn {

struct ConfigKeys {
  ConfigKeys() = default;
  explicit ConfigKeys(const Json& object);

  /// Null if it is absent.
  Json at(const std::string& key) const { return values.contains(key) ? values.at(key) : Json(); }
  bool has(const std::string& key) const { return !at(key).is_null(); }
  void set(const std::string& key, const Json& value) { values[key] = value; }
  /// Removes a key, and returns its value or, for null, `fallback`.
  Json take(const std::string& key, const Json& fallback = {});
  /// Does nothing if `from` is absent or null.
  void rename(const std::string& from, const std::string& to);

  // Each refuses a value of another kind.
  int64_t count(const std::string& key, int64_t least = 1, int64_t most = 1 << 20) const;
  double positive(const std::string& key) const;
  /// Null is false.
  bool flag(const std::string& key) const { return has(key) && at(key).as<bool>(); }
  /// Whether the list under `key` has this number.
  bool lists(const std::string& key, int64_t number) const;

  void require_multiple(const std::string& key, const std::string& divisor) const;
  /// Throws InputError with the source, the key and `problem`, such as "must be even".
  [[noreturn]] void reject(const std::string& key, std::string_view problem) const;
  /// What the source calls a key that may have been renamed.
  std::string name_of(const std::string& key) const;

  std::map<std::string, Json> values;
  std::string source;
};

}  // namespace wg::nn
