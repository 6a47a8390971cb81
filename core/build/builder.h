// Adding nodes to a graph, and converting between its representation and the public handles.
#pragma once

#include "core/ir/ir.h"
#include "core/tensor/message.h"

namespace freshet::internal {

/// The user's most recent call on this thread.
SourceLine& current_line();

/// `what in "scope" (file:line)` for what is being built now; `graph` may be null.
std::string describe_here(const GraphState* graph, std::string_view what);

/// The checks of one public function, whose errors say where it was called.
class Check {
 public:
  Check(const GraphState& graph, std::string_view what) : graph_(&graph), what_(what) {}
  Check(const Value& operand, std::string_view what);

  template <class... Args>
  void operator()(bool condition, std::string_view pattern, const Args&... args) const {
    if (!condition) fail(pattern, args...);
  }
  template <class... Args>
  [[noreturn]] void fail(std::string_view pattern, const Args&... args) const {
    internal::fail("{}: {}", describe_here(graph_, what_), message(pattern, args...));
  }
  void floats(const Value& x) const {
    (*this)(is_float(x.dtype()), "it takes floats, not {}; cast first", x.dtype());
  }
  /// `axis` of `shape`, counted from the front.
  int axis(const Shape& shape, int axis) const {
    (*this)(axis >= -shape.rank() && axis < shape.rank(), "there is no axis {} in the shape {}",
            axis, shape);
    return shape.index(axis);
  }

 private:
  const GraphState* graph_;
  std::string_view what_;
};

struct HandleAccess {
  template <class H>
  static const Handle& get(const H& handle) {
    return handle.handle_;
  }
  template <class H>
  static H make(GraphState& graph, Port port) {
    H result;
    result.handle_ = {graph.weak_from_this(), port.node, port.index};
    return result;
  }
  static GraphState& state(const Graph& graph);
};

/// The graph of a handle; an error if it is empty or the graph is gone.
GraphState& graph_of(const Handle& handle);
/// What a handle refers to; an error unless it belongs to `graph`.
Port port_in(const GraphState& graph, const Handle& handle);

template <class H>
GraphState& graph_of(const H& handle) {
  return graph_of(HandleAccess::get(handle));
}
inline GraphState& graph_of(const Graph& graph) { return HandleAccess::state(graph); }
template <class H>
Port port_in(const GraphState& graph, const H& handle) {
  return port_in(graph, HandleAccess::get(handle));
}
template <class H>
Port port_of(const H& handle) {
  return port_in(graph_of(handle), handle);
}
Ports ports_in(const GraphState& graph, const Values& values);
/// The nodes of `ops`, without those that stand for nothing.
std::vector<Node*> nodes_in(const GraphState& graph, const Ops& ops);

inline Value value_of(GraphState& graph, Port port) {
  return port.node != nullptr ? HandleAccess::make<Value>(graph, port) : Value();
}
Values values_of(GraphState& graph, const Ports& ports);
Ports outputs_of(Node* node);
inline Op op_of(GraphState& graph, Node* node) { return HandleAccess::make<Op>(graph, {node}); }

/// Restores the graph's build context when it goes out of scope.
class ContextGuard {
 public:
  explicit ContextGuard(GraphState& graph) : graph_(graph), saved_(graph.context) {}
  /// Builds in `frame` meanwhile, under no control dependencies.
  ContextGuard(GraphState& graph, Frame* frame) : ContextGuard(graph) {
    graph.context.frame = frame;
    graph.context.after = nullptr;
  }
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ContextGuard(ContextGuard&&) = delete;
  ContextGuard& operator=(ContextGuard&&) = delete;
  ~ContextGuard() {
    graph_.context = saved_;
    current_line() = line_;
  }

 private:
  GraphState& graph_;
  BuildContext saved_;
  SourceLine line_ = current_line();
};

/// Makes the nodes that are built next look like `node`, in messages and to devices.
void stand_in_for(GraphState& graph, const Node& node);

/// Appends a node to the current frame, taking its inputs as they are.
Node* add_node(GraphState& graph, Role role, Ports inputs, Types types, Attributes attributes = {});
/// Appends a node that does what `original` does, to `inputs`, in the current frame.
Node* copy_node(GraphState& graph, const Node& original, Ports inputs);
Port add_constant(GraphState& graph, const Tensor& tensor);
Node* add_group(GraphState& graph, std::vector<Node*> controls);
/// The first of `values`, which needs the others too.
Value needing(const Values& values);
/// An i64 that differs for each call of this function, each iteration, each step and each seed.
Value random_key(Graph& graph);

/// Says whose `variable` is, and gives it back.
Variable owned_by(Owner owner, const Variable& variable, std::string total = {});

/// Under mixed precision, `value` cast to `dtype` if one is f32 and the other has 16 bits; else
/// itself.
Value reconciled(const Value& value, DType dtype);

/// The promotion rule, which `apply` follows: under mixed precision, if one of an op's inputs is
/// f32, those of 16 bits are cast to f32. Nothing else is ever promoted.
Values promoted(Values values);

/// `apply` for a primitive with one output.
inline Value apply_one(const Primitive& primitive, const Values& inputs,
                       Attributes attributes = {}) {
  return freshet::apply(primitive, inputs, std::move(attributes)).front();
}

}  // namespace freshet::internal
