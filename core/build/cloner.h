// Copying frames. Planning, mirroring, splitting a loop and recomputation all go through this.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

/// Walks the structure, and leaves each plain node to the class that derives from it. A node may
/// have several copies, such as one for each replica; those share the copy of their frame.
class Cloner {
 public:
  explicit Cloner(GraphState& out) : out_(out) {}
  Cloner(const Cloner&) = delete;
  Cloner& operator=(const Cloner&) = delete;
  Cloner(Cloner&&) = delete;
  Cloner& operator=(Cloner&&) = delete;
  virtual ~Cloner() = default;

  /// Both build in the current frame. For a loop's frame, the first gives its copy's condition.
  Port copy_nodes(const Frame& frame);
  virtual void copy_construct(Node& owner);

 protected:
  virtual bool is_wanted(const Node& /*node*/) { return true; }
  /// For any node but a construct or an exit. A loop variable's copy takes only its first input.
  virtual void copy(Node& node) = 0;
  /// What each copy of `user` takes for that value.
  virtual Ports copies_of(Port port, const Node& user) = 0;
  /// For a construct or an exit.
  virtual void note_copies(Node& original, const std::vector<Node*>& copies) = 0;
  virtual Frame* open(Frame& frame);
  virtual Port condition_of(Node& owner) { return copies_of(owner.inputs[0], owner)[0]; }
  /// Called after the node at that position; and with -1, after the loop variables.
  virtual void passed(const Frame& /*frame*/, std::ptrdiff_t /*position*/) {}

  GraphState& out_;

 private:
  void copy_exit(Node& exit, const std::vector<Ports>& sides, Frame* frame);
};

}  // namespace freshet::internal
