// Mixed precision: a policy that adds ordinary casts where values are used.
#include <freshet/precision.h>

#include <cmath>

#include "core/tensor/elements.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"

namespace freshet {

using namespace internal;

Value internal::narrowed(const Value& x) {
  return reconciled(x, x.dtype() == f32 ? graph_of(x).context.precision : x.dtype());
}

Value internal::widened(const Value& x) {
  return x.defined() && graph_of(x).context.precision != f32 ? reconciled(x, f32) : x;
}

Value internal::in_f32_if_half(const Value& x) { return is_half(x.dtype()) ? cast(x, f32) : x; }

ScopeGuard mixed_precision(Graph& graph, DType dtype, const LossScaling& scaling, Site /*site*/) {
  GraphState& state = graph_of(graph);
  const Check check(state, "mixed_precision");
  check(is_half(dtype) || dtype == f32, "it takes f16, bf16 or f32, not {}", dtype);
  check(scaling.initial >= 1 && std::isfinite(static_cast<float>(scaling.initial)) &&
            scaling.growth_interval > 0 && scaling.most_skips >= 0,
        "the loss scale ({}) and growth interval ({}) must be at least 1, and the skips ({}) at "
        "least 0",
        scaling.initial, scaling.growth_interval, scaling.most_skips);
  if (dtype != f32) state.cast = &cast_record();
  if (dtype == f16 && !state.loss_scaling.has_value()) state.loss_scaling = scaling;
  const DType before = std::exchange(state.context.precision, dtype);
  return ScopeGuard([weak = state.weak_from_this(), before] {
    if (const auto alive = weak.lock()) alive->context.precision = before;
  });
}

}  // namespace freshet
