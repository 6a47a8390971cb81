// Decides which device runs each node, and whose memory holds each value.
//
// A node runs on the device of its scope. But on a GPU, scalar arithmetic on host values stays on
// the host, and so does the integer work behind a loop's test, a branch's predicate or a size. The
// executor can then steer a counted loop without waiting for the GPU.
#pragma once

#include "runtime/plan/plan.h"

namespace freshet::internal {

/// The GPU that holds a variable, or null for the host. Counters and flags stay on the host.
Accelerator* memory_of_variable(const Type& type, Device& device);

class Placement {
 public:
  Placement(const GraphState& graph, const std::vector<bool>& needed, Devices& devices);

  /// The device that runs a kernel, or that allocates a host value for any other node.
  Device& device_of(const Node& node) const;

  /// The GPU that holds the node's outputs, or null for the host.
  Accelerator* memory_of(const Node& node) const {
    return memory_.empty() ? nullptr : memory_[node.id];
  }
  /// Where `node` needs that input to be.
  Accelerator* memory_for(const Node& node, std::size_t input) const;

  struct Uses {
    std::set<Accelerator*> elsewhere;
    bool in_place = false;
  };
  /// The other memories that need a value; null if none does.
  const Uses* copies_of(Port port) const;

 private:
  /// Adds to `reached` the users of its nodes, and theirs, along the edges that `follows`.
  template <class Follows>
  void spread(std::vector<bool>& reached, const Follows& follows) const;
  std::vector<bool> find_steering() const;
  void place(const std::vector<bool>& steering);
  void find_copies();

  Devices& devices_;
  std::vector<const Node*> nodes_;
  // By node id, and empty if no GPU is involved.
  std::vector<Accelerator*> asked_;  // null too for a node that holds nothing of its own
  std::vector<Accelerator*> memory_;
  std::vector<std::vector<const Node*>> users_;
  std::map<Port, Uses> copies_;
};

}  // namespace freshet::internal
