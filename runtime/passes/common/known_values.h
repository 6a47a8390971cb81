// The values that a graph has already: its constants, and the results of its nodes that have no
// effect.
#pragma once

#include <memory_resource>

#include "runtime/passes/editor.h"

namespace freshet::internal {

class KnownValues {
 public:
  /// `nodes` is about how many it will be told of.
  KnownValues(Editor& editor, std::size_t nodes) : editor_(editor), nodes_(nodes, &memory_) {}

  /// A constant in the root, described as `like` if it is new. Equal small ones are one.
  Port constant(const Tensor& tensor, const Node& like);
  /// The node's small result as a constant, if all its inputs are constants; else empty. If they
  /// have symbols, it is computed again for each binding.
  Port folded(const Node& node);

  void remember(Node& node) { nodes_.insert(&node); }
  /// A remembered node that computes the same, after the same, in the same frame and on the same
  /// device.
  Node* twin_of(Node& node) const;

 private:
  struct Hash {
    std::size_t operator()(const Node* node) const;
  };
  struct Equal {
    bool operator()(const Node* a, const Node* b) const;
  };

  Editor& editor_;
  std::map<std::string, Port> constants_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_set<Node*, Hash, Equal> nodes_;
  /// The nodes that were folded into constants with symbols, and those constants.
  std::deque<Node> drafts_;
  std::unordered_map<const Node*, Port, Hash, Equal> derived_;
};

}  // namespace freshet::internal
