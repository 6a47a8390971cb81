// The reverse sweep over a graph's frames.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

/// The gradient for each of `xs`, built in the current frame; empty where there is no path.
/// A variable is named by the port of its node. An empty seed stands for ones.
/// That of a 16-bit source may be f32. Unless the seeds are scaled, f16 ops' rules compute in f32.
Values differentiate(GraphState& graph, const Values& ys, const Values& seeds, const Ports& xs,
                     bool is_scaled);

/// Its inputs are the values to pass on, and then those that get the gradients.
const Primitive& custom_gradient_record();
/// Its attributes in a loaded graph, with a rule that fails.
Attributes without_rule(std::ptrdiff_t outputs);

}  // namespace freshet::internal
