// Recomputation: copies of forward nodes, which gradients use in place of the originals.
#pragma once

#include <unordered_map>

#include "core/build/cloner.h"

namespace freshet::internal {

/// `copy_nodes` copies into the current frame, which mirrors the original, and where `capture` then
/// finds the copies. Reads, writes, random keys and stateful ops are not repeated: their values are
/// saved.
class Replay final : public Cloner {
 public:
  using Cloner::Cloner;

  /// A new frame inside the current one that can use the values of `forward` and of its copy.
  Frame* mirror_of(Frame* forward, bool reversed);

 private:
  void copy(Node& node) override;
  Ports copies_of(Port port, const Node& user) override;
  void note_copies(Node& original, const std::vector<Node*>& copies) override;
  Frame* open(Frame& frame) override;
  /// A copied loop takes the original's trip count, and need not test anything.
  Port condition_of(Node& owner) override {
    return copies_of(owner.role == Role::loop ? Port{&owner} : owner.inputs[0], owner)[0];
  }

  std::unordered_map<const Frame*, Frame*> frames_;
};

}  // namespace freshet::internal
