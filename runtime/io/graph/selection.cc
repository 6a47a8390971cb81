// Which of a graph's nodes its file holds.
#include "runtime/io/graph/selection.h"

#include <algorithm>

#include "core/build/frames.h"
#include "core/ir/liveness.h"

namespace freshet::internal {
namespace {

Node* initial_of(const Node& variable) { return variable.get<VariableInfo>().initial.node; }

/// By id: whether it needs a frame that was never finished.
std::vector<bool> broken_nodes(const GraphState& graph, const StartingValues& values) {
  std::vector<bool> broken(graph.nodes.size());
  std::vector<const Node*> stack;
  for (const Node& node : graph.nodes) {
    if (!is_complete(node)) stack.push_back(&node);
  }
  if (stack.empty()) return broken;
  std::vector<std::vector<const Node*>> users(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    std::vector<Node*> needs = node.controls;
    needs.insert(needs.end(), {node.after, node.frame->owner});
    for (const Port input : node.inputs) needs.push_back(input.node);
    if (node.role == Role::variable && !values.contains(&node)) needs.push_back(initial_of(node));
    for (const Frame* frame :
         is_construct(node) ? node.get<Construct>().frames : std::vector<Frame*>())
      std::ranges::remove_copy_if(frame->writes, std::back_inserter(needs), &Node::on_request);
    for (const Node* need : needs) {
      if (need != nullptr) users[need->id].push_back(&node);
    }
  }
  while (!stack.empty()) {
    const int id = stack.back()->id;
    stack.pop_back();
    if (!broken[id]) stack.insert(stack.end(), users[id].begin(), users[id].end());
    broken[id] = true;
  }
  return broken;
}

}  // namespace

std::vector<bool> needed_to_start(const GraphState& graph, std::vector<Node*> roots,
                                  const StartingValues& values) {
  for (std::set<const Node*> seen;;) {
    std::vector<bool> needed = needed_by(graph, roots, Edges::all);
    const std::size_t before = roots.size();
    for (const Node* variable : graph.variables) {
      if (needed[variable->id] && !values.contains(variable) && seen.insert(variable).second)
        roots.push_back(initial_of(*variable));
    }
    if (roots.size() == before) return needed;
  }
}

std::vector<bool> nodes_to_save(const GraphState& graph, const std::vector<Node*>& named,
                                const StartingValues& values) {
  const std::vector<bool> broken = broken_nodes(graph, values);
  std::vector<Node*> replaced;
  for (const auto& [variable, value] : values) replaced.push_back(initial_of(*variable));
  const std::vector<bool> initializes = needed_by(graph, replaced, Edges::data);
  std::vector<Node*> roots = named;
  roots.insert(roots.end(), graph.variables.begin(), graph.variables.end());
  for (const Frame& frame : graph.frames) {
    for (Node* node : frame.nodes) {
      if (!initializes[node->id]) roots.push_back(node);
    }
  }
  std::erase_if(roots, [&](const Node* node) { return node == nullptr || broken[node->id]; });
  return needed_to_start(graph, std::move(roots), values);
}

}  // namespace freshet::internal
