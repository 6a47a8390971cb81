// Loops, branches and control edges, with the checks of what users' functions return.
#include "core/build/builder.h"
#include "core/build/frames.h"
#include "core/build/loops.h"
#include "core/tensor/shapes.h"

namespace freshet {
namespace internal {
namespace {

Port predicate_port(GraphState& graph, const Value& value, const Check& check) {
  const Port port = capture(graph, port_in(graph, value), "a predicate");
  check(port.type() == Type{boolean}, "the predicate must be a bool scalar, not {}{}", port.type(),
        port.type().dtype == boolean ? "; reduce it with all or any" : "");
  return port;
}

Port start_carrying(GraphState& graph, Port initial, std::size_t i, const LoopOptions& options,
                    const Check& check) {
  if (options.shapes.empty()) return add_carried(graph, initial, initial.type(), false);
  const std::optional<Shape>& declared = options.shapes[i];
  const Shape shape = declared.value_or(initial.type().shape);
  check(compatible(shape, initial.type().shape),
        "loop variable {} starts as {}, which does not fit its declared shape {}", i,
        initial.type(), shape);
  return add_carried(graph, initial, {initial.type().dtype, shape}, declared.has_value());
}

void check_next(const Type& before, const Type& after, std::size_t i, const Check& check) {
  check(before.dtype == after.dtype,
        "loop variable {} enters as {} but the body returns {}; cast one of them", i, before,
        after);
  check(compatible(before.shape, after.shape),
        "loop variable {} enters as {} but the body returns {}; if its sizes change, declare "
        "them as -1 in the loop's `shapes` option",
        i, before, after);
}

struct Side {
  Frame* frame;
  Ports values;
  Op op;
};

Side build_side(GraphState& graph, const FrameFunction& function) {
  Frame* frame = new_frame(graph, Frame::Kind::branch);
  const ContextGuard inside(graph, frame);
  const Results results = function();
  return {frame, capture(graph, ports_in(graph, results.values), "a branch's result"), results.op};
}

Results join(GraphState& graph, Port predicate, const Side& if_true, const Side& if_false) {
  Node* node = finish_branch(graph, if_true.frame, if_false.frame, predicate);
  Results results;
  for (std::size_t i = 0; i < if_true.values.size(); ++i) {
    Ports sides{if_true.values[i]};
    if (!if_true.frame->always_taken) sides.push_back(if_false.values[i]);
    results.values.push_back(value_of(graph, add_merge(graph, node, sides)));
  }
  results.op = group({op_of(graph, node), if_true.op, if_false.op});
  return results;
}

}  // namespace

Values build_loop(GraphState& graph, const LoopSpec& spec) {
  const Check check(graph, spec.what);
  const LoopOptions& options = spec.options;
  const std::size_t count = spec.initial.size();
  check(options.parallel_iterations >= 1, "parallel_iterations must be at least 1, not {}",
        options.parallel_iterations);
  check(options.shapes.empty() || options.shapes.size() == count,
        "`shapes` has {} entries for {} loop variables", options.shapes.size(), count);
  const Ports initial = capture(graph, ports_in(graph, spec.initial), spec.what);
  Port condition;
  if (!spec.test) condition = capture(graph, port_in(graph, spec.count), spec.what);

  Frame* frame = new_frame(graph, Frame::Kind::loop);
  frame->parallel_iterations = options.parallel_iterations;
  Ports arguments;
  Ports results;
  {
    const SourceLine line = current_line();
    const ContextGuard inside(graph, frame);
    for (std::size_t i = 0; i < count; ++i) {
      arguments.push_back(start_carrying(graph, initial[i], i, options, check));
    }
    if (spec.test) condition = predicate_port(graph, spec.test(values_of(graph, arguments)), check);
    frame->body_start = frame->nodes.size();
    for (const Value& list : spec.lists) {
      arguments.push_back(add_item(graph, port_in(graph, list), spec.reversed));
    }
    const Values values = values_of(graph, arguments);
    const FrameFunction body = [&] { return Results{spec.body(values)}; };
    Results returned = options.recompute ? recompute(graph.self, body) : body();
    current_line() = line;
    for (std::size_t i = 0; i < std::min(count, returned.values.size()); ++i)
      returned.values[i] = reconciled(returned.values[i], arguments[i].type().dtype);
    results = capture(graph, ports_in(graph, returned.values), spec.what);
    check(spec.has_outputs ? results.size() >= count : results.size() == count,
          "the body returns {} values for {} loop variables", results.size(), count);
    for (std::size_t i = 0; i < count; ++i) {
      check_next(arguments[i].type(), results[i].type(), i, check);
      set_next(graph, arguments[i], results[i]);
    }
  }
  finish_loop(graph, frame, condition);
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i] = i < count ? add_last(graph, arguments[i])
                           : add_collect(graph, frame, results[i], spec.reversed);
  }
  return values_of(graph, results);
}

