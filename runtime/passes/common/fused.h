// The node that stands for groups of element-wise nodes.
#pragma once

#include "ops/defs/elementwise/fusion.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {

/// The nodes of one fusion, each after those that it uses. They have one space.
struct Members {
  std::vector<Node*> nodes;
  /// As `fusion_dtype` gives it.
  DType dtype;
};

/// A member is element-wise, or else a sum over all axes but the last, which no other member uses.
bool is_any_sum(const Node& node);
const Shape& space_of(const Node& member);
std::span<const Port> operands_of(const Node& member);

/// If a fusion can read the node's results out of its input, the copies that it would make.
using CopiesOf = StridedCopies (*)(const Signature&);
CopiesOf view_of(const Editor& editor, const Node& node);

/// Builds one node for the fusions, and replaces their members. `concat`, unless it is null, is of
/// some of their values, and is replaced too.
void add_fused(Editor& editor, const std::vector<Members>& fusions, Node* concat);

bool is_fusible(const Editor& editor, const Node& node);
/// If a fusion can take the node's sum, the dtype that it adds in.
std::optional<DType> sum_dtype(const Editor& editor, const Node& node);
void prepare_for_fusion(Editor& editor);

}  // namespace freshet::internal
