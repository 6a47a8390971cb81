// Constant folding, and finding common subexpressions.
#include "runtime/passes/common/known_values.h"

#include <freshet/math.h>

#include <algorithm>

#include "core/device/cpu/thread_pool.h"
#include "core/tensor/storage.h"
#include "ops/defs/products/products.h"

namespace freshet::internal {
namespace {

/// A plan holds its constants for good, so larger ones are computed in each run.
constexpr std::int64_t kLargestFolded = 2048;

/// A number that tells attributes apart, for those types that have one.
std::optional<std::int64_t> code_of(const std::any& attributes) {
  if (!attributes.has_value()) return 0;
  if (const auto* number = std::any_cast<int>(&attributes)) return *number;
  if (const auto* flag = std::any_cast<bool>(&attributes)) return *flag;
  if (const auto* dtype = std::any_cast<DType>(&attributes)) return static_cast<int>(*dtype);
  if (const auto* how = std::any_cast<Matmul>(&attributes))
    return (4 * static_cast<int>(how->gradient)) + (how->transpose_a ? 2 : 0) +
           (how->transpose_b ? 1 : 0);
  return {};
}

int newest_input(const Node& node) {
  return std::ranges::max(node.inputs, {}, [](Port input) { return input.node->id; }).node->id;
}

}  // namespace

Port KnownValues::constant(const Tensor& tensor, const Node& like) {
  GraphState& graph = editor_.graph();
  Port unshared;
  Port* port = &unshared;
  if (tensor.dtype() == DType::none || tensor.shape().rank() == 0) {
    std::string key(1, static_cast<char>(tensor.dtype()));
    for (const std::byte byte : std::as_bytes(std::span(tensor.shape())))
      key += static_cast<char>(byte);
    for (const std::byte byte : tensor.bytes()) key += static_cast<char>(byte);
    port = &constants_[key];
  }
  if (port->node != nullptr) return *port;
  const ContextGuard outermost(graph, graph.root());
  editor_.stand_in_for(like);
  return *port = add_constant(graph, tensor);
}

Port KnownValues::folded(const Node& node) {
  const Type& type = node.types[0];
  const auto is_small = [&](const Type& each) {
    // A GPU leaves only scalars to the host.
    return each.dtype == DType::none || each.shape.rank() == 0 ||
           (editor_.is_on_cpu(node) && each.shape.known() &&
            each.shape.elements() <= kLargestFolded);
  };
  const auto is_small_constant = [&](Port input) {
    return input.node->role == Role::constant && is_small(input.type());
  };
  if (!node.primitive->traits.pure || node.types.size() != 1 || type.list_depth > 0 ||
      !is_small(type) || !std::ranges::all_of(node.inputs, is_small_constant))
    return {};
  std::vector<const Tensor*> tensors;
  for (const Port input : node.inputs) tensors.push_back(&input.node->get<Tensor>());
  try {
    // A device that does not exist must still be an error.
    editor_.options.devices.get(*node.device);
    Device& host = editor_.options.devices.host();
    const Prepared prepared = prepare(node, signature_of(node).inputs, host, 1);
    Tensor result =
        node.primitive->traits.makes_outputs ? Tensor() : uninitialized(type.dtype, type.shape);

    ThreadPool one_thread(1);
    if (prepared.kernel)
      prepared.kernel(
          KernelContext({tensors, {&result, 1}, &host, &one_thread, nullptr, node.marks.is_users}));
    return constant(result, node);
  } catch (const std::bad_alloc&) {
    throw;  // it may pass, and must not shape a plan that is kept
  } catch (const std::exception&) {
    return {};  // it fails if it runs
  }
}

void KnownValues::remember(Node& node) {
  if (!code_of(node.attributes)) return;
  last_user_.resize(node.id + 1);
  previous_.resize(node.id + 1);
  previous_[node.id] = std::exchange(last_user_[newest_input(node)], &node);
}

Node* KnownValues::twin_of(const Node& node) const {
  constexpr int kMostTried = 32;  // which keeps a value with many users from taking quadratic time
  const int input = newest_input(node);
  Node* other = input < std::ssize(last_user_) ? last_user_[input] : nullptr;
  for (int tried = 0; other != nullptr && tried < kMostTried;
       ++tried, other = previous_[other->id]) {
    if (other->primitive == node.primitive && other->inputs == node.inputs &&
        other->frame == node.frame && other->device == node.device &&
        other->attributes.type() == node.attributes.type() &&
        code_of(other->attributes) == code_of(node.attributes))
      return other;
  }
  return nullptr;
}

}  // namespace freshet::internal
