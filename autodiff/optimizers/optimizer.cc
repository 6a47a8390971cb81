// What all optimizers do alike: gradients, clipping, slots, the global step and layers' updates.
#include <freshet/optimizers.h>
#include <freshet/random.h>

#include <algorithm>

#include "autodiff/optimizers/loss_scale.h"
#include "autodiff/optimizers/update.h"
#include "autodiff/reverse/reverse.h"
#include "core/ir/liveness.h"
#include "core/tensor/elements.h"
#include "core/tensor/storage.h"
#include "ops/defs/internal.h"

namespace freshet {
namespace internal {
namespace {

/// The updates of the layers whose results are `used`.
std::vector<Node*> updates_behind(const GraphState& graph, const std::vector<bool>& used) {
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

/// The losses that are `used`, as far as the current frame sees them.
Values losses_behind(GraphState& graph, const std::vector<bool>& used) {
  Ports losses = graph.losses;
  std::erase_if(losses, [&](Port loss) {
    return !used[loss.node->id] || !within(graph.context.frame, loss.node->frame);
  });
  return values_of(graph, losses);
}

Value in_f32_if_half(const Value& x) { return is_half(x.dtype()) ? cast(x, f32) : x; }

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
    check(
        is_float(type.dtype) &&
            (type.dtype == variable.dtype() || (type.dtype == f32 && is_half(variable.dtype()))) &&
            compatible(type.shape, variable.shape()),
        "a gradient of {} does not fit \"{}\", which is {}", type, variable.name(), port.type());
  }
}

}  // namespace

Update::Update(Variable variable, Value gradient, Value rate, Ops& writes)
    : variable_(std::move(variable)),
      weights_(variable_.read()),
      gradient_(std::move(gradient)),
      rate_(std::move(rate)),
      writes_(writes) {
  if (!is_half(variable_.dtype())) return;
  // The copy follows the variable wherever something else has set that.
  master_ = owned_by(Owner::optimizer_scratch, declare("master", variable_.shape(), f32));
  const Value exact = master_->read();
  weights_ = select(cast(exact, variable_.dtype()) == weights_, exact, cast(weights_, f32));
}

Value Update::gradient(double weight_decay) const {
  return weight_decay == 0 ? gradient_ : gradient_ + (weights_ * weight_decay);
}

Value Update::narrow(const Value& scalar) const { return cast(scalar, weights_.dtype()); }

Variable Update::declare(std::string_view name, const Shape& shape, DType dtype) const {
  return variable_.graph().variable(name, shape, init::zeros(),
                                    {.dtype = dtype, .trainable = false});
}

Variable Update::slot(std::string_view name) const {
  return owned_by(Owner::optimizer, declare(name, variable_.shape(), weights_.dtype()));
}

Variable Update::counter(std::string_view name) const {
  return owned_by(Owner::optimizer, declare(name, {}, i64));
}

void Update::set_weights(const Value& value) {
  write(variable_, master_ ? cast(write(*master_, value), variable_.dtype()) : value);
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
  return owned_by(Owner::optimizer,
                  graph.variable("global_step", {}, init::zeros(), {.dtype = i64}));
}

Value global_norm(const Values& values, Site /*site*/) {
  const Value norm = wide_norm(values);
  return cast(select(norm == 0, 0, norm), values[0].dtype() == f64 ? f64 : f32);  // with gradient 0
}

Values clip_by_global_norm(const Values& values, const Operand& limit) {
  const Value norm = wide_norm(values);
  const Value bound = cast(limit.to_value(norm.graph(), f64), f64);
  const Value scale = select(norm <= bound, 1, bound / norm);
  Values clipped;
  for (const Value& value : values) {
    const Value wide = in_f32_if_half(value);
    clipped.push_back(cast(wide * cast(scale, wide.dtype()), value.dtype()));
  }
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
  Values values = differentiate(graph, {loss}, {seed}, xs, scale.defined());
  graph.losses.push_back(port_of(loss));
  for (Value& value : values) {
    if (value.defined()) value = in_f32_if_half(value);
    if (value.defined() && scale.defined())
      value /= value.dtype() == f64 ? cast(scale, f64) : scale;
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
  std::vector<Node*> roots;
  OptimizerStep record{};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Variable& variable = gradients[i].variable;
    // Sizes that only a run knows would otherwise broadcast.
    values[i] =
        expect_shape(in_f32_if_half(values[i]), graph.constant(bare_shape(variable.shape())),
                     message("the gradient of \"{}\"", variable.name()));
    roots.push_back(port_of(values[i]).node);
    record.gradients.emplace_back(port_of(variable).node, port_of(values[i]));
  }
  const std::vector<bool> used = needed_by(state, roots, Edges::data);
  const std::vector<Node*> updates = updates_behind(state, used);
  const auto take_step = [&](const Op& first) {
    Ops writes;
    const Values clipped =
        recipe_->clip_norm > 0 ? clip_by_global_norm(values, recipe_->clip_norm) : values;
    const Variable step = global_step(graph);
    Value taken = graph.constant(0.0);
    if (recipe_->learning_rate.reads_step_) {
      const Variable count =
          owned_by(Owner::optimizer, graph.variable("step", {}, init::zeros(), {.dtype = i64}));
      taken = count.read();
      writes.emplace_back(count.assign(taken + 1));
    }
    const Value rate = recipe_->learning_rate.at(taken);
    for (std::size_t i = 0; i < clipped.size(); ++i) {
      const Variable& variable = gradients[i].variable;
      const auto slots = graph.scope(variable.name());
      const auto beside = graph.colocate_with(variable);
      Update update(variable, clipped[i], rate, writes);
      recipe_->update(update);
    }
    writes.emplace_back(step.assign(with_dependencies({first}, step + 1)));
    return group(writes);
  };
  Op step;
  if (state.loss_scaling.has_value()) {
    const Value finite = all_finite(values, graph);
    record.is_finite = port_of(finite);
    step = unless_overflowed(finite, losses_behind(state, used), updates,
                             [&] { return take_step({}); });
  } else {
    // A plain write asks for the updates, so that in a frame they run whenever the step's writes
    // do.
    step = take_step(op_of(state, add_group(state, updates)));
  }
  record.op = port_of(step).node;
  state.optimizer_steps.push_back(std::move(record));
  return step;
}

}  // namespace freshet
