// Index spaces over strided arrays, on any device.
#pragma once

#include <array>
#include <vector>

#include "ops/defs/elementwise/elementwise.h"

namespace freshet::internal {

using Strides = std::array<std::int64_t, Shape::kMaxRank>;

/// The strides of a dense array of `shape`, along the last axes of `rank`; 0 where it broadcasts.
Strides strides_of(const Shape& shape, int rank);

/// The most arrays that are walked in step, and a number for each.
constexpr int kMaxArrays = 24;
using Offsets = std::array<std::int64_t, kMaxArrays>;

struct Axis {
  std::int64_t size = 1;
  Offsets strides{};
};

/// The axes of `shape`, innermost first, merged wherever all arrays allow. None has size 1.
std::vector<Axis> merged_axes(const Shape& shape, const std::vector<Strides>& arrays);
/// Where each array has the element of that number.
Offsets offsets_in(std::span<const Axis> axes, std::int64_t number);

}  // namespace freshet::internal
