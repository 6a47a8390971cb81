// Whole graphs in files, for programs that have none of a model's code.
#pragma once

#include <freshet/interface.h>
#include <freshet/primitive.h>
#include <freshet/session.h>

namespace freshet {

/// Writes a graph, whose variables start from their initializers. It is an error if the outputs or
/// targets need an input that is not named, or an op that holds a function, such as `observe`.
void save_graph(const Graph& graph, const std::string& path, const Interface& interface);
/// Writes a session's graph with its variables' values and its random state. The file is a
/// checkpoint too. Under mpirun every process calls this, and the first writes.
void save_graph(Session& session, const std::string& path, const Interface& interface);

struct LoadOptions {
  /// The program's own ops, which the file refers to by name.
  std::vector<const Primitive*> ops{};
};

/// Fills a new graph that has no session yet, or on any error leaves it as it is. If the file has
/// weights, every session of the graph starts from those and from the saved random state.
Interface load_graph(Graph& graph, const std::string& path, const LoadOptions& options = {});

}  // namespace freshet
