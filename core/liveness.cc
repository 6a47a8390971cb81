// Which nodes a set of nodes needs.
#include "core/liveness.h"

#include "core/message.h"

namespace freshet::internal {
namespace {

void push_effects(const Node& node, std::vector<Node*>& stack) {
  stack.push_back(node.after);
  stack.insert(stack.end(), node.controls.begin(), node.controls.end());
  if (!is_construct(node)) return;
  for (const Frame* frame : node.get<Construct>().frames) {
    for (Node* write : frame->writes) {
      if (!write->on_request) stack.push_back(write);
    }
  }
}

}  // namespace

std::vector<bool> needed_by(const GraphState& graph, std::vector<Node*> roots, Edges edges) {
  std::vector<bool> needed(graph.nodes.size());
  std::vector<Node*> stack = std::move(roots);
  while (!stack.empty()) {
    const Node* node = stack.back();
    stack.pop_back();
    if (node == nullptr || needed[node->id]) continue;
    needed[node->id] = true;
    stack.push_back(node->frame->owner);
    for (const Port input : node->inputs) stack.push_back(input.node);
    if (edges == Edges::all) push_effects(*node, stack);
  }
  return needed;
}

void require_complete(const GraphState& graph, const std::vector<Node*>& roots) {
  std::vector<bool> needed;
  for (const Frame& frame : graph.frames) {
    if (frame.parent == nullptr || frame.owner != nullptr) continue;
    if (needed.empty()) needed = needed_by(graph, roots, Edges::all);
    for (const Node* node : frame.nodes) {
      if (!needed[node->id]) continue;
      fail("{}: it cannot be run, because its loop or branch was not built to the end",
           describe(*node));
    }
  }
}

}  // namespace freshet::internal
