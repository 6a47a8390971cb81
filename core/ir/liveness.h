// Which nodes a set of nodes needs.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

enum class Edges : std::uint8_t {
  data,  // what the values are computed from
  all,   // what a run executes: also control edges, and the plain writes in frames that run
};

/// For each node of the graph, by id, whether it is one of `roots` or they need it.
std::vector<bool> needed_by(const GraphState& graph, std::vector<Node*> roots, Edges edges);

/// An error if they need a node of a loop or branch whose building failed or is under way.
void require_complete(const GraphState& graph, const std::vector<Node*>& roots);

}  // namespace freshet::internal
