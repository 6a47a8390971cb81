// Reads a saved graph's last line: the interface, and what layers and optimizers keep in a graph.
#include <freshet/precision.h>

#include "autodiff/optimizers/loss_scale.h"
#include "core/build/builder.h"
#include "ops/defs/records.h"
#include "runtime/data/readers/file.h"
#include "runtime/io/graph/reader.h"

namespace freshet::internal {
namespace {

Port tensor_at(GraphState& graph, stored::Ref ref) {
  const Port port = value_at(graph, ref);
  require(port.type().dtype != DType::none && port.type().list_depth == 0,
          "node {} gives no tensor", ref.first);
  return port;
}

/// `make(item)` for each, under names that must differ.
template <class T, class Make>
auto named(const stored::ByName<T>& items, std::string_view what, const Make& make) {
  Named<std::invoke_result_t<Make, T>> all;
  std::set<std::string_view> names;
  for (const auto& [name, item] : items) {
    if (!names.insert(name).second) fail("two {} are called \"{}\"", what, excerpt(name));
    all.emplace_back(checked_name(name), make(item));
  }
  return all;
}

Interface interface_of(GraphState& graph, const stored::Summary& summary) {
  const auto output = [&](stored::Ref ref) {
    const Port port = tensor_at(graph, ref);
    if (port.node->frame != graph.root())
      fail("{} lies in a loop or branch, so it cannot be an output", describe(*port.node));
    return value_of(graph, port);
  };
  const auto input = [&](stored::Ref ref) {
    const Node& node = *node_at(graph, ref.first);
    if (node.role != Role::input)
      fail("{} cannot be fed, so it cannot be an input", describe(node));
    return output(ref);
  };
  const auto target = [&](std::optional<int> number) {
    return number ? op_of(graph, node_at(graph, *number)) : Op();
  };
  return {named(summary.inputs, "inputs", input), named(summary.outputs, "outputs", output),
          named(summary.targets, "targets", target)};
}

std::map<std::string, int> counts_of(const stored::ByName<int>& counts) {
  for (const auto& [name, count] : counts)
    require(count >= 0 && count <= 1 << 30, "there cannot be {} layers or metrics of one name",
            count);
  return {counts.begin(), counts.end()};
}

OptimizerStep step_of(GraphState& graph, const stored::Step& stored) {
  OptimizerStep step{node_at(graph, stored.op), {}};
  for (const auto& [number, gradient] : stored.gradients) {
    step.gradients.emplace_back(node_at(graph, number), tensor_at(graph, gradient));
    require(step.gradients.back().first->role == Role::variable, "node {} is not a variable",
            number);
  }
  if (!stored.is_finite) return step;
  step.is_finite = tensor_at(graph, *stored.is_finite);
  const auto scale = graph.variables_by_name.find(kLossScale);
  require(step.is_finite.type() == Type{boolean} && scale != graph.variables_by_name.end() &&
              scale->second->types[0] == Type{f32},
          "a step with loss scaling needs a bool and the scale");
  return step;
}

void read_training(GraphState& graph, const stored::Summary& summary) {
  const auto use_of = [&](const stored::Update& use) {
    return UpdateEntry::Use{node_at(graph, use.update),
                            use.result ? node_at(graph, *use.result) : nullptr};
  };
  for (const auto& [name, use] : summary.updates) {
    const std::string* scope = graph.intern(checked_name(name));
    const auto [entry, is_new] = graph.updates_by_scope.try_emplace(scope, graph.updates.size());
    if (is_new) graph.updates.emplace_back().scope = scope;
    graph.updates[entry->second].uses.push_back(use_of(use));
  }
  for (const stored::Update& use : summary.unasked_updates)
    graph.unasked_updates.push_back(use_of(use));
  for (const stored::Ref& loss : summary.losses) graph.losses.push_back(tensor_at(graph, loss));
  for (const stored::Step& step : summary.steps)
    graph.optimizer_steps.push_back(step_of(graph, step));
  if (summary.mixed_precision) graph.cast = &cast_record();
  if (const auto& scaling = summary.loss_scaling) {
    // The scope ends here, and leaves the settings, checked, in the graph.
    const ScopeGuard used = mixed_precision(
        graph.self, f16, {scaling->initial, scaling->growth_interval, scaling->most_skips});
  }
}

}  // namespace

Interface read_summary(GraphState& graph, const stored::Summary& summary) {
  graph.random_ops = summary.random_ops;
  for (const std::string& scope : summary.scopes) graph.intern(checked_name(scope));
  for (const std::string& pattern : summary.frozen)
    graph.frozen_scopes.push_back(checked_name(pattern));
  graph.layer_counts = counts_of(summary.layers);
  graph.metric_counts = counts_of(summary.metrics);
  graph.cells = {summary.cells.begin(), summary.cells.end()};
  for (const auto& [name, entries] : summary.collections) {
    auto& collection = graph.collections[name];
    for (const auto& [scope, ref] : entries)
      collection.emplace_back(graph.intern(checked_name(scope)), tensor_at(graph, ref));
  }
  read_training(graph, summary);
  return interface_of(graph, summary);
}

}  // namespace freshet::internal
