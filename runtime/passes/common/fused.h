// The node that stands for groups of element-wise nodes.
#pragma once

#include "ops/defs/elementwise/fusion.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {

/// The nodes of one fusion, each after those that it uses. They have one shape.
struct Members {
  std::vector<Node*> nodes;
  /// As `fusion_dtype` gives it.
  DType dtype;
};

/// Where a fusion finds a value: in its own array, or in what it is a part or a broadcast of.
struct View {
  Port source;
  Region region;
};
View view_of(const Editor& editor, Port port);

/// Builds one node for the fusions, and replaces their members. `concat`, unless it is null, is of
/// some of their values, and is replaced too.
void add_fused(Editor& editor, const std::vector<Members>& fusions, Node* concat);

}  // namespace freshet::internal
