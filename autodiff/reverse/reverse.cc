// The reverse sweep. The gradient of a loop is a loop and that of a branch is a branch.
//
// Each backward frame mirrors its forward frame, so a gradient rule simply uses forward values:
// `capture` saves exactly those, and what a rule does not use is never kept.
//
// The gradient of a 16-bit value is added up in f32, and narrowed only for the rule that takes it.
#include "autodiff/reverse/reverse.h"

#include <freshet/control_flow.h>

#include <algorithm>
#include <numbers>

#include "autodiff/reverse/activity.h"
#include "autodiff/reverse/replay.h"
#include "core/build/frames.h"
#include "core/build/inference.h"
#include "core/tensor/elements.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"

namespace freshet::internal {
namespace {

struct InProgramOrder {
  bool operator()(Port a, Port b) const {
    return std::pair(a.node->id, a.index) < std::pair(b.node->id, b.index);
  }
};
/// The gradient gathered so far for each forward value, as values of one backward frame.
using Totals = std::map<Port, Value, InProgramOrder>;

Value take(Totals& totals, Port port) {
  auto entry = totals.extract(port);
  return entry.empty() ? Value() : entry.mapped();
}

Value as(const Value& x, DType dtype) {
  return x.dtype() == dtype || port_of(x).type().list_depth > 0 ? x : cast(x, dtype);
}

/// Whether its rule takes no longer in f32 than casting to and fro would.
bool is_cheap(const Node& node) {
  return node.primitive != &matmul_record() && !is_convolution(node);
}

/// A power of two that lifts gradients too small for f16 to where it holds them; otherwise 1.
Value lift_for(const Values& gradients) {
  Value most;
  for (const Value& gradient : gradients) {
    if (!gradient.defined() || !is_float(gradient.dtype())) continue;
    const Value own = cast(max(abs(stop_gradient(gradient))), f32);
    most = most.defined() ? maximum(most, own) : own;
  }
  const Value doublings = clip(floor(log(most) / -std::numbers::ln2) - 4, 0, 100);
  return select(most > 0, pow(2, doublings), 1);
}

class Reverse {
 public:
  Reverse(GraphState& graph, const Ports& xs, const Ports& ys, bool is_scaled)
      : graph_(graph), is_scaled_(is_scaled), active_(active_nodes(graph, xs, ys)), replay_(graph) {
    for (const Port x : xs) results_[x] = {};
  }

  void add(Totals& totals, Port port, const Value& gradient) {
    if (!gradient.defined() || !is_active(*port.node) || !is_float(port.type().dtype)) return;
    Value& total = totals[port];
    total = total.defined() ? add_gradients(total, gradient) : gradient;
  }

  /// Passes gradients back through the nodes of `frame`. What remains in `totals` is for its loop
  /// variables and items, and for values outside it.
  /// `from_inside` is whether the gradient is being built within one of its passes.
  void sweep(const Frame& frame, Totals& totals, bool from_inside) {
    for (std::size_t i = frame.nodes.size(); i-- > 0 && !totals.empty();) {
      Node& node = *frame.nodes[i];
      if (!is_construct(node) && !is_active(node)) continue;
      const ContextGuard guard(graph_);
      graph_.context.scope = node.scope;
      graph_.context.device = node.device;
      current_line() = node.source;
      note_results(node, totals);
      if (node.role == Role::kernel) {
        through_kernel(node, totals);
      } else if (node.role == Role::read || node.role == Role::assign ||
                 node.role == Role::identity) {
        add(totals, node.inputs[0], take(totals, {&node}));
      } else if (from_inside && restored_value(node).node != nullptr) {
        add(totals, restored_value(node), take(totals, {&node}));
      } else if (is_construct(node) && has_gradient(node, totals)) {
        node.role == Role::loop ? through_loop(node, totals) : through_branch(node, totals);
      }
    }
  }

  const Value& result(Port x) const { return results_.at(x); }

 private:
  bool is_active(const Node& node) const { return active_.get(node.id) != 0; }
  Value primal(Port port) { return value_of(graph_, port); }
  Port visible(const Value& value) { return capture(graph_, port_of(value), "gradients"); }
  /// What rules get and give for that value. Small gradients vanish in f16 unless they are scaled.
  DType for_rules(Port port) const {
    return port.type().dtype == f16 && !is_scaled_ ? f32 : port.type().dtype;
  }
  /// What its gradient adds up in.
  DType for_sums(Port port) const {
    return is_half(port.type().dtype) && port.type().list_depth == 0 ? f32 : for_rules(port);
  }
  Value or_zeros(const Value& gradient, Port port, DType dtype) {
    return gradient.defined() ? as(gradient, dtype) : zero_gradient(primal(port), dtype);
  }

