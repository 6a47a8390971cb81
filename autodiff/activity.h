// Which nodes a gradient passes through.
#pragma once

#include "core/ir.h"

namespace freshet::internal {

/// For each node, by id, whether it lies on a differentiable path from one of `xs` to one of `ys`.
std::vector<bool> active_nodes(const GraphState& graph, const Ports& xs, const Ports& ys);

}  // namespace freshet::internal
