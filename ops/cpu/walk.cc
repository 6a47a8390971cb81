// Walking several strided arrays in step.
#include "ops/cpu/walk.h"

namespace freshet::internal::cpu {

Strides strides_of(const Shape& shape, int rank) {
  Strides strides{};
  std::int64_t stride = 1;
  for (int i = 1; i <= shape.rank(); ++i) {
    strides[rank - i] = shape[-i] == 1 ? 0 : stride;
    stride *= shape[-i];
  }
  return strides;
}

Walk::Walk(const Shape& shape, const std::vector<Strides>& arrays) {
  for (int i = shape.rank() - 1; i >= 0; --i) {
    if (shape[i] == 1) continue;
    Axis axis{shape[i]};
    bool merges = !axes_.empty();
    for (std::size_t k = 0; k < arrays.size(); ++k) {
      axis.strides[k] = arrays[k][i];
      merges = merges && axis.strides[k] == axes_.back().strides[k] * axes_.back().size;
    }
    if (merges) {
      axes_.back().size *= axis.size;
    } else {
      axes_.push_back(axis);
    }
  }
  axes_.resize(std::max<std::size_t>(axes_.size(), 2));
  for (std::size_t i = 1; i < axes_.size(); ++i) rows_ *= axes_[i].size;
}

Walk::Offsets Walk::offsets_of(std::int64_t number, std::size_t from_axis) const {
  Offsets offsets{};
  for (std::size_t i = from_axis; number > 0; ++i) {
    const std::int64_t index = number % axes_[i].size;
    for (std::size_t k = 0; k < offsets.size(); ++k) offsets[k] += index * axes_[i].strides[k];
    number /= axes_[i].size;
  }
  return offsets;
}

}  // namespace freshet::internal::cpu
