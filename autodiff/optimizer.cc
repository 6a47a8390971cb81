// What all optimizers do alike: gradients, clipping, slots, the global step and layers' updates.
#include <freshet/optimizers.h>
#include <freshet/random.h>

#include <algorithm>

#include "autodiff/loss_scale.h"
#include "autodiff/reverse.h"
#include "autodiff/update.h"
#include "core/liveness.h"
#include "ops/elementwise.h"
#include "ops/internal.h"

namespace freshet {
namespace internal {
namespace {

/// The updates of the layers that `values` are computed from.
std::vector<Node*> updates_behind(GraphState& graph, const Values& values) {
  std::vector<Node*> roots;
  for (const Port port : ports_in(graph, values)) roots.push_back(port.node);
  const std::vector<bool> used = needed_by(graph, roots, Edges::data);
  std::vector<Node*> updates;
  const auto add_used = [&](const std::vector<UpdateEntry::Use>& uses) {
    for (const UpdateEntry::Use use : uses) {
      if (use.result != nullptr && used[use.result->id]) updates.push_back(use.update);
    }
  };
  for (const UpdateEntry& entry : graph.updates) add_used(entry.uses);
  add_used(graph.unasked_updates);
  return updates;
}

/// In f64: the squares of the gradients that most need clipping overflow f32.
Value wide_norm(const Values& values) {
  Value total = first_graph(values, "global_norm").constant(0.0);
  for (const Value& value : values) total += sum(square(cast(value, f64)));
  return sqrt(total);
}

void check_gradients(GraphState& graph, const Gradients& gradients) {
  const Check check(graph, "apply_gradients");
  std::set<const Node*> seen;
  for (const auto& [value, variable] : gradients) {
    const Port port = port_in(graph, variable);
    const Type& type = port_in(graph, value).type();
    check(seen.insert(port.node).second, "\"{}\" is listed twice", variable.name());
    check(is_float(type.dtype) && type.dtype == variable.dtype() &&
              compatible(type.shape, variable.shape()),
          "a gradient of {} does not fit \"{}\", which is {}", type, variable.name(), port.type());
  }
}

}  // namespace

Value Update::gradient(double weight_decay) const {
  return weight_decay == 0
             ? gradient_
             : elementwise(Elementwise::blend, {gradient_, 1, variable_, weight_decay});
}

Value Update::narrow(const Value& scalar) const { return cast(scalar, variable_.dtype()); }

Variable Update::slot(std::string_view name) const {
  return variable_.graph().variable(name, variable_.shape(), init::zeros(),
                                    {.dtype = variable_.dtype(), .trainable = false});
}

Value Update::write(const Variable& target, const Value& value) {
  Value written = target.assign(value);
  writes_.emplace_back(written);
  return written;
}

}  // namespace internal

using namespace internal;

Variable global_step(Graph& graph) {
  const auto at_top = graph.scope("/", Reuse::automatic);
  return graph.variable("global_step", {}, init::zeros(), {.dtype = i64});
}

Value global_norm(const Values& values, Site /*site*/) {
  const Value norm = wide_norm(values);
  return cast(norm, values[0].dtype() == f64 ? f64 : f32);
}

Values clip_by_global_norm(const Values& values, const Operand& limit) {
  const Value norm = wide_norm(values);
  const Value bound = cast(limit.to_value(norm.graph(), f64), f64);
  const Value scale = select(norm <= bound, 1, bound / norm);
  Values clipped;
  for (const Value& value : values) clipped.push_back(value * cast(scale, value.dtype()));
  return clipped;
}

Optimizer::Optimizer(Recipe recipe) : recipe_(std::make_shared<const Recipe>(std::move(recipe))) {}

Op Optimizer::minimize(const Arg& loss) { return apply_gradients(compute_gradients(loss)); }

Op Optimizer::minimize(const Arg& loss, const Variables& variables) {
  return apply_gradients(compute_gradients(loss, variables));
}

Gradients Optimizer::compute_gradients(const Arg& loss) {
  return compute_gradients(loss, loss.graph().trainable_variables());
}

Gradients Optimizer::compute_gradients(const Arg& loss, const Variables& variables) {
  const Check check(loss, "minimize");
  GraphState& graph = graph_of(loss);
  check(is_float(loss.dtype()) && loss.shape().elements() == 1,
        "the loss must be a float scalar, not {}; take its mean or sum", port_of(loss).type());
  check(!variables.empty(),
        "there are no variables to train; if they were chosen by a scope, look for its name in "
        "summary(graph)");
  Ports xs;
  for (const Variable& variable : variables) xs.push_back(port_in(graph, variable));
  const Value scale = loss_scale(loss.graph());
  const Value seed =
      scale.defined() ? reshape_to(cast(scale, loss.dtype()), shape_of(loss)) : Value();
  Values values = differentiate(graph, {loss}, {seed}, xs);
  for (Value& value : values) {
    if (scale.defined() && value.defined())
      value = reconciled(value / (value.dtype() == f64 ? cast(scale, f64) : scale), value.dtype());
  }
  Gradients gradients;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i].defined()) gradients.push_back({values[i], variables[i]});
  }
  check(!gradients.empty(),
        "the loss has no gradient with respect to any of the {} variables, such as \"{}\"",
        variables.size(), variables[0].name());
  return gradients;
}

Op Optimizer::apply_gradients(const Gradients& gradients, Site /*site*/) {
  Values values;
  for (const Gradient& gradient : gradients) values.push_back(gradient.value);
  Graph& graph = first_graph(values, "apply_gradients");
  GraphState& state = graph_of(graph);
  check_gradients(state, gradients);
  const auto at_top = graph.scope("/", Reuse::no);
  if (graph_.lock().get() != &state) {
    const auto own = graph.layer_scope(recipe_->kind, recipe_->name);
    scope_ = *state.context.scope;
    graph_ = state.weak_from_this();
  }
  const auto own = graph.scope(scope_, Reuse::automatic);

  const ContextGuard plain(state);
  state.context.precision = f32;
  const std::vector<Node*> updates = updates_behind(state, values);
  const auto take_step = [&](const Op& first) {
    Ops writes;
    const Values clipped =
        recipe_->clip_norm > 0 ? clip_by_global_norm(values, recipe_->clip_norm) : values;
    const Variable step = global_step(graph);
    Value taken = graph.constant(0.0);
    if (recipe_->learning_rate.reads_step_) {
      const Variable count = graph.variable("step", {}, init::zeros(), {.dtype = i64});
      taken = count.read();
      writes.emplace_back(count.assign(taken + 1));
    }
    const Value rate = recipe_->learning_rate.at(taken);
    for (std::size_t i = 0; i < clipped.size(); ++i) {
      const Variable& variable = gradients[i].variable;
      const auto slots = graph.scope(variable.name());
      const auto beside = graph.colocate_with(variable);
      // Reshaping checks the sizes that only a run knows, which would otherwise broadcast.
      Update update(variable, reshape(clipped[i], variable.shape()), rate, writes);
      recipe_->update(update);
    }
    writes.emplace_back(step.assign(with_dependencies({first}, step + 1)));
    return group(writes);
  };
  if (state.loss_scaling.has_value())
    return unless_overflowed(values, updates, [&] { return take_step({}); });
  // A plain write asks for the updates, so that in a frame they run whenever the step's writes do.
  return take_step(op_of(state, add_group(state, updates)));
}

}  // namespace freshet
