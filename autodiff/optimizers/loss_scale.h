// Dynamic loss scaling, for graphs that compute in f16.
#pragma once

#include <freshet/graph.h>

#include <functional>

#include "core/ir/ir.h"

namespace freshet::internal {

/// The variables that hold the scale, and that count the steps that overflowed.
constexpr const char* kLossScale = "loss_scale";
constexpr const char* kSkippedSteps = "loss_scale/skipped_steps";

/// The f32 to multiply the loss by; empty if the graph scales no loss.
Value loss_scale(Graph& graph);

Value all_finite(const Values& values, Graph& graph);

/// Calls `step` in a branch that is taken only if the gradients of `losses` are `finite`. Otherwise
/// it puts back what `updates` wrote. Either way it runs those, and adjusts the scale.
Op unless_overflowed(const Value& finite, const Values& losses, const std::vector<Node*>& updates,
                     const std::function<Op()>& step);

}  // namespace freshet::internal
