// The 16-bit floats, and conversion of one element between types, alike on every device.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/tensor/portable.h"

namespace freshet::internal {

/// `bits >> shift`, rounded to nearest with ties to even.
constexpr std::uint32_t round_shift(std::uint32_t bits, std::uint32_t shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

/// IEEE binary16. Conversion rounds to nearest, ties to even.
struct Half {
  std::uint16_t bits;

  FRESHET_HD static Half from(float value) {
#ifdef __CUDA_ARCH__
    std::uint16_t narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
    return {narrow};
#else
    const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16U) & 0x8000U;
    const float magnitude = std::abs(value);
    std::uint32_t rest = 0x7e00U;  // NaN
    if (magnitude >= 65520.0F) {
      rest = 0x7c00U;
    } else if (magnitude >= 0x1p-14F) {
      rest = round_shift(std::bit_cast<std::uint32_t>(magnitude) - (112U << 23U), 13);
    } else if (!std::isnan(value)) {
      rest = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
    }
    return {static_cast<std::uint16_t>(sign | rest)};
#endif
  }

  FRESHET_HD float widen() const {
#ifdef __CUDA_ARCH__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
#else
    const std::uint32_t rest = bits & 0x7fffU;
    float magnitude = static_cast<float>(rest) * 0x1p-24F;
    if (rest >= 0x400U) {
      magnitude = std::bit_cast<float>((rest << 13U) + ((rest >= 0x7c00U ? 224U : 112U) << 23U));
    }
    return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
#endif
  }
};

/// The upper half of a float.
struct BFloat16 {
  std::uint16_t bits;

  FRESHET_HD static BFloat16 from(float value) {
    if (std::isnan(value)) return {0x7fc0};
    return {static_cast<std::uint16_t>(round_shift(std::bit_cast<std::uint32_t>(value), 16))};
  }
  FRESHET_HD float widen() const { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }
};

template <class T>
FRESHET_HD bool is_nan_number(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::isnan(value);
  } else {
    return false;
  }
}

/// Narrows toward zero and sets the last bit if that lost anything, so that rounding the result
/// again to 16 bits gives what rounding `value` once would.
FRESHET_HD float round_to_odd(double value) {
  const auto narrow = static_cast<float>(value);
  if (std::isnan(value) || narrow == value) return narrow;
  const std::uint32_t overshoot = std::abs(narrow) > std::abs(value) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(narrow) - overshoot) | 1U);
}

/// Floats round to nearest, or toward zero into an integer's range.
template <class To, class From>
FRESHET_HD To convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(value.widen());
  } else if constexpr (std::is_class_v<To> && std::is_same_v<From, float>) {
    return To::from(value);
  } else if constexpr (std::is_class_v<To>) {
    return To::from(round_to_odd(static_cast<double>(value)));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return value >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace freshet::internal