  void note_results(Node& node, const Totals& totals) {
    for (auto x = results_.lower_bound({&node}); x != results_.end() && x->first.node == &node;
         ++x) {
      if (const auto total = totals.find(x->first); total != totals.end())
        x->second = total->second;
    }
  }

  static bool has_gradient(const Node& owner, const Totals& totals) {
    return std::ranges::any_of(owner.get<Construct>().frames, [&](const Frame* frame) {
      return std::ranges::any_of(frame->exits, [&](Node* exit) { return totals.contains({exit}); });
    });
  }

  void through_kernel(Node& node, Totals& totals) {
    Backward backward{node.attributes};
    const Ports outputs = outputs_of(&node);
    for (const Port output : outputs) backward.gradients.push_back(take(totals, output));
    const auto wanted = [&](Port input) {
      return is_active(*input.node) && is_float(input.type().dtype);
    };
    if (node.primitive->traits.no_gradient || std::ranges::none_of(node.inputs, wanted) ||
        std::ranges::none_of(backward.gradients, &Value::defined)) {
      return;
    }
    const bool decomposes =
        node.primitive->decompose &&
        (!node.primitive->gradient ||
         std::ranges::any_of(std::span(backward.gradients).subspan(1), &Value::defined));
    if (!node.primitive->gradient && !decomposes) {
      fail(
          "{}: it has no gradient rule; give its record one, or use stop_gradient or "
          "custom_gradient",
          describe(node));
    }
    const Values gradients = decomposes
                                 ? as_node(node, [&] { return by_decomposition(backward, node); })
                             : node.marks.is_users ? by_users_rule(backward, node)
                                                   : by_own_rule(backward, node);
    const Check check(graph_, node.primitive->name);
    check(gradients.size() <= node.inputs.size(), "its rule gives {} gradients for {} inputs",
          gradients.size(), node.inputs.size());
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined() || !wanted(node.inputs[i])) continue;
      const Type& type = node.inputs[i].type();
      const Type& given = port_in(graph_, gradients[i]).type();
      check((given.dtype == type.dtype || (given.dtype == f32 && is_half(type.dtype))) &&
                compatible(given.shape, type.shape),
            "its rule gives a gradient of {} for an input of {}", given, type);
      // Sizes that only a run knows would otherwise broadcast.
      add(totals, node.inputs[i],
          node.marks.is_users
              ? expect_shape(gradients[i], shape_of(primal(node.inputs[i])),
                             message("the gradient that the rule of {} gives for input {}",
                                     node.primitive->name, i))
              : gradients[i]);
    }
  }

