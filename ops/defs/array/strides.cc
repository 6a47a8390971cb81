// Index spaces over strided arrays.
#include "ops/defs/array/strides.h"

namespace freshet::internal {

Strides strides_of(const Shape& shape, int rank) {
  Strides strides{};
  std::int64_t stride = 1;
  for (int i = 1; i <= shape.rank(); ++i) {
    strides[rank - i] = shape[-i] == 1 ? 0 : stride;
    stride *= shape[-i];
  }
  return strides;
}

std::vector<Axis> merged_axes(const Shape& shape, const std::vector<Strides>& arrays) {
  std::vector<Axis> axes;
  for (int i = shape.rank() - 1; i >= 0; --i) {
    if (shape[i] == 1) continue;
    Axis axis{shape[i]};
    bool merges = !axes.empty();
    for (std::size_t k = 0; k < arrays.size(); ++k) {
      axis.strides[k] = arrays[k][i];
      merges = merges && axis.strides[k] == axes.back().strides[k] * axes.back().size;
    }
    if (merges) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

Offsets offsets_in(std::span<const Axis> axes, std::int64_t number) {
  Offsets offsets{};
  for (std::size_t i = 0; number > 0; ++i) {
    const std::int64_t index = number % axes[i].size;
    for (std::size_t k = 0; k < offsets.size(); ++k) offsets[k] += index * axes[i].strides[k];
    number /= axes[i].size;
  }
  return offsets;
}

}  // namespace freshet::internal
