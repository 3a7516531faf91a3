// Element types, and the one switch that turns a DType into a C++ type.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include <widegrad/core/error.h>
#include <widegrad/core/half.h>

namespace wg {

/// Kernels compute on fp32, bf16 and fp16. The others hold ids, counters and foreign files: they can be
/// copied and cast.
enum class DType : uint8_t { fp32, bf16, fp16, fp64, int64, int32, int16, uint8, int8 };

namespace detail {
/// Ends a switch over dtypes. Those have no default, so that the compiler finds each when a dtype is added.
[[noreturn]] void refuse_dtype(const char* who, DType dtype);
}  // namespace detail

/// Calls `f` with a value of the C++ type that `dtype` names.
template <class F>
constexpr decltype(auto) visit_dtype(DType dtype, F&& f) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type
  switch (dtype) {
    case DType::fp32:
      return f(float{});
    case DType::bf16:
      return f(BFloat16{});
    case DType::fp16:
      return f(Float16{});
    case DType::fp64:
      return f(double{});
    case DType::int64:
      return f(int64_t{});
    case DType::int32:
      return f(int32_t{});
    case DType::int16:
      return f(int16_t{});
    case DType::uint8:
      return f(uint8_t{});
    case DType::int8:
      return f(int8_t{});
  }
  detail::refuse_dtype("visit_dtype", dtype);
  // NOLINTEND(bugprone-branch-clone)
}

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) return DType::fp32;
  if constexpr (std::is_same_v<T, BFloat16>) return DType::bf16;
  if constexpr (std::is_same_v<T, Float16>) return DType::fp16;
  if constexpr (std::is_same_v<T, double>) return DType::fp64;
  // By size, since long and long long are different types.
  constexpr bool kInteger = std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) > 1 && sizeof(T) <= 8;
  if constexpr (std::is_same_v<T, int8_t>) return DType::int8;
  if constexpr (kInteger) return sizeof(T) == 8 ? DType::int64 : sizeof(T) == 4 ? DType::int32 : DType::int16;
  static_assert(kInteger || std::is_same_v<T, float> || std::is_same_v<T, BFloat16> ||
                    std::is_same_v<T, Float16> || std::is_same_v<T, double> || std::is_same_v<T, uint8_t> ||
                    std::is_same_v<T, int8_t>,
                "no DType holds this type");
  return DType::uint8;
}

/// Converts one element. The 16-bit floats go through fp32.
template <class To, class From>
WG_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_class_v<To> || std::is_class_v<From>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

/// Bytes per element.
constexpr int64_t size_of(DType dtype) {
  return visit_dtype(dtype, [](auto element) { return static_cast<int64_t>(sizeof element); });
}

/// True for the dtypes that kernels compute on: fp32, bf16 and fp16.
constexpr bool is_float(DType dtype) {
  return dtype == DType::fp32 || dtype == DType::bf16 || dtype == DType::fp16;
}

/// Picks by a float dtype, and refuses any other in the name of `who`.
template <class T>
constexpr T for_float(const char* who, DType dtype, T fp32, T bf16, T fp16) {
  if (dtype == DType::fp32) return fp32;
  if (dtype == DType::bf16) return bf16;
  if (dtype == DType::fp16) return fp16;
  detail::refuse_dtype(who, dtype);
}

/// `dtype`, for code that handles exactly the three floats.
constexpr DType require_float(const char* who, DType dtype) {
  return for_float(who, dtype, dtype, dtype, dtype);
}

/// The dtype of a result made from two floats: theirs if they agree, otherwise fp32.
constexpr DType promote(DType a, DType b) { return a == b ? a : DType::fp32; }

std::string to_string(DType dtype);
DType parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace wg

template <>
struct fmt::formatter<wg::DType> : wg::detail::FormatAsString<wg::DType> {};
