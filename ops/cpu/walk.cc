// Walking several strided arrays in step.
#include "ops/cpu/walk.h"

namespace freshet::internal::cpu {

Walk::Walk(const Shape& shape, const std::vector<Strides>& arrays)
    : axes_(merged_axes(shape, arrays)) {
  axes_.resize(std::max<std::size_t>(axes_.size(), 2));
  for (std::size_t i = 1; i < axes_.size(); ++i) rows_ *= axes_[i].size;
}

}  // namespace freshet::internal::cpu
