// Follows the graph as it grows, and runs the kernels of small nodes whose inputs are known.
#include "runtime/io/onnx/import/facts.h"

#include <algorithm>

#include "core/device/cpu/device.h"
#include "core/tensor/storage.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"

namespace freshet::internal::onnx {
namespace {

/// The most elements of a value that is worked out, and of one that is followed one by one.
constexpr std::int64_t kLargestKnown = 1024;
constexpr std::int64_t kLargestFollowed = 64;

bool is_small(const Type& type, std::int64_t most) {
  return type.list_depth == 0 &&
         (type.dtype == DType::none || (type.shape.known() && type.shape.elements() <= most));
}

bool is_followed(const Type& type) {
  return (type.dtype == i64 || type.dtype == i32 || type.dtype == boolean) &&
         is_small(type, kLargestFollowed);
}

bool only_moves(const Node& node) {
  const std::array records{&reshape_record(), &broadcast_record(), &concat_record(),
                           &slice_record(),   &split_record(),     &gather_record()};
  return std::ranges::count(records, node.primitive) > 0 || !transposed_axes(node).empty();
}

}  // namespace

bool same_size(const Size& a, const Size& b) {
  if (!a.value.defined() || !b.value.defined()) return !b.value.defined() && is_number(a, b.number);
  const Node& first = *port_of(a.value).node;
  const Node& second = *port_of(b.value).node;
  return port_of(a.value) == port_of(b.value) ||
         (first.primitive == &count_record() && second.primitive == first.primitive &&
          first.inputs == second.inputs && first.attributes == second.attributes);
}

bool same_sizes(const Sizes& a, const Sizes& b) { return std::ranges::equal(a, b, same_size); }

Facts::Facts(GraphState& graph) : graph_(graph), host_(make_cpu_device()) {}

std::optional<Tensor> Facts::tensor(const Value& value) {
  catch_up();
  return known(port_of(value));
}

Sizes Facts::elements(const Value& value) {
  const Port port = port_of(value);
  require(is_integer(value.dtype()) && is_small(port.type(), kLargestKnown),
          "it needs a few integers whose number is known, not {}", port.type());
  catch_up();
  Sizes sizes;
  for (const Element& element : elements_of(port)) {
    const Value whole = value_of(graph_, element.port);
    sizes.push_back(!whole.defined()    ? Size(element.number)
                    : whole.rank() == 0 ? whole
                                        : gather(flatten(whole, 0), element.index));
  }
  return sizes;
}

bool Facts::are_sizes(const Value& value) {
  catch_up();
  return std::ranges::all_of(elements_of(port_of(value)), [](const Element& element) {
    return element.port.node == nullptr || element.is_size;
  });
}

std::optional<Tensor> Facts::known(Port port) const {
  if (port.node->role == Role::constant) return port.node->get<Tensor>();
  if (is_known_shape(port.type())) return bare_shape(port.type().shape);
  const auto found = tensors_.find(port);
  return found != tensors_.end() ? std::optional(found->second) : std::nullopt;
}

Facts::Elements Facts::elements_of(Port port) const {
  if (const auto found = partly_known_.find(port); found != partly_known_.end())
    return found->second;
  Elements all;
  if (const auto tensor = known(port)) {
    for (const std::int64_t number : tensor->to_vector<std::int64_t>())
      all.push_back({.number = number, .is_size = number >= 0});
  }
  while (std::ssize(all) < port.type().shape.elements()) all.push_back({0, port, std::ssize(all)});
  return all;
}

void Facts::note(Port port, Elements elements) {
  std::vector<std::int64_t> numbers;
  for (const Element& element : elements) {
    if (element.port.node != nullptr) return void(partly_known_[port] = std::move(elements));
    numbers.push_back(element.number);
  }
  tensors_[port] = Tensor(numbers, port.type().shape).to(port.type().dtype);
}

void Facts::catch_up() {
  for (; seen_ < graph_.nodes.size(); ++seen_) {
    try {
      learn(graph_.nodes[seen_]);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it fails if it runs
    }
  }
}

void Facts::learn(Node& node) {
  const bool passes_on = node.role == Role::identity || node.role == Role::stop;
  if (!passes_on && (node.role != Role::kernel || node.marks.is_users ||
                     node.primitive->traits.stateful || !node.primitive->cpu))
    return;
  std::vector<Tensor> inputs;
  for (const Port input : node.inputs) {
    if (const auto tensor = known(input)) inputs.push_back(*tensor);
  }
  if (inputs.size() == node.inputs.size()) {
    if (passes_on) return void(tensors_[{&node}] = inputs[0]);
    for (int i = 0; const Tensor& result : run(node, inputs)) tensors_[{&node, i++}] = result;
    return;
  }
  if (!std::ranges::all_of(node.types, is_followed)) return;
  if (node.primitive == &count_record()) {
    note({&node}, {{.port = {&node}, .is_size = true}});
  } else if (!is_followed(node.inputs[0].type())) {
    return;
  } else if (passes_on || (node.primitive == &cast_record() && node.types[0].dtype != boolean &&
                           node.inputs[0].type().dtype != boolean)) {
    note({&node}, elements_of(node.inputs[0]));
  } else if (only_moves(node)) {
    follow_moves(node);
  } else if (table_op(node.primitive) &&
             std::ranges::all_of(node.inputs, is_followed, &Port::type)) {
    follow_arithmetic(node);
  }
}

// The op itself moves the elements' positions in a list of them all.
void Facts::follow_moves(Node& node) {
  Elements all;
  std::vector<Tensor> inputs;
  for (const Port input : node.inputs) {
    if (!inputs.empty() && node.primitive != &concat_record()) {
      const auto tensor = known(input);
      if (!tensor) return;
      inputs.push_back(*tensor);
      continue;
    }
    std::vector<std::int64_t> positions;
    for (const Element& element : elements_of(input)) {
      positions.push_back(std::ssize(all));
      all.push_back(element);
    }
    inputs.emplace_back(positions, input.type().shape);
  }
  for (int i = 0; const Tensor& result : run(node, inputs)) {
    Elements moved;
    for (const std::int64_t position : result.data<std::int64_t>()) moved.push_back(all[position]);
    note({&node, i++}, moved);
  }
}

void Facts::follow_arithmetic(Node& node) {
  using enum Elementwise;
  const Elementwise op = *table_op(node.primitive);
  const Shape& shape = node.types[0].shape;
  std::vector<Elements> operands;
  std::vector<Tensor> inputs;
  for (const Port input : node.inputs) {
    Elements& own = operands.emplace_back(elements_of(input));
    if (own.size() == 1) own.assign(shape.elements(), Element(own[0]));
    if (std::ssize(own) != shape.elements()) return;
    std::vector<std::int64_t> numbers;
    for (const Element& each : own) numbers.push_back(each.port.node != nullptr ? 1 : each.number);
    inputs.push_back(Tensor(numbers, shape).to(input.type().dtype));
  }
  Elements results;
  for (const std::int64_t number : run(node, inputs).at(0).to_vector<std::int64_t>()) {
    const auto i = std::ssize(results);
    const Element& a = operands.front()[i];
    const Element& b = operands.back()[i];
    const auto is_known = [&](const Elements& own) { return own[i].port.node == nullptr; };
    // Every size compares with these as 1 does.
    const bool is_decided = op >= less && op <= not_equal && a.is_size &&
                            is_known(operands.back()) && b.number < (op == less ? 1 : 0);
    if (std::ranges::all_of(operands, is_known) || is_decided) {
      results.push_back({.number = number, .is_size = number >= 0});
    } else if (op == select && is_known(operands[0])) {
      results.push_back(operands[a.number != 0 ? 1 : 2][i]);
    } else {
      const bool keeps_sign = op == add || op == multiply || op == divide || op == maximum;
      results.push_back({0, {&node}, i, keeps_sign && a.is_size && b.is_size});
    }
  }
  note({&node}, results);
}

std::vector<Tensor> Facts::run(const Node& node, const std::vector<Tensor>& inputs) {
  const Primitive& op = *node.primitive;
  Signature signature{node.attributes};
  std::vector<const Tensor*> given;
  for (const Tensor& input : inputs)
    signature.inputs.push_back({input.dtype(), given.emplace_back(&input)->shape()});
  signature.outputs = op.infer(signature);
  for (const Types* types : {&signature.inputs, &signature.outputs}) {
    if (!std::ranges::all_of(*types, [](const Type& t) { return is_small(t, kLargestKnown); }))
      return {};
  }
  std::vector<Tensor> results;
  bool has_work = op.traits.makes_outputs;
  for (const Type& type : signature.outputs) {
    results.push_back(op.traits.makes_outputs ? Tensor() : Tensor(type.dtype, type.shape));
    has_work = has_work || type.shape.elements() > 0;
  }
  if (has_work)
    op.cpu(signature)(KernelContext({given, results, host_.get(), &one_thread_, nullptr, false}));
  return results;
}

}  // namespace freshet::internal::onnx
