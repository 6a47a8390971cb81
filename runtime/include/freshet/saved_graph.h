// Whole graphs in files, for programs that have none of a model's code.
#pragma once

#include <freshet/interface.h>
#include <freshet/primitive.h>
#include <freshet/session.h>

namespace freshet {

/// Writes a graph, whose variables start from their initializers.
void save_graph(const Graph& graph, const std::string& path, const Interface& interface);
/// Writes a session's graph with its variables' values and its random state.
void save_graph(Session& session, const std::string& path, const Interface& interface);

struct LoadOptions {
  /// The program's own ops, which the file refers to by name.
  std::vector<const Primitive*> ops{};
};

/// Fills an empty graph.
Interface load_graph(Graph& graph, const std::string& path, const LoadOptions& options = {});

}  // namespace freshet