Values while_loop(const std::function<Value(const Values&)>& test,
                  const std::function<Values(const Values&)>& body, const Values& initial,
                  const LoopOptions& options) {
  return build_loop(
      graph_of(first_graph(initial, "while_loop")),
      {.what = "while_loop", .test = test, .initial = initial, .body = body, .options = options});
}

Results cond(const Value& predicate, const FrameFunction& if_true, const FrameFunction& if_false) {
  const Check check(predicate, "cond");
  GraphState& graph = graph_of(predicate);
  const Port port = predicate_port(graph, predicate, check);
  Side yes = build_side(graph, if_true);
  Side no = build_side(graph, if_false);
  check(yes.values.size() == no.values.size(), "the branches return {} and {} values",
        yes.values.size(), no.values.size());
  for (std::size_t i = 0; i < yes.values.size(); ++i) {
    for (const auto& [side, other] : {std::pair{&yes, &no}, {&no, &yes}}) {
      if (other->values[i].type().dtype != f32) continue;
      const ContextGuard inside(graph, side->frame);
      side->values[i] = port_of(reconciled(value_of(graph, side->values[i]), f32));
    }
    const Type& a = yes.values[i].type();
    const Type& b = no.values[i].type();
    check(a.dtype == b.dtype && a.shape.rank() == b.shape.rank(),
          "result {} is {} if true but {} if false; the dtypes and ranks must agree", i, a, b);
  }
  return join(graph, port, yes, no);
}

// A recomputed block is a branch that is always taken.
Results recompute(Graph& graph, const FrameFunction& block) {
  GraphState& state = graph_of(graph);
  const Port always = add_constant(state, true);
  const Side taken = build_side(state, block);
  taken.frame->always_taken = true;
  taken.frame->recompute = true;
  const Side never = build_side(state, [] { return Results{}; });
  return join(state, always, taken, never);
}

Graph& first_graph(const Values& values, std::string_view user) {
  if (values.empty()) fail("{}: it needs at least one value", describe_here(nullptr, user));
  return values.front().graph();
}

}  // namespace internal

Op group(const Ops& ops, Site /*site*/) {
  for (const Op& op : ops) {
    if (internal::HandleAccess::get(op).node == nullptr) continue;
    internal::GraphState& graph = internal::graph_of(op);
    return op_of(graph, add_group(graph, nodes_in(graph, ops)));
  }
  return {};
}

Value with_dependencies(const Ops& ops, const Arg& value) {
  const auto after = value.graph().control_dependencies(ops);
  return identity(value);
}

Value identity(const Arg& value) { return internal::needing({value}); }

Value stop_gradient(const Arg& value) {
  internal::GraphState& graph = internal::graph_of(value);
  const internal::Port input = capture(graph, internal::port_of(value), "stop_gradient");
  return value_of(graph, {add_node(graph, internal::Role::stop, {input}, {input.type()})});
}

}  // namespace freshet
