// What the primitives' splitting rules share.
#include "ops/internal.h"

namespace freshet::internal {

int aligned_axis(const Splits& s, const Shape& shape, int axis, int rank) {
  const int own = axis + shape.rank() - rank;
  return own >= 0 && (shape[own] != 1 || s.spread().size() == 1) ? own : kWhole;
}

Way all_alike(const Splits& s) {
  return Splitting{Spreads(s.inputs.size(), s.spread()), Spreads(s.outputs.size(), s.spread())};
}

bool splits_rows(const Splits& s) {
  return s.spread().is_split() && s.spread().axis < s.shape(0).rank() - 1;
}

Way by_rows(const Splits& s) { return splits_rows(s) ? all_alike(s) : Way(); }

}  // namespace freshet::internal
