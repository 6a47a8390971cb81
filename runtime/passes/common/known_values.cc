// Constant folding, and finding common subexpressions.
#include "runtime/passes/common/known_values.h"

#include <freshet/math.h>

#include <algorithm>

#include "core/device/cpu/thread_pool.h"
#include "core/tensor/hash.h"
#include "core/tensor/storage.h"
#include "runtime/plan/plan.h"

namespace freshet::internal {
namespace {

constexpr std::size_t kLargestShared = 16 << 10;

/// Runs a copy of a node whose inputs are constants.
class Folder {
 public:
  Folder(const Node& node, Device& host) : node_(node), host_(&host) {
    for (const Port input : std::exchange(node_.inputs, {})) inputs_.push_back(*input.node);
  }

  Tensor operator()(const Binding& binding) const {
    std::vector<Tensor> tensors;
    std::vector<const Tensor*> given;
    tensors.reserve(inputs_.size());
    Signature signature{binding(node_.attributes), {}, binding(node_.types)};
    for (const Node& input : inputs_) {
      given.push_back(&tensors.emplace_back(constant_of(input, binding)));
      signature.inputs.push_back({given.back()->dtype(), given.back()->shape()});
    }
    const Prepared prepared = prepare(node_, std::move(signature), *host_);
    const Type& type = prepared.outputs[0];
    Tensor result =
        node_.primitive->traits.makes_outputs ? Tensor() : uninitialized(type.dtype, type.shape);
    ThreadPool one_thread(1);
    if (prepared.kernel)
      prepared.kernel(
          KernelContext({given, {&result, 1}, host_, &one_thread, nullptr, node_.marks.is_users}));
    return result;
  }

 private:
  Node node_;
  std::vector<Node> inputs_;
  Device* host_;
};

}  // namespace

Port KnownValues::constant(const Tensor& tensor, const Node& like) {
  GraphState& graph = editor_.graph();
  Port unshared;
  Port* port = &unshared;
  if (tensor.bytes().size() <= kLargestShared) {
    std::string key{static_cast<char>(tensor.dtype()), static_cast<char>(tensor.shape().rank())};
    for (const std::span<const std::byte> bytes :
         {std::as_bytes(std::span(tensor.shape())), tensor.bytes()})
      key += std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    port = &constants_[key];
  }
  if (port->node != nullptr) return *port;
  const ContextGuard outermost(graph, graph.root());
  editor_.stand_in_for(like);
  return *port = add_constant(graph, tensor);
}

Port KnownValues::folded(const Node& node) {
  Symbols& symbols = editor_.symbols;
  const Type& type = node.types[0];
  const auto is_small =
      [&, most = passes_of(editor_.backend_of(node)).largest_folded](const Type& each) {
        return each.dtype == DType::none || each.shape.rank() == 0 ||
               (each.shape.known() && most >= 0 &&
                symbols.decide([most, shape = each.shape](const Binding& b) {
                  return b(shape).elements() <= most;
                }));
      };
  if (!node.primitive->traits.pure || node.types.size() != 1 || type.list_depth > 0 ||
      !std::ranges::all_of(node.inputs, [](Port in) { return in.node->role == Role::constant; }) ||
      !is_small(type) || !std::ranges::all_of(node.inputs, is_small, &Port::type))
    return {};

  if (const auto known = derived_.find(&node);
      known != derived_.end() && !symbols.is_derived(node.attributes))
    return known->second;
  const Folder fold(node, editor_.planning.devices.host());
  try {
    if (type.dtype == DType::none) {
      return constant(bare_shape(symbols.derive([fold](const Binding& b) {
                        const Tensor shape = fold(b);
                        return SizeList(shape.shape().begin(), shape.shape().end());
                      })),
                      node);
    }
    const Attributes value = symbols.derive_attributes(fold);
    if (!symbols.is_derived(value)) return constant(value.get<Tensor>(), node);
    const ContextGuard outermost(editor_.graph(), editor_.graph().root());
    editor_.stand_in_for(node);
    const Port made{add_node(editor_.graph(), Role::constant, {}, {type}, value)};
    if (!symbols.is_derived(node.attributes)) derived_[&drafts_.emplace_back(node)] = made;
    return made;
  } catch (const std::bad_alloc&) {
    throw;  // it may pass, and must not shape a plan that is kept
  } catch (const std::exception&) {
    symbols.fix(~SymbolSet{0});
    return {};  // it fails if it runs
  }
}

std::size_t KnownValues::Hash::operator()(const Node* node) const {
  std::uint64_t hash = mix(node->attributes.hash(), std::hash<const void*>()(node->primitive));
  for (const Port input : node->inputs) hash = mix(hash + input.index, input.node->id);
  for (const Node* control : node->controls) hash = mix(hash, control->id);
  return hash + std::hash<const void*>()(node->frame);
}

bool KnownValues::Equal::operator()(const Node* a, const Node* b) const {
  return std::tie(a->primitive, a->inputs, a->controls, a->frame, a->device, a->attributes) ==
         std::tie(b->primitive, b->inputs, b->controls, b->frame, b->device, b->attributes);
}

Node* KnownValues::twin_of(Node& node) const {
  const auto found = nodes_.find(&node);
  return found != nodes_.end() ? *found : nullptr;
}

}  // namespace freshet::internal
