// The first half of mirroring: how each value lies over the replicas, and how each node needs its
// inputs. Any choice gives the right result, since the second half converts between any two.
#pragma once

#include "distribute/mirror/replicas.h"
#include "runtime/plan/planning.h"

namespace freshet::internal {

struct Decision {
  /// Those of the whole batch.
  Types types;
  /// A shape is always whole; its sharding only suggests how to make what is made in that shape.
  OpSharding chosen;
};

/// A partial sum that is added up. Positions are in its frame's nodes; a loop variable's is -1.
struct Reduction {
  std::ptrdiff_t ready;
  std::ptrdiff_t needed;
};

struct Analysis {
  std::vector<bool> needed;
  /// By node id.
  std::vector<Decision> decisions;
  std::map<Port, Reduction> reductions;
  std::vector<std::string> gathers;

  const Type& type(Port port) const { return decisions[port.node->id].types[port.index]; }
  const Sharding& sharding(Port port) const {
    return decisions[port.node->id].chosen.outputs[port.index];
  }
  /// The needed nodes of that role.
  std::vector<Node*> select(const std::vector<Node*>& nodes, Role role) const;
};

/// Unless it `splits`, as for a single replica, every value is whole.
Analysis analyze(const Rewritten& inlined, const std::vector<Shape>& feed_shapes,
                 const Planning& planning, bool splits);

/// Whether replicas hold the terms of a 16-bit sum, which they do in f32.
bool is_widened(const Type& type, const Sharding& sharding);
bool has_widened(const Types& types, const Shardings& shardings);

inline bool is_shape(const Type& type) { return type.dtype == DType::none; }

}  // namespace freshet::internal