  /// The composite's inner values are built again here. Planning merges them with the forward
  /// ones if those are in the same frame.
  Values by_decomposition(const Backward& backward, const Node& node) {
    const ScopeGuard nested = enter_decomposition();
    Forward forward{node.attributes};
    Ports xs;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      forward.inputs.push_back(identity(primal(node.inputs[i])));
      if (is_active(*node.inputs[i].node)) xs.push_back(port_of(forward.inputs[i]));
    }
    graph_.context.precision = node.marks.policy.precision;
    const Ports ys = ports_in(graph_, node.primitive->decompose(forward));
    graph_.context.precision = f32;
    Reverse inside(graph_, xs, ys, is_scaled_);
    Totals totals;
    for (std::size_t i = 0; i < ys.size(); ++i) inside.add(totals, ys[i], backward.gradients.at(i));
    inside.sweep(*graph_.context.frame, totals, false);
    Values gradients;
    for (const Value& input : forward.inputs) gradients.push_back(inside.results_[port_of(input)]);
    return gradients;
  }

  Values by_own_rule(Backward& backward, Node& node) {
    // In a loop, a gradient that is handed on is a running sum.
    const bool keeps_sum = node.frame->depth > 0 && is_cheap(node) &&
                           std::ranges::any_of(backward.gradients, [](const Value& gradient) {
                             return gradient.defined() && gradient.dtype() == f32;
                           });
    const auto dtype_of = [&](Port port) { return keeps_sum ? for_sums(port) : for_rules(port); };
    for (const Port input : node.inputs)
      backward.inputs.push_back(as(primal(input), dtype_of(input)));

    for (const Port output : outputs_of(&node)) {
      backward.outputs.push_back(as(primal(output), dtype_of(output)));
      Value& gradient = backward.gradients[output.index];
      if (is_float(output.type().dtype) && node.primitive != &cast_record())
        gradient = or_zeros(gradient, output, dtype_of(output));
    }
    return as_node(node, [&] { return node.primitive->gradient(backward); });
  }

  /// It gets the very values of the forward pass. A gradient that f16 would lose stays f32 where a
  /// policy lets the two mix and no kernel of the user's can meet it; or else it is scaled.
  Values by_users_rule(Backward& backward, Node& node) {
    const Ports outputs = outputs_of(&node);
    const bool may_vanish =
        graph_.cast != nullptr && std::ranges::any_of(outputs, [&](Port output) {
          return for_rules(output) != output.type().dtype;
        });
    const bool stays_wide = may_vanish && node.primitive == &custom_gradient_record();
    const Value lift = may_vanish && !stays_wide ? lift_for(backward.gradients) : Value();
    for (const Port input : node.inputs) backward.inputs.push_back(primal(input));
    for (const Port output : outputs) {
      backward.outputs.push_back(primal(output));
      Value& gradient = backward.gradients[output.index];
      if (!is_float(output.type().dtype)) continue;
      if (lift.defined() && gradient.defined()) gradient = cast(gradient, f32) * lift;
      gradient = or_zeros(gradient, output, stays_wide ? for_rules(output) : output.type().dtype);
    }
    Values gradients = as_node(node, [&] { return node.primitive->gradient(backward); });
    for (Value& gradient : gradients) {
      if (!lift.defined() || !gradient.defined() || !is_float(gradient.dtype())) continue;
      const DType wide = gradient.dtype() == f16 ? f32 : gradient.dtype();
      gradient = cast(gradient, wide) / cast(lift, wide);
    }
    return gradients;
  }

  /// Builds the body of the current frame as the gradient of `forward`, side `side` of its owner.
  void build_side(Frame* forward, std::size_t side, const Totals& outer, Totals& inner) {
    if (forward->recompute) {
      // Iterations that overlapped would each hold a block's activations.
      for (Frame* frame = graph_.context.frame; !frame->mirrors.empty(); frame = frame->parent) {
        frame->parallel_iterations = 1;
      }
      replay_.copy_nodes(*forward);
    }
    for (Node* exit : std::vector(forward->owner->get<Construct>().frames[0]->exits)) {
      const auto total = outer.find({exit});
      if (total == outer.end() || exit->role != Role::merge) continue;
      const Port value = leaving_value(*exit, forward, side);
      if (value.node == nullptr) continue;
      // What uses the result may have settled a size that only the other side has.
      const bool fits = compatible(total->second.shape(), value.type().shape);
      add(inner, value, fits ? total->second : reshape_to(total->second, shape_of(primal({exit}))));
    }
    for (Node* exit : std::vector(forward->exits)) {
      const auto total = outer.find({exit});
      if (total == outer.end() || exit->role != Role::collect) continue;
      const Port item = add_item(graph_, port_of(total->second), !exit->get<Collect>().reversed);
      add(inner, exit->inputs[1], value_of(graph_, item));
    }
    sweep(*forward, inner, false);
  }

  /// Moves the gradients of `forward`'s items out of `inner`, as the current frame sees them.
  std::vector<std::pair<Node*, Port>> take_items(const Frame* forward, Totals& inner) {
    std::vector<std::pair<Node*, Port>> items;
    std::erase_if(inner, [&](const auto& entry) {
      Node* node = entry.first.node;
      if (node->frame == forward && node->role == Role::item)
        items.emplace_back(node, visible(as(entry.second, for_rules(entry.first))));
      return node->frame == forward;
    });
    return items;
  }

  void collect_items(Frame* backward, const std::vector<std::pair<Node*, Port>>& items,
                     Totals& outer) {
    for (const auto& [item, gradient] : items) {
      add(outer, item->inputs[0],
          value_of(graph_,
                   add_collect(graph_, backward, gradient, !item->get<ItemInfo>().reversed)));
    }
  }

  static void forget_exits(const Node& owner, Totals& totals) {
    for (const Frame* frame : owner.get<Construct>().frames) {
      for (Node* exit : frame->exits) totals.erase({exit});
    }
  }

  void through_loop(Node& owner, Totals& outer) {
    Frame* forward = owner.get<Construct>().frames[0];
    struct Carried {
      Port forward;  // a loop variable, or an outer value whose gradient adds up over iterations
      Port backward;
    };
    std::vector<Carried> carried;
    for (Node* exit : std::vector(forward->exits)) {
      if (exit->role != Role::last || !is_active(*exit->inputs[1].node)) continue;
      carried.push_back(
          {exit->inputs[1], visible(or_zeros(take(outer, {exit}), {exit}, for_sums({exit})))});
    }
    const std::size_t variables = carried.size();
    Frame* backward = replay_.mirror_of(forward, true);
    std::vector<std::pair<Node*, Port>> items;
    {
      const ContextGuard inside(graph_, backward);
      Totals inner;
      for (auto& [variable, gradient] : carried) {
        const bool changes_shape = variable.node->get<CarriedInfo>().changes_shape;
        Type type = gradient.type();
        if (changes_shape) type.shape = variable.type().shape;
        gradient = add_carried(graph_, gradient, type, changes_shape);
        add(inner, variable.node->inputs[1], value_of(graph_, gradient));
      }
      build_side(forward, 0, outer, inner);
      for (const auto& [variable, gradient] : carried) {
        set_next(graph_, gradient,
                 port_of(or_zeros(take(inner, variable), variable, for_sums(variable))));
      }
      items = take_items(forward, inner);
      for (const auto& [captured, gradient] : inner)
        carried.push_back({captured, accumulate(captured, gradient)});
    }
    finish_loop(graph_, backward, visible(primal({&owner})));
    forget_exits(owner, outer);
    for (std::size_t i = 0; i < carried.size(); ++i) {
      const Port target = i < variables ? carried[i].forward.node->inputs[0] : carried[i].forward;
      add(outer, target, value_of(graph_, add_last(graph_, carried[i].backward)));
    }
    collect_items(backward, items, outer);
  }

  /// A variable of the current loop that sums `gradient` over its iterations.
  Port accumulate(Port captured, const Value& gradient) {
    Port zeros;
    {
      const ContextGuard outside(graph_, graph_.context.frame->parent);
      zeros = visible(zero_gradient(primal(captured), for_sums(captured)));
    }
    const Port total = add_carried(graph_, zeros, zeros.type(), false);
    set_next(graph_, total, port_of(add_gradients(value_of(graph_, total), gradient)));
    return total;
  }

  void through_branch(Node& owner, Totals& outer) {
    const std::vector<Frame*>& forward = owner.get<Construct>().frames;
    std::array<Frame*, 2> backward{};
    std::array<Totals, 2> inner;
    std::array<std::vector<std::pair<Node*, Port>>, 2> items;
    std::map<Port, Ports, InProgramOrder> captured;
    std::set<Port> summed;
    for (std::size_t side = 0; side < 2; ++side) {
      backward[side] = replay_.mirror_of(forward[side], false);
      const ContextGuard inside(graph_, backward[side]);
      build_side(forward[side], side, outer, inner[side]);
      items[side] = take_items(forward[side], inner[side]);
      for (const auto& [port, gradient] : inner[side]) {
        captured[port];
        if (gradient.dtype() != for_rules(port)) summed.insert(port);
      }
    }
    for (std::size_t side = 0; side < (forward[0]->always_taken ? 1 : 2); ++side) {
      const ContextGuard inside(graph_, backward[side]);
      for (auto& [port, sides] : captured) {
        const DType dtype = summed.contains(port) ? for_sums(port) : for_rules(port);
        sides.push_back(visible(or_zeros(take(inner[side], port), port, dtype)));
      }
    }
    Node* branch =
        finish_branch(graph_, backward[0], backward[1], visible(primal(owner.inputs[0])));
    forget_exits(owner, outer);
    for (const auto& [port, sides] : captured)
      add(outer, port, value_of(graph_, add_merge(graph_, branch, sides)));
    for (std::size_t side = 0; side < 2; ++side) collect_items(backward[side], items[side], outer);
  }

  GraphState& graph_;
  bool is_scaled_;
  ByAge<std::uint8_t> active_;
  Replay replay_;
  Totals results_;
};

}  // namespace

