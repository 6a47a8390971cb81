// Dynamic loss scaling.
#include "autodiff/optimizers/loss_scale.h"

#include <freshet/precision.h>
#include <freshet/random.h>

#include <algorithm>

#include "ops/defs/internal.h"

namespace freshet::internal {
namespace {

/// Past this, doubling could make the scale itself infinite.
constexpr double kLargestScale = 0x1p60;

Variable state(Graph& graph, std::string_view name, double initial, DType dtype) {
  const auto at_top = graph.scope("/", Reuse::automatic);
  const auto anywhere = graph.device("");
  return owned_by(Owner::optimizer, graph.variable(name, {}, init::constant(initial),
                                                   {.dtype = dtype, .trainable = false}));
}

const LossScaling& options_of(Graph& graph) { return *graph_of(graph).loss_scaling; }

Variable scale_of(Graph& graph) { return state(graph, kLossScale, options_of(graph).initial, f32); }

/// For each lasting variable that `updates` write, the first of those writes.
std::vector<Node*> first_writes(std::vector<Node*> updates) {
  std::map<int, Node*> by_variable;
  for (std::set<const Node*> seen; !updates.empty();) {
    Node* node = updates.back();
    updates.pop_back();
    if (!seen.insert(node).second) continue;
    updates.insert(updates.end(), node->controls.begin(), node->controls.end());
    if (node->role != Role::assign || node->inputs[1].node->get<VariableInfo>().options.transient)
      continue;
    Node*& first = by_variable[node->inputs[1].node->id];
    if (first == nullptr || node->id < first->id) first = node;
  }
  std::vector<Node*> writes;
  for (const auto& [id, write] : by_variable) writes.push_back(write);
  return writes;
}

/// A read of the variable, placed before `write` or the frame around it, where it can be used here.
Value read_before(GraphState& graph, Node* write) {
  const std::scoped_lock lock(graph.mutex);
  const Port variable = write->inputs[1];
  while (!within(graph.context.frame, write->frame)) write = write->frame->owner;
  Frame& frame = *write->frame;
  const ContextGuard there(graph, &frame);
  Node* read = add_node(graph, Role::read, {variable}, {variable.type()});
  const auto position = std::ranges::find(frame.nodes, write);
  if (std::cmp_less(position - frame.nodes.begin(), frame.body_start)) ++frame.body_start;
  std::rotate(position, frame.nodes.end() - 1, frame.nodes.end());
  return value_of(graph, {read});
}

/// Only its last write waits for `step`. So a GPU has computed the rest by the time that the host
/// asks whether the gradients are finite.
Op adjust_scale(const Value& finite, const Values& losses, const Ops& step) {
  Graph& graph = finite.graph();
  const LossScaling& options = options_of(graph);
  const Variable scale = scale_of(graph);
  const Variable good = state(graph, "loss_scale/good_steps", 0, i64);
  const Variable in_all = state(graph, kSkippedSteps, 0, i64);
  // The optimizer's own, or else a healthy one would hide another that always skips.
  const auto counter = [&](Owner owner, std::string_view name) {
    return owned_by(owner, graph.variable(name, {}, init::zeros(), {.dtype = i64}));
  };
  const Variable skipped = counter(Owner::optimizer, "skips_in_a_row");
  const Variable in_vain = counter(Owner::optimizer_scratch, "skips_in_vain");
  const Value streak = select(finite, good + 1, 0);
  const Value grows = streak >= options.growth_interval;
  const Value skips = select(finite, 0, skipped + 1);
  // No scale would save these, so good steps between them do not start the count again.
  const Value vain = in_vain + cast(!finite && (scale <= 1 || !all_finite(losses, graph)), i64);
  const Value bearable = assert_that(
      maximum(skips, vain) <= options.most_skips,
      message("the gradients have not been finite for {} steps, in a row or whatever the "
              "loss scale; look for NaN or huge values in the data, lower the "
              "learning rate, or use bf16",
              options.most_skips + 1));
  Ops writes{scale.assign(clip(scale * select(finite, select(grows, 2, 1), 0.5), 1, kLargestScale)),
             good.assign(select(grows, 0, streak)), in_all.assign_add(cast(!finite, i64)),
             in_vain.assign(vain)};
  const auto after = graph.control_dependencies(step);
  writes.emplace_back(skipped.assign(with_dependencies({bearable}, skips)));
  return group(writes);
}

}  // namespace

Value loss_scale(Graph& graph) {
  return graph_of(graph).loss_scaling.has_value() ? scale_of(graph).read() : Value();
}

Value all_finite(const Values& values, Graph& graph) {
  return values.empty() ? graph.constant(true)
                        : total_of_squares(values) < std::numeric_limits<double>::infinity();
}

Op unless_overflowed(const Value& finite, const Values& losses, const std::vector<Node*>& updates,
                     const std::function<Op()>& step) {
  GraphState& ir = graph_of(finite.graph());
  std::vector<std::pair<Variable, Value>> before;
  for (Node* write : first_writes(updates))
    before.emplace_back(HandleAccess::make<Variable>(ir, write->inputs[1]), read_before(ir, write));
  const Op either = freshet::cond(finite, step, [&] {
    for (const auto& [variable, value] : before) variable.assign(value);
    return Op();
  });
  // Plain writes ask for the updates, so that in a frame they run whenever the step does.
  return adjust_scale(finite, losses, {op_of(ir, add_group(ir, updates)), either});
}

}  // namespace freshet::internal
