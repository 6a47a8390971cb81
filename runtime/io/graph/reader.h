// From the contents of a file to a graph.
#pragma once

#include <freshet/checkpoint.h>
#include <freshet/interface.h>

#include "core/ir/ir.h"
#include "core/ir/registry.h"
#include "runtime/io/graph/records.h"

namespace freshet::internal {

/// Builds the graph in an empty one, which is of no use after an error. The errors give the cause.
Interface read_graph(GraphState& graph, const TensorFile& file, const Registry& users_ops);

// What the reader's two halves share. A node's number in the file is its id.

Node* node_at(GraphState& graph, int number);
/// An output that has a value, as those of variables and branches do not.
Port value_at(GraphState& graph, stored::Ref ref);
const std::string& checked_name(const std::string& name);
/// Adds what the last line says to a graph that has all its nodes.
Interface read_summary(GraphState& graph, const stored::Summary& summary);

}  // namespace freshet::internal
