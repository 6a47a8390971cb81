// A graph's inputs, constants, updates and collections.
#include <algorithm>

#include "core/build/builder.h"
#include "core/build/frames.h"
#include "core/build/scopes.h"

namespace freshet {

using namespace internal;

namespace {

/// Whether `node` can still be run: no frame around it was left by an exception.
bool usable(const GraphState& graph, const Node& node) {
  for (const Frame* frame = node.frame; !within(graph.context.frame, frame);
       frame = frame->parent) {
    if (frame->owner == nullptr) return false;
  }
  return true;
}

}  // namespace

Graph::Graph() : state_(std::make_shared<GraphState>()) {}

Value Graph::input(std::string_view name, DType dtype, const Shape& shape,
                   const InputOptions& options, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  const Check check(graph, "input");
  check(dtype != DType::none, "an input needs a dtype");
  int axis = options.split_axis;
  check(axis >= InputOptions::kNone && axis < shape.rank(),
        "there is no axis {} in the shape {} to split", axis, shape);
  if (axis == InputOptions::kFirstUnknown && !shape.known())
    axis = static_cast<int>(std::ranges::find(shape, Shape::kUnknown) - shape.begin());
  const ContextGuard at_root(graph, graph.root());
  return value_of(graph, {add_node(graph, Role::input, {}, {{dtype, shape}},
                                   InputInfo{std::string(name), axis})});
}

Value Graph::constant(const Tensor& tensor, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  return value_of(graph, add_constant(graph, tensor));
}

void Graph::add_update(const Op& update, const Value& result) {
  GraphState& graph = graph_of(*this);
  const std::scoped_lock lock(graph.mutex);
  Node* node = port_in(graph, update).node;
  Node* source = result.defined() ? port_in(graph, result).node : nullptr;
  for (std::vector<Node*> stack{node}; !stack.empty();) {
    Node* part = stack.back();
    stack.pop_back();
    if (std::exchange(part->on_request, true)) continue;
    stack.insert(stack.end(), part->controls.begin(), part->controls.end());
  }
  const auto [entry, is_new] =
      graph.updates_by_scope.try_emplace(graph.context.scope, graph.updates.size());
  if (is_new) graph.updates.emplace_back().scope = graph.context.scope;
  graph.updates[entry->second].uses.push_back({node, source});
}

Ops Graph::updates(std::string_view scope_prefix, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  const std::scoped_lock lock(graph.mutex);
  require_scope(graph, scope_prefix, "updates");
  Ops ops;
  for (UpdateEntry& entry : graph.updates) {
    if (!under_scope(*entry.scope, scope_prefix)) continue;
    std::vector<Node*> nodes;
    for (const UpdateEntry::Use use : entry.uses) {
      if (usable(graph, *use.update)) nodes.push_back(use.update);
    }
    if (nodes.empty()) continue;
    if (entry.all == nullptr || entry.all->controls != nodes ||
        entry.all->frame != graph.context.frame) {
      const ContextGuard plain(graph, graph.context.frame);
      graph.context.scope = entry.scope;
      entry.all = add_group(graph, nodes);
    }
    ops.push_back(op_of(graph, entry.all));
  }
  return ops;
}

void Graph::add_to_collection(std::string_view collection, const Value& value) {
  GraphState& graph = graph_of(*this);
  const Port port = port_in(graph, value);
  graph.collections[std::string(collection)].emplace_back(graph.context.scope, port);
}

Values Graph::collection(std::string_view collection, std::string_view scope_prefix) const {
  GraphState& graph = graph_of(*this);
  const auto found = graph.collections.find(collection);
  require_scope(graph, scope_prefix, "collection");
  if (found == graph.collections.end()) {
    warn(message("nothing has been added to a collection called \"{}\"", collection));
    return {};
  }
  Values values;
  for (const auto& [scope, port] : found->second) {
    if (under_scope(*scope, scope_prefix)) values.push_back(value_of(graph, port));
  }
  return values;
}

}  // namespace freshet
