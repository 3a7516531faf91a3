// Numbers as people read them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace wg {

/// Such as "42s", "3m05s" or "2h10m".
std::string format_duration(double seconds);
/// Such as "512 B" or "1.50 GiB".
std::string format_bytes(int64_t bytes);
/// Such as "124,439,808".
std::string format_count(int64_t count);
/// Such as "1 step" or "2,000 steps".
std::string format_count(int64_t count, std::string_view noun);

}  // namespace wg
