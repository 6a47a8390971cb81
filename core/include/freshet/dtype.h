// Element types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace freshet {

/// `none` takes no memory: the library uses it for values that carry only a shape.
enum class DType : std::uint8_t { f32, f64, f16, bf16, i32, i64, u8, i8, boolean, none };

inline constexpr DType f32 = DType::f32;
inline constexpr DType f64 = DType::f64;
inline constexpr DType f16 = DType::f16;
inline constexpr DType bf16 = DType::bf16;
inline constexpr DType i32 = DType::i32;
inline constexpr DType i64 = DType::i64;
inline constexpr DType u8 = DType::u8;
inline constexpr DType i8 = DType::i8;
inline constexpr DType boolean = DType::boolean;

/// Bytes per element.
std::size_t size_of(DType dtype);
/// "f32", "bool" and so on.
std::string_view to_string(DType dtype);

constexpr std::string_view names_of(DType /*any*/) {
  return "f32 f64 f16 bf16 i32 i64 u8 i8 bool none";
}

constexpr bool is_float(DType dtype) { return dtype <= bf16; }
constexpr bool is_integer(DType dtype) { return dtype >= i32 && dtype <= i8; }

/// The C++ types that hold one element. f16 and bf16 have none: convert with `Tensor::to`.
template <class T>
concept Element =
    std::is_same_v<T, float> || std::is_same_v<T, double> || std::is_same_v<T, bool> ||
    std::is_same_v<T, std::uint8_t> || std::is_same_v<T, std::int8_t> ||
    (std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4);

/// The dtype that holds a C++ type.
template <Element T>
constexpr DType dtype_of() {
  if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? f32 : f64;
  } else if constexpr (sizeof(T) == 1) {
    if constexpr (std::is_signed_v<T>) return i8;
    return std::is_same_v<T, bool> ? boolean : u8;
  } else {
    return sizeof(T) == 4 ? i32 : i64;
  }
}

}  // namespace freshet
