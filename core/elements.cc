// Dtype facts and element conversion.
#include "core/elements.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace freshet {

std::size_t size_of(DType dtype) {
  static constexpr std::array<std::size_t, 9> kSizes{4, 8, 2, 2, 4, 8, 1, 1, 0};
  return kSizes.at(static_cast<std::size_t>(dtype));
}

std::string_view to_string(DType dtype) {
  static constexpr std::array kNames{"f32", "f64", "f16",  "bf16", "i32",
                                     "i64", "u8",  "bool", "none"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

namespace internal {
namespace {

/// `bits >> shift`, rounded to nearest with ties to even.
std::uint32_t round_shift(std::uint32_t bits, std::uint32_t shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

/// Narrows toward zero and sets the last bit if that lost anything, so that rounding the result
/// again to 16 bits gives what rounding `value` once would.
float round_to_odd(double value) {
  auto narrow = static_cast<float>(value);
  if (std::isnan(value) || narrow == value) return narrow;
  if (std::abs(narrow) > std::abs(value)) narrow = std::nextafter(narrow, 0.0F);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(narrow) | 1U);
}

template <class To, class From>
To convert(From value) {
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

template <class F>
Converter visit_any(DType dtype, F function) {
  if (dtype == f16) return function(Half{});
  if (dtype == bf16) return function(BFloat16{});
  return dtype == boolean ? function(bool{}) : visit_number(dtype, function);
}

}  // namespace

Half Half::from(float value) {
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
}

float Half::widen() const {
  const std::uint32_t rest = bits & 0x7fffU;
  float magnitude = static_cast<float>(rest) * 0x1p-24F;
  if (rest >= 0x400U) {
    magnitude = std::bit_cast<float>((rest << 13U) + ((rest >= 0x7c00U ? 224U : 112U) << 23U));
  }
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

BFloat16 BFloat16::from(float value) {
  if (std::isnan(value)) return {0x7fc0};
  return {static_cast<std::uint16_t>(round_shift(std::bit_cast<std::uint32_t>(value), 16))};
}

float BFloat16::widen() const { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

Converter converter(DType from, DType to) {
  return visit_any(from, [to]<class From>(From) {
    return visit_any(to, []<class To>(To) -> Converter {
      return [](const void* source, void* target, std::int64_t count) {
        for (std::int64_t i = 0; i < count; ++i) {
          static_cast<To*>(target)[i] = convert<To>(static_cast<const From*>(source)[i]);
        }
      };
    });
  });
}

}  // namespace internal
}  // namespace freshet
