// Which nodes a gradient passes through.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

/// A value for each node that exists now. Its memory reaches back only as far as it is written, so
/// a small gradient in a large graph stays cheap.
template <class T>
class ByAge {
 public:
  ByAge(const GraphState& graph, T otherwise)
      : newest_(std::ssize(graph.nodes) - 1), otherwise_(otherwise) {}

  T get(int id) const {
    return id <= newest_ && newest_ - id < std::ssize(values_) ? values_[newest_ - id] : otherwise_;
  }
  /// Gives what it was.
  T exchange(int id, T value) {
    if (newest_ - id >= std::ssize(values_)) values_.resize(newest_ - id + 1, otherwise_);
    return std::exchange(values_[newest_ - id], value);
  }

 private:
  std::ptrdiff_t newest_;
  T otherwise_;
  std::vector<T> values_;
};

/// For each node, 1 if it lies on a path of floats from one of `xs` to one of `ys`.
ByAge<std::uint8_t> active_nodes(const GraphState& graph, const Ports& xs, const Ports& ys);

}  // namespace freshet::internal
