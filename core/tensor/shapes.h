// Reasoning about shapes with unknown sizes.
#pragma once

#include <freshet/shape.h>

#include <cstdint>

namespace freshet::internal {

constexpr std::int64_t kUnknown = Shape::kUnknown;

/// Whether two sizes or shapes can turn out equal.
constexpr bool compatible(std::int64_t a, std::int64_t b) { return a == b || a < 0 || b < 0; }
bool compatible(const Shape& a, const Shape& b);
/// All that is known of two compatible shapes that must be equal.
Shape refine(const Shape& a, const Shape& b);
/// What two shapes of one rank have in common.
Shape relax(const Shape& a, const Shape& b);
/// NumPy's broadcasting; an error if there is none.
Shape broadcast(const Shape& a, const Shape& b);

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return (a / b) + (a % b > 0 ? 1 : 0);
}

}  // namespace freshet::internal
