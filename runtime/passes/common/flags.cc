// Finds the branches that fed bools decide, which `specialize` then inlines.
#include <algorithm>

#include "core/build/frames.h"
#include "ops/defs/records.h"
#include "runtime/passes/passes.h"

namespace freshet::internal {
namespace {

/// A step has a plan for each combination that it is fed.
constexpr std::size_t kMostFlags = 3;
constexpr std::size_t kMostCandidates = 64;

std::optional<bool> logic(Elementwise op, bool first, bool last) {
  if (op == Elementwise::logical_not) return !first;
  if (op == Elementwise::logical_and) return first && last;
  return op == Elementwise::logical_or ? std::optional(first || last) : std::nullopt;
}

std::ptrdiff_t branches_decided(const GraphState& graph, const Flags& flags) {
  const std::vector<std::optional<bool>> values = decided_by(graph, flags);
  return std::ranges::count_if(graph.frames, [&](const Frame& frame) {
    return frame.kind == Frame::Kind::branch && frame.owner != nullptr &&
           values[frame.owner->inputs[0].node->id].has_value();
  });
}

}  // namespace

// A gradient's branch has its forward branch's predicate, or that restored, so the two are always
// decided together.
std::vector<std::optional<bool>> decided_by(const GraphState& graph, const Flags& flags) {
  std::vector<std::optional<bool>> values(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (node.types.size() != 1 || node.types[0] != Type{boolean}) continue;
    std::optional<bool>& value = values[node.id];
    if (node.role == Role::constant) value = node.get<Tensor>().item<bool>();
    if (flags.contains(&node)) value = flags.at(&node);
    if (node.inputs.empty()) continue;
    const std::optional<bool> first = values[node.inputs.front().node->id];
    const std::optional<bool> last = values[node.inputs.back().node->id];
    if (node.role == Role::identity || node.role == Role::stop) value = first;
    if (restored_value(node).node != nullptr) value = last;
    if (first && last && table_op(node.primitive))
      value = logic(*table_op(node.primitive), *first, *last);
  }
  return values;
}

Flags choose_flags(const GraphState& graph, const PlanRequest& request,
                   const std::vector<Tensor>& feeds) {
  Flags all;
  std::vector<std::pair<std::ptrdiff_t, const Node*>> ranked;
  for (std::size_t i = 0; i < feeds.size() && all.size() < kMostCandidates; ++i) {
    if (request.inputs[i]->types[0] != Type{boolean}) continue;
    all[ranked.emplace_back(0, request.inputs[i]).second] = feeds[i].item<bool>();
  }
  if (all.empty()) return all;
  for (auto& [left, input] : ranked) {
    Flags others = all;
    others.erase(input);
    left = branches_decided(graph, others);
  }
  std::ranges::sort(ranked, {},
                    [](const auto& each) { return std::pair(each.first, each.second->id); });
  const std::ptrdiff_t most = branches_decided(graph, all);
  for (std::size_t i = 0; i < ranked.size(); ++i) {
    if (i >= kMostFlags || ranked[i].first == most) all.erase(ranked[i].second);
  }
  return all;
}

}  // namespace freshet::internal
