// Looking at a graph.
#pragma once

#include <freshet/graph.h>

#include <string>

namespace freshet {

struct DrawOptions {
  /// Only what these need is drawn; by default, everything but variables' initial values.
  Ops ops{};
  /// Scopes of this depth are drawn as one box in each frame; 0 opens them all.
  int scope_depth = 0;
};

/// The graph in Graphviz's language, for `dot -Tsvg`. Frames and scopes are clusters, control edges
/// are dashed, and edges to a loop's next iteration are blue. Scalars and shapes that are constant
/// are left out.
std::string to_dot(const Graph& graph, const DrawOptions& options = {});

/// A line for each node, in program order, with frames indented; docs/passes.md explains it.
std::string to_text(const Graph& graph);

/// A table of the scopes that have variables, with their shapes and counts, and the totals.
std::string summary(const Graph& graph, std::string_view scope_prefix = {});

}  // namespace freshet
