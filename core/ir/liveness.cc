// Which nodes a set of nodes needs.
#include "core/ir/liveness.h"

#include <algorithm>
#include <ranges>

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
  const auto is_open = [](const Frame& frame) { return frame.depth > 0 && frame.owner == nullptr; };
  if (std::ranges::none_of(graph.frames, is_open)) return;
  const std::vector<bool> needed = needed_by(graph, roots, Edges::all);
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (!needed[node.id] || !is_open(*node.frame)) continue;
    fail("{}: it cannot be run, because its loop or branch was not built to the end",
         describe(node));
  }
}

}  // namespace freshet::internal
