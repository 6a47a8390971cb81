// The C++ type behind each dtype.
#pragma once

#include <freshet/dtype.h>

#include <cstdint>
#include <type_traits>

#include "core/tensor/message.h"
#include "core/tensor/numbers.h"

namespace freshet::internal {

constexpr bool is_half(DType dtype) { return dtype == f16 || dtype == bf16; }

/// Calls `function(T{})` for f32 or f64.
template <class F>
decltype(auto) visit_float(DType dtype, F&& function) {
  if (dtype == f32) return function(float{});
  require(dtype == f64, "there is no kernel for {}", dtype);
  return function(double{});
}

/// Calls `function(T{})` for an integer dtype.
template <class F>
decltype(auto) visit_integer(DType dtype, F&& function) {
  if (dtype == i32) return function(std::int32_t{});
  if (dtype == i64) return function(std::int64_t{});
  if (dtype == i8) return function(std::int8_t{});
  require(dtype == u8, "there is no kernel for {}", dtype);
  return function(std::uint8_t{});
}

/// Calls `function(T{})` for any dtype that C++ has arithmetic for.
template <class F>
decltype(auto) visit_number(DType dtype, F&& function) {
  return is_float(dtype) ? visit_float(dtype, function) : visit_integer(dtype, function);
}

/// Calls `function(T{})` for any dtype.
template <class F>
decltype(auto) visit_any(DType dtype, F&& function) {
  if (dtype == f16) return function(Half{});
  if (dtype == bf16) return function(BFloat16{});
  return dtype == boolean ? function(bool{}) : visit_number(dtype, function);
}

/// Converts `count` elements.
using Converter = void (*)(const void* from, void* to, std::int64_t count);
Converter converter(DType from, DType to);

}  // namespace freshet::internal
