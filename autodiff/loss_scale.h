// Dynamic loss scaling, for graphs that compute in f16.
#pragma once

#include <freshet/graph.h>

#include <functional>

#include "core/ir.h"

namespace freshet::internal {

/// The variable that counts them.
constexpr const char* kSkippedSteps = "loss_scale/skipped_steps";

/// The f32 to multiply the loss by; empty if the graph scales no loss.
Value loss_scale(Graph& graph);

/// Calls `step` in a branch that is taken only if all of `gradients` are finite. Otherwise it puts
/// back what `updates` wrote. Either way it runs those, and adjusts the scale.
Op unless_overflowed(const Values& gradients, const std::vector<Node*>& updates,
                     const std::function<Op()>& step);

}  // namespace freshet::internal
