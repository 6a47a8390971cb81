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

/// If a fusion can read the node's results out of its input, the copies that it would make.
using CopiesOf = StridedCopies (*)(const Signature&);
CopiesOf view_of(const Editor& editor, const Node& node);

/// Builds one node for the fusions, and replaces their members. `concat`, unless it is null, is of
/// some of their values, and is replaced too.
void add_fused(Editor& editor, const std::vector<Members>& fusions, Node* concat);

}  // namespace freshet::internal
