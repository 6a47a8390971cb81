// Which of a graph's nodes its file holds.
#pragma once

#include "runtime/io/graph/writer.h"

namespace freshet::internal {

/// What `roots` need, by id, with the initializers of those variables that have no value.
std::vector<bool> needed_to_start(const GraphState& graph, std::vector<Node*> roots,
                                  const StartingValues& values);

/// By id, all but what cannot run since it needs an unfinished frame, and what only serves the
/// initializers that `values` replace. `named` are nodes that the file refers to.
std::vector<bool> nodes_to_save(const GraphState& graph, const std::vector<Node*>& named,
                                const StartingValues& values);

}  // namespace freshet::internal
