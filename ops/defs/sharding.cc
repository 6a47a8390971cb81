// What the primitives' sharding rules share.
#include "ops/defs/internal.h"

namespace freshet::internal {

int aligned_axis(const Splits& s, const Shape& shape, int axis, int rank) {
  const int own = axis + shape.rank() - rank;
  return own >= 0 && (shape[own] != 1 || s.sharding().size() == 1) ? own : kWhole;
}

MaybeSharding all_alike(const Splits& s) {
  return OpSharding{Shardings(s.inputs.size(), s.sharding()),
                    Shardings(s.outputs.size(), s.sharding())};
}

bool splits_rows(const Splits& s) {
  return s.sharding().is_split() && s.sharding().axis < s.shape(0).rank() - 1;
}

MaybeSharding by_rows(const Splits& s) { return splits_rows(s) ? all_alike(s) : MaybeSharding(); }

}  // namespace freshet::internal
