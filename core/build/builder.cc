// Adding nodes to a graph, and the public handles to them.
#include "core/build/builder.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/build/frames.h"
#include "core/build/inference.h"
#include "core/tensor/elements.h"
#include "core/tensor/storage.h"

namespace freshet {
namespace internal {
namespace {

std::string describe(std::string_view what, const std::string* scope, SourceLine source) {
  std::string text(what);
  if (scope != nullptr && !scope->empty()) text += message(" in \"{}\"", *scope);
  if (source.file != nullptr) {
    const std::string_view path = source.file;
    text += message(" ({}:{})", path.substr(path.find_last_of('/') + 1), source.line);
  }
  return text;
}

}  // namespace

std::string name_of(const Node& node) {
  static constexpr std::array kNames{"",
                                     "input",
                                     "constant",
                                     "variable",
                                     "read",
                                     "assign",
                                     "identity",
                                     "stop_gradient",
                                     "group",
                                     "random",
                                     "loop",
                                     "cond",
                                     "loop variable",
                                     "loop input",
                                     "loop result",
                                     "cond result",
                                     "saved value"};
  if (node.role == Role::kernel) return node.primitive->name;
  if (node.role == Role::read)
    return message("read of \"{}\"", node.inputs[0].node->get<VariableInfo>().name);
  if (node.role == Role::input) return message("input \"{}\"", node.get<InputInfo>().name);
  return kNames.at(static_cast<std::size_t>(node.role));
}

GraphState::GraphState()
    : frames(1), self(std::shared_ptr<GraphState>(std::shared_ptr<GraphState>(), this)) {
  context = {.frame = root(), .scope = intern(""), .device = intern(""), .random_id = &random_ops};
}

SourceLine& current_line() {
  thread_local SourceLine line;
  return line;
}

std::string describe(const Node& node) { return describe(name_of(node), node.scope, node.source); }

std::string describe_here(const GraphState* graph, std::string_view what) {
  return describe(what, graph != nullptr ? graph->context.scope : nullptr, current_line());
}

Check::Check(const Value& operand, std::string_view what) : graph_(nullptr), what_(what) {
  (*this)(operand.defined(), "an operand is an empty Value");
  graph_ = &graph_of(operand);
}

GraphState& HandleAccess::state(const Graph& graph) {
  require(graph.state_ != nullptr, "this Graph has been moved from");
  return *graph.state_;
}

GraphState& graph_of(const Handle& handle) {
  const std::shared_ptr<GraphState> graph = handle.graph.lock();
  if (graph == nullptr) {
    fail("{}: {}", describe_here(nullptr, "a Value or Variable"),
         handle.node == nullptr ? "it is empty: nothing was assigned to it"
                                : "its graph has been destroyed");
  }
  return *graph;
}

Port port_in(const GraphState& graph, const Handle& handle) {
  if (&graph_of(handle) != &graph) {
    fail("{}: {} belongs to another graph", describe_here(nullptr, "an operand"),
         describe(*handle.node));
  }
  return {handle.node, handle.index};
}

Ports ports_in(const GraphState& graph, const Values& values) {
  Ports ports;
  ports.reserve(values.size());
  for (const Value& value : values) ports.push_back(port_in(graph, value));
  return ports;
}

std::vector<Node*> nodes_in(const GraphState& graph, const Ops& ops) {
  std::vector<Node*> nodes;
  for (const Op& op : ops) {
    if (HandleAccess::get(op).node != nullptr) nodes.push_back(port_in(graph, op).node);
  }
  return nodes;
}

Values values_of(GraphState& graph, const Ports& ports) {
  Values values;
  values.reserve(ports.size());
  for (const Port port : ports) values.push_back(value_of(graph, port));
  return values;
}

Ports outputs_of(Node* node) {
  Ports ports(node->types.size());
  for (std::size_t i = 0; i < ports.size(); ++i) ports[i] = {node, static_cast<int>(i)};
  return ports;
}

void stand_in_for(GraphState& graph, const Node& node) {
  graph.context.scope = node.scope;
  graph.context.device = node.device;
  graph.context.marks = node.marks;
  graph.context.marks.is_users = false;
  current_line() = node.source;
}

Node* add_node(GraphState& graph, Role role, Ports inputs, Types types, Attributes attributes) {
  const std::scoped_lock lock(graph.mutex);
  const BuildContext& context = graph.context;
  Node& node = graph.nodes.emplace_back();
  node.id = static_cast<int>(graph.nodes.size()) - 1;
  node.role = role;
  node.marks = context.marks;
  node.attributes = std::move(attributes);
  node.inputs = std::move(inputs);
  node.types = std::move(types);
  node.after = context.after;
  node.frame = context.frame;
  node.scope = context.scope;
  node.device = context.device;
  node.source = current_line();
  context.frame->nodes.push_back(&node);
  if (role == Role::assign) context.frame->writes.push_back(&node);
  return &node;
}

Node* copy_node(GraphState& graph, const Node& original, Ports inputs) {
  Node* node =
      add_node(graph, original.role, std::move(inputs), original.types, original.attributes);
  node->primitive = original.primitive;
  node->arrives_later = original.arrives_later;
  node->marks = original.marks;
  node->scope = original.scope;
  node->device = original.device;
  node->source = original.source;
  return node;
}

Port add_constant(GraphState& graph, const Tensor& tensor) {
  return {add_node(graph, Role::constant, {}, {{tensor.dtype(), tensor.shape()}}, tensor)};
}

Node* add_group(GraphState& graph, std::vector<Node*> controls) {
  Node* node = add_node(graph, Role::group, {}, {});
  node->controls = std::move(controls);
  return node;
}

Value needing(const Values& values) {
  GraphState& graph = graph_of(values.front());
  const Ports inputs = capture(graph, ports_in(graph, values), "identity");
  return value_of(graph, {add_node(graph, Role::identity, inputs, {inputs.front().type()})});
}

Value reconciled(const Value& value, DType dtype) {
  const GraphState& graph = graph_of(value);
  const Type& type = port_of(value).type();
  const bool mixed = (type.dtype == f32 && is_half(dtype)) || (is_half(type.dtype) && dtype == f32);
  return graph.cast != nullptr && mixed && type.list_depth == 0
             ? apply_one(*graph.cast, {value}, Cast{dtype})
             : value;
}

Values promoted(Values values) {
  const auto is_wide = [](const Value& value) {
    return port_of(value).type().list_depth == 0 && value.dtype() == f32;
  };
  if (graph_of(values.front()).cast == nullptr || std::ranges::none_of(values, is_wide))
    return values;
  for (Value& value : values) value = reconciled(value, f32);
  return values;
}

Value random_key(Graph& graph) {
  GraphState& state = graph_of(graph);
  return value_of(state, {add_node(state, Role::random_key, {}, {{i64}},
                                   RandomKey{(*state.context.random_id)++})});
}

}  // namespace internal

using internal::graph_of;
using internal::port_of;

Site::Site(const char* file, int line) : is_users(file != nullptr) {
  if (is_users) internal::current_line() = {file, line};
}

DType Value::dtype() const { return port_of(*this).type().dtype; }
const Shape& Value::shape() const { return port_of(*this).type().shape; }
Graph& Value::graph() const { return graph_of(*this).self; }
const std::string& Value::device() const { return *port_of(*this).node->device; }

Op::Op(const Value& value) : Op(internal::op_of(graph_of(value), port_of(value).node)) {}

Value Operand::to_value(Graph& graph, DType dtype) const {
  if (!is_number()) return value_;
  const Tensor number = kind_ == Kind::integer ? Tensor(integer_) : Tensor(real_);
  const Tensor converted = internal::converted_if_exact(number, dtype);
  // Under mixed precision, a number such as 1e-8, -1e9 or 1 - 1e-7 must not lose its point.
  if (internal::is_half(dtype) && graph_of(graph).cast != nullptr) {
    const auto kept = converted.item<double>();
    if (kept != real_ && (std::abs(kept) == 1 || std::abs(kept - real_) > 0.01 * std::abs(real_)))
      return graph.constant(number.to(f32));
  }
  internal::Check(graph_of(graph), "a number")(
      converted.dtype() == dtype,
      "{} is not a value of {}, the dtype of the other operand; cast that first", real_, dtype);
  return graph.constant(converted);
}

std::optional<OpSharding> Splits::along(const std::vector<int>& input_axes,
                                        const std::vector<int>& output_axes) const {
  if (kept >= input_axes.size() || input_axes[kept] != sharding().axis) return std::nullopt;
  OpSharding chosen;
  for (const int axis : input_axes) chosen.inputs.push_back(sharding().on(axis));
  for (const int axis : output_axes) chosen.outputs.push_back(sharding().on(axis));
  chosen.inputs.resize(inputs.size());
  return chosen;
}

Values apply(const Primitive& primitive, const Values& inputs, Attributes attributes, Site site) {
  const internal::Check check(inputs.empty() ? Value() : inputs.front(), primitive.name);
  check(primitive.decompose || (primitive.infer && primitive.cpu),
        "a primitive needs a shape rule and a kernel, or else a decomposition");
  for (const Value& input : inputs) check(input.defined(), "an operand is an empty Value");
  internal::GraphState& graph = graph_of(inputs.front());
  const std::scoped_lock lock(graph.mutex);
  internal::Ports ports = capture(graph, ports_in(graph, inputs), primitive.name);
  if (graph.cast != nullptr && !primitive.traits.mixes_dtypes)
    ports = ports_in(graph, internal::promoted(values_of(graph, ports)));
  // An op with a shape rule has chosen its own dtypes.
  const internal::Policy policy{graph.cast, primitive.infer ? f32 : graph.context.precision};
  Signature signature{attributes};
  for (const internal::Port port : ports) signature.inputs.push_back(port.type());
  try {
    signature.outputs = internal::infer(primitive, signature, policy);
  } catch (const std::exception&) {
    check.fail("{}", internal::current_exception_text());
  }
  check(!signature.outputs.empty(), "its shape rule gives no outputs");
  internal::Node* node = add_node(graph, internal::Role::kernel, std::move(ports),
                                  std::move(signature.outputs), std::move(attributes));
  node->primitive = &primitive;
  node->marks.is_users = site.is_users;
  node->marks.policy = policy;
  return values_of(graph, outputs_of(node));
}

}  // namespace freshet
