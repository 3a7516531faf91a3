#include <ostream>

#include <widegrad/core/dtype.h>

namespace wg {
namespace {
constexpr std::string_view kDTypeNames[] = {"fp32",  "bf16",  "fp16",  "fp64", "int64",
                                            "int32", "int16", "uint8", "int8"};
}

std::string to_string(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < std::size(kDTypeNames) ? std::string(kDTypeNames[index])
                                        : fmt::format("dtype number {}", index);
}

void detail::refuse_dtype(const char* who, DType dtype) { refuse("{} does not take {}", who, dtype); }

DType parse_dtype(std::string_view name) {
  for (size_t i = 0; i < std::size(kDTypeNames); ++i) {
    if (kDTypeNames[i] == name) return static_cast<DType>(i);
  }
  refuse("unknown dtype '{}'; the float dtypes are fp32, bf16 and fp16", name);
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

}  // namespace wg