Values differentiate(GraphState& graph, const Values& ys, const Values& seeds, const Ports& xs,
                     bool is_scaled) {
  const Ports outputs = capture(graph, ports_in(graph, ys), "gradients");
  const ContextGuard as_built(graph);
  graph.context.precision = f32;  // a rule keeps the dtypes that it is given, whatever the policy
  graph.context.marks.is_gradient = true;
  Reverse reverse(graph, xs, outputs, is_scaled);
  Totals totals;
  // A gradient needs its y even where the arithmetic does not, so that fetching one runs the
  // writes and control dependencies that fetching y would.
  for (std::size_t i = 0; i < ys.size(); ++i) {
    reverse.add(totals, outputs[i],
                needing({seeds[i].defined() ? seeds[i] : ones_like(ys[i]), ys[i]}));
  }
  for (const Frame* frame = graph.context.frame; frame != nullptr; frame = frame->parent) {
    reverse.sweep(*frame, totals, true);
    // A gradient rule may itself differentiate forward values; copies come before their originals.
    for (std::size_t i = frame->mirrors.size(); i-- > 0;) {
      reverse.sweep(*frame->mirrors[i].frame, totals, true);
    }
  }
  Values results;
  for (const Port x : xs) results.push_back(reverse.result(x));
  return results;
}

}  // namespace freshet::internal
