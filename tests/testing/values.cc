// The values that a failure is traced through.
#include "tests/testing/values.h"

#include "core/build/builder.h"
#include "core/ir/liveness.h"

namespace freshet::testing {

using namespace internal;

Values values_behind(const Case& run) {
  GraphState& graph = run.fetches.empty() ? graph_of(run.targets.at(0)) : graph_of(run.fetches[0]);
  std::vector<Node*> roots = nodes_in(graph, run.targets);
  for (const Port fetch : ports_in(graph, run.fetches)) roots.push_back(fetch.node);
  const std::vector<bool> needed = needed_by(graph, roots, Edges::all);
  Values values;
  for (Node* node : graph.root()->nodes) {
    if (!needed[node->id] || (node->role != Role::kernel && node->role < Role::last)) continue;
    for (const Port output : outputs_of(node)) {
      if (output.type().dtype != DType::none && output.type().list_depth == 0)
        values.push_back(value_of(graph, output));
    }
  }
  return values;
}

std::string name_of(const Value& value) {
  const Node& node = *port_of(value).node;
  return escaped(describe(node.role >= Role::last ? *node.inputs[0].node : node));
}

}  // namespace freshet::testing
