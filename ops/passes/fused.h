// The node that stands for groups of element-wise nodes.
#pragma once

#include "ops/passes/editor.h"
#include "ops/sweep.h"

namespace freshet::internal {

/// The nodes of one sweep, each after those that it uses. They have one shape.
struct Members {
  std::vector<Node*> nodes;
  /// As `sweep_dtype` gives it.
  DType dtype;
};

/// Where a sweep finds a value: in its own array, or in what it is a part or a broadcast of.
struct View {
  Port source;
  Region region;
};
View view_of(const Editor& editor, Port port);

/// Builds one node for the sweeps, and replaces their members. `concat`, unless it is null, is of
/// some of their values, and is replaced too.
void add_fused(Editor& editor, const std::vector<Members>& sweeps, Node* concat);

}  // namespace freshet::internal
