// Which nodes a gradient passes through.
#include "autodiff/reverse/activity.h"

#include <algorithm>

namespace freshet::internal {
namespace {

/// The inputs that the node's gradient can go to, if they are floats.
std::span<const Port> differentiable_inputs(const Node& node) {
  const std::span<const Port> inputs = node.inputs;
  switch (node.role) {
    case Role::kernel:
      return node.primitive->traits.no_gradient ? inputs.first(0) : inputs;
    case Role::read:
    case Role::assign:
    case Role::identity:
      return inputs.first(1);
    case Role::carried:
      return node.frame->owner != nullptr ? inputs : inputs.first(0);
    case Role::item:
      return node.frame->owner != nullptr ? inputs.first(1) : inputs.subspan(1);
    case Role::last:
    case Role::merge:
    case Role::collect:
      return inputs.subspan(1);
    default:
      return {};
  }
}

/// Visits what `next(id, stack)` leads to from the nodes of `start`.
template <class Next>
ByAge<std::uint8_t> reach(const GraphState& graph, const Ports& start, Next next) {
  ByAge<std::uint8_t> seen(graph, 0);
  std::vector<int> stack;
  for (const Port port : start) stack.push_back(port.node->id);
  while (!stack.empty()) {
    const int id = stack.back();
    stack.pop_back();
    if (seen.exchange(id, 1) == 0) next(id, stack);
  }
  return seen;
}

}  // namespace

ByAge<std::uint8_t> active_nodes(const GraphState& graph, const Ports& xs, const Ports& ys) {
  // Walking back from ys notes each node's users, as linked lists; then they lead forward from xs.
  struct Use {
    int user;
    int next;
  };
  std::vector<Use> uses;
  ByAge<int> first_use(graph, -1);
  int oldest = static_cast<int>(graph.nodes.size());
  for (const Port x : xs) oldest = std::min(oldest, x.node->id);
  reach(graph, ys, [&](int id, std::vector<int>& stack) {
    for (const Port input : differentiable_inputs(graph.nodes[id])) {
      // Only in a finished loop can a node depend on a younger one.
      const bool is_too_old = input.node->id < oldest && input.node->frame->owner == nullptr;
      if (is_too_old || !is_float(input.type().dtype)) continue;
      uses.push_back({id, first_use.exchange(input.node->id, static_cast<int>(uses.size()))});
      stack.push_back(input.node->id);
    }
  });
  return reach(graph, xs, [&](int id, std::vector<int>& stack) {
    for (int use = first_use.get(id); use >= 0; use = uses[use].next)
      stack.push_back(uses[use].user);
  });
}

}  // namespace freshet::internal
