// A reduction as stages.
#include "ops/defs/reduce/folds.h"

namespace freshet::internal {

std::vector<Stage> stages_for(const Shape& input, const Shape& result) {
  if (input.elements() == 0) return {{1, 0, result.elements()}};
  std::vector<Stage> stages;
  std::int64_t kept = 1;
  for (int axis = 0; axis < input.rank(); ++axis) {
    const int from_end = axis - input.rank();
    if (-from_end <= result.rank() && result[from_end] == input[axis]) {
      kept *= input[axis];
      continue;
    }
    if (stages.empty() || stages.back().outer != kept) stages.push_back({kept, 1, 0});
    stages.back().rows *= input[axis];
    stages.back().columns = input.axes(axis + 1, input.rank()).elements();
  }
  if (stages.empty()) stages.push_back({1, 1, kept});
  return stages;
}

}  // namespace freshet::internal
