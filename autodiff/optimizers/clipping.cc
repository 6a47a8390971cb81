// The global norm of gradients, and clipping by it.
#include <freshet/optimizers.h>

#include "autodiff/optimizers/sparse.h"
#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

Value wide_norm(Values values) {
  first_graph(values, "global_norm");
  for (Value& value : values) value = Slope::of(value).values;
  return sqrt(total_of_squares(values));
}

}  // namespace

Value global_norm(const Values& values, Site /*site*/) {
  const Value norm = wide_norm(values);
  return cast(select(norm == 0, 0, norm), values[0].dtype() == f64 ? f64 : f32);  // with gradient 0
}

Values clip_by_global_norm(const Values& values, const Operand& limit) {
  const Value norm = wide_norm(values);
  const Value bound = cast(limit.to_value(norm.graph(), f64), f64);
  const Value scale = select(norm <= bound, 1, bound / norm);
  Values clipped;
  for (const Value& value : values) {
    const Value wide = in_f32_if_half(value);
    clipped.push_back(cast(wide * cast(scale, wide.dtype()), value.dtype()));
  }
  return clipped;
}

}  // namespace freshet
