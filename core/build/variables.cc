// Declaring, sharing, reading and writing variables.
#include <algorithm>
#include <numeric>

#include "core/build/builder.h"
#include "core/build/frames.h"
#include "core/build/scopes.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"

namespace freshet {

using namespace internal;

namespace {

const VariableInfo& info(const Variable& variable) {
  return port_of(variable).node->get<VariableInfo>();
}

/// `value` in the root frame: the nodes of it that were built in a loop or branch are copied there.
Port hoist(GraphState& graph, Port value, const Check& check) {
  std::map<int, const Node*> sources;
  for (std::vector<const Node*> stack{value.node}; !stack.empty();) {
    const Node* node = stack.back();
    stack.pop_back();
    if (!sources.emplace(node->id, node).second) continue;
    check(node->role != Role::input && node->role != Role::assign,
          "its initial value depends on {}, which needs a run; assign to the variable instead",
          describe(*node));
    check(node->frame == graph.root() || is_complete(*node) || node->role < Role::loop,
          "its initial value depends on the iteration or branch, through {}; a variable is made "
          "once, so initialize it from values that do not",
          describe(*node));
    for (const Port input : node->inputs) stack.push_back(input.node);
  }
  check(value.node->frame == graph.root() || !is_complete(*value.node),
        "its initial value, {}, escapes the frame that it was built in", describe(*value.node));
  std::map<const Node*, Node*> copies;
  const auto at_root = [&](Port port) {
    const auto copy = copies.find(port.node);
    return copy == copies.end() ? port : Port{copy->second, port.index};
  };
  for (const auto& [id, node] : sources) {
    if (is_complete(*node)) continue;
    Ports inputs = node->inputs;
    std::ranges::transform(inputs, inputs.begin(), at_root);
    copies[node] = copy_node(graph, *node, inputs);
  }
  return at_root(value);
}

Node* create(GraphState& graph, const std::string& name, const Type& type,
             const Initializer& initializer, VariableOptions options, const Check& check) {
  check(type.shape.known(), "its shape {} must be fully known", type.shape);
  // Random initial values follow from the name, so they do not change as other nodes are added.
  std::uint64_t random_id = std::accumulate(name.begin(), name.end(), std::uint64_t{0},
                                            [](auto a, unsigned char b) { return mix(a, b); });
  const ContextGuard at_root(graph, graph.root());
  graph.context.random_id = &random_id;
  const SourceLine line = current_line();
  const Value first = initializer(graph.self, type.shape, type.dtype);
  current_line() = line;
  const Port initial = hoist(graph, port_in(graph, first), check);
  check(initial.type() == type, "it is declared as {} but its initial value is {}", type,
        initial.type());
  check(options.holding != Holding::sync_on_read || type.dtype != boolean,
        "bools cannot be added up");
  check(options.holding != Holding::split || type.shape.rank() > 0, "a scalar cannot be split");
  options.trainable = options.trainable && is_float(type.dtype) && !options.transient &&
                      options.holding == Holding::mirrored;
  const bool frozen = options.trainable && is_frozen(graph, name);
  options.trainable = options.trainable && !frozen;
  const std::scoped_lock lock(graph.mutex);
  Node* node = add_node(
      graph, Role::variable, {}, {type},
      VariableInfo{name, static_cast<int>(graph.variables.size()), options, initial, frozen});
  graph.variables.push_back(node);
  graph.variables_by_name.emplace(name, node);
  return node;
}

}  // namespace

Variable internal::owned_by(Owner owner, const Variable& variable, std::string total) {
  const std::scoped_lock lock(graph_of(variable).mutex);
  // In place, since `Variable::name` gives a reference.
  auto& known = const_cast<VariableInfo&>(info(variable));
  if (known.owner != owner) std::tie(known.owner, known.total) = std::pair(owner, std::move(total));
  return variable;
}

Initializer::Initializer(const Tensor& tensor)
    : function_([tensor](Graph& graph, const Shape& shape, DType dtype) {
        const Tensor converted = converted_if_exact(tensor, dtype);
        return graph.constant(tensor.shape().rank() > 0 ? converted : filled(converted, shape));
      }) {}

Initializer::Initializer(const Value& value)
    : function_([value](Graph&, const Shape&, DType) { return value; }) {}

Variable Graph::variable(std::string_view name, const Shape& shape, const Initializer& initializer,
                         const VariableOptions& options, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  const std::string full = join_names(*graph.context.scope, name);
  const std::string what = message("variable \"{}\"", name);
  const Check check(graph, what);
  check(!name.empty(), "a variable needs a name");
  const Type type{options.dtype, shape};
  const auto found = graph.variables_by_name.find(full);
  if (found == graph.variables_by_name.end()) {
    if (graph.context.reuse == Reuse::yes) {
      check.fail("there is no \"{}\" to reuse; {}. Reuse::automatic creates what is missing", full,
                 near_names(graph, full));
    }
    return HandleAccess::make<Variable>(graph,
                                        {create(graph, full, type, initializer, options, check)});
  }
  Node* node = found->second;
  check(graph.context.reuse != Reuse::no,
        "\"{}\" already exists, as {}; to share it, open its scope with Reuse::yes or "
        "Reuse::automatic, or else choose another name",
        full, describe(*node));
  if (node->types.front() != type) {
    check.fail("cannot reuse \"{}\" as {}: it is {}; {}", full, type, node->types.front(),
               near_names(graph, full));
  }
  return HandleAccess::make<Variable>(graph, {node});
}

void Graph::freeze(std::string_view scope_pattern, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  for (const Variable& variable : trainable_variables()) {
    Check(graph, "freeze")(!matches_scope(variable.name(), scope_pattern),
                           "\"{}\" exists already; freeze its scope before building it",
                           variable.name());
  }
  graph.frozen_scopes.emplace_back(scope_pattern);
}

Variables Graph::variables(std::string_view scope_prefix) const {
  GraphState& graph = graph_of(*this);
  require_scope(graph, scope_prefix, "variables");
  Variables found;
  for (Node* node : graph.variables) {
    if (under_scope(node->get<VariableInfo>().name, scope_prefix)) {
      found.push_back(HandleAccess::make<Variable>(graph, {node}));
    }
  }
  return found;
}

Variables Graph::trainable_variables(std::string_view scope_prefix) const {
  Variables found = variables(scope_prefix);
  std::erase_if(found, [](const Variable& variable) { return !variable.trainable(); });
  return found;
}

const std::string& Variable::name() const { return info(*this).name; }
DType Variable::dtype() const { return port_of(*this).type().dtype; }
const Shape& Variable::shape() const { return port_of(*this).type().shape; }
bool Variable::trainable() const { return info(*this).options.trainable; }
Graph& Variable::graph() const { return graph_of(*this).self; }
const std::string& Variable::device() const { return *port_of(*this).node->device; }

Value Variable::read(Site /*site*/) const {
  GraphState& graph = graph_of(*this);
  const Port variable = port_of(*this);
  return value_of(graph, {add_node(graph, Role::read, {variable}, {variable.type()})});
}

Variable::operator Value() const { return read(); }

Value Variable::assign(const Operand& value) const {
  GraphState& graph = graph_of(*this);
  const Port variable = port_of(*this);
  const Type& type = variable.type();
  const Port source =
      capture(graph, port_in(graph, reconciled(value.to_value(graph.self, type.dtype), type.dtype)),
              "assign");
  Check(graph, "assign")(
      source.type().dtype == type.dtype && compatible(source.type().shape, type.shape),
      "cannot assign {} to \"{}\", which is {}", source.type(), name(), type);
  return value_of(graph, {add_node(graph, Role::assign, {source, variable}, {type})});
}

}  // namespace freshet
