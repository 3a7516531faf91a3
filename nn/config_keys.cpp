#include <algorithm>

#include <widegrad/nn/config_keys.h>
#include <widegrad/nn/config_values.h>

namespace wg::nn {

ConfigKeys::ConfigKeys(const Json& object) : source(object.source()) {
  for (const auto& [key, value] : object.members()) values[key] = value;
}

Json ConfigKeys::take(const std::string& key, const Json& fallback) {
  const Json value = at(key);
  values.erase(key);
  return value.is_null() ? fallback : value;
}

void ConfigKeys::rename(const std::string& from, const std::string& to) {
  if (const Json value = take(from); !value.is_null()) set(to, value);
}

int64_t ConfigKeys::count(const std::string& key, int64_t least, int64_t most) const {
  if (!has(key)) reject(key, "needs a value");
  return at(key).as_integer(least, most);
}

double ConfigKeys::positive(const std::string& key) const {
  if (!has(key)) reject(key, "needs a value");
  return detail::positive(at(key));
}

bool ConfigKeys::lists(const std::string& key, int64_t number) const {
  return has(key) && std::ranges::any_of(at(key).elements(),
                                         [&](const Json& each) { return each.as<int64_t>() == number; });
}

void ConfigKeys::require_multiple(const std::string& key, const std::string& divisor) const {
  if (count(key) % count(divisor) != 0)
    reject(key, fmt::format("is {}, and must be a multiple of {}, {}", count(key), name_of(divisor),
                            count(divisor)));
}

void ConfigKeys::reject(const std::string& key, std::string_view problem) const {
  refuse("{}: {} {}", source, name_of(key), problem);
}

std::string ConfigKeys::name_of(const std::string& key) const {
  const std::string where = at(key).where(), file = source + ": ";
  return where.starts_with(file) ? where.substr(file.size()) : key;
}

}  // namespace wg::nn
