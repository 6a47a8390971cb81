// The values that follow from constants and from variables that the step does not write.
#pragma once

#include "runtime/passes/editor.h"

namespace freshet::internal {

class Settled {
 public:
  /// It finds none in a graph without products.
  explicit Settled(Editor& editor);

  bool has(const Node& node) const { return size_of(node) > 0; }
  /// Of the variables and constants that they start from.
  std::size_t bytes() const { return bytes_; }

 private:
  /// The nodes that it takes, counted as a tree; or 0 if it is not settled.
  int size_of(const Node& node) const { return node.id < std::ssize(sizes_) ? sizes_[node.id] : 0; }
  int count(const Node& node) const;
  void visit(const Frame& frame);

  Editor& editor_;
  std::set<const Node*> written_;
  std::vector<int> sizes_;
  std::size_t bytes_ = 0;
};

}  // namespace freshet::internal
