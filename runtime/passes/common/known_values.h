// The values that a graph has already: its constants, and the results of its pure nodes.
#pragma once

#include "runtime/passes/editor.h"

namespace freshet::internal {

class KnownValues {
 public:
  explicit KnownValues(Editor& editor) : editor_(editor) {}

  /// A constant in the root, described as `like` if it is new. Equal scalars and shapes are one.
  Port constant(const Tensor& tensor, const Node& like);
  /// The node's small result as a constant, if all its inputs are constants; else empty.
  Port folded(const Node& node);

  void remember(Node& node);
  /// A remembered node that computes the same, in the same frame and on the same device.
  Node* twin_of(const Node& node) const;

 private:
  Editor& editor_;
  std::map<std::string, Port> constants_;
  /// By node id: the last remembered node whose newest input it is, and for a remembered node, the
  /// one before it in that list.
  std::vector<Node*> last_user_;
  std::vector<Node*> previous_;
};

}  // namespace freshet::internal
