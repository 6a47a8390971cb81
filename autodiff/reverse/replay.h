// Recomputation: copies of forward nodes, which gradients use in place of the originals.
#pragma once

#include <unordered_map>

#include "core/ir/ir.h"

namespace freshet::internal {

class Replay {
 public:
  explicit Replay(GraphState& graph) : graph_(graph) {}

  /// Copies the nodes of `frame` into the current frame, which mirrors it, where `capture` then
  /// finds them. Reads, writes, random keys and stateful ops are not repeated: their values are
  /// saved.
  void copy_nodes(const Frame& frame);

  /// A new frame inside the current one that can use the values of `forward` and of its copy.
  Frame* mirror_of(Frame* forward, bool reversed);

 private:
  Port visible(Port port);
  void note_copy(Node& original, Node* copy);
  void copy(Node& node);
  void copy_construct(Node& owner);

  GraphState& graph_;

  std::unordered_map<const Frame*, Frame*> frames_;
};

}  // namespace freshet::internal
