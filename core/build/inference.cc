// The types of an op's outputs.
#include "core/build/inference.h"

#include <algorithm>

#include "core/build/builder.h"
#include "core/build/frames.h"
#include "core/tensor/shapes.h"

namespace freshet::internal {

ScopeGuard enter_decomposition() {
  constexpr int kDeepest = 32;
  thread_local int depth = 0;
  require(depth < kDeepest, "composites decompose into one another without end");
  ++depth;
  return ScopeGuard([] { --depth; });
}

Decomposition::Decomposition(const Primitive& composite, const Signature& signature, Policy policy,
                             const Node* like) {
  const ScopeGuard inside = enter_decomposition();
  const ContextGuard keeps_line(*graph);
  std::tie(graph->cast, graph->context.precision) = std::tie(policy.cast, policy.precision);
  Forward forward{signature.attributes};
  for (const Type& type : signature.inputs) {
    inputs.push_back(add_node(*graph, Role::input, {}, {type}, InputInfo{"", -1}));
    forward.inputs.push_back(value_of(*graph, {inputs.back()}));
  }
  Values results = composite.decompose(forward);
  for (std::size_t i = 0; i < std::min(results.size(), signature.outputs.size()); ++i)
    results[i] = reconciled(results[i], signature.outputs[i].dtype);
  outputs = capture(*graph, ports_in(*graph, results), composite.name);
  for (Node& node : graph->nodes) {
    const bool is_own_input = node.role == Role::input && node.id >= std::ssize(inputs);
    require(!is_own_input && node.role != Role::variable && node.role != Role::random_key &&
                (node.role != Role::kernel || !node.primitive->traits.stateful),
            "its decomposition must depend on its inputs alone and have no effect, but it has a "
            "node \"{}\"; make that outside, and pass its value in",
            name_of(node));
    if (like == nullptr) continue;
    std::tie(node.scope, node.device, node.source) =
        std::tie(like->scope, like->device, like->source);
    node.marks.is_gradient = like->marks.is_gradient;
  }
}

Decomposition decomposed(const Node& node, const Primitive& composite, const Signature& signature) {
  return as_node(node, [&] {
    Decomposition made(composite, signature, node.marks.policy, &node);
    const auto fits = [](Port output, const Type& type) {
      return output.type().dtype == type.dtype && compatible(output.type().shape, type.shape);
    };
    require(std::ranges::equal(made.outputs, signature.outputs, fits),
            "its decomposition does not give the types that its shape rule says");
    return made;
  });
}

Types infer(const Primitive& primitive, const Signature& signature, Policy policy) {
  if (primitive.infer) return primitive.infer(signature);
  const Decomposition definition(primitive, signature, policy);
  Types types;
  for (const Port output : definition.outputs) types.push_back(output.type());
  return types;
}

Types infer(const Node& node, const Signature& signature) {
  Types types = infer(*node.primitive, signature, node.marks.policy);
  require(types.size() == node.types.size(),
          "its shape rule gave {} outputs when it was built, and now {}", node.types.size(),
          types.size());
  const Types& before = signature.outputs.empty() ? node.types : signature.outputs;
  for (std::size_t i = 0; i < types.size() && (node.marks.is_users || !signature.outputs.empty());
       ++i) {
    require(types[i].dtype == before[i].dtype && compatible(types[i].shape, before[i].shape),
            "its shape rule gave {} when it was built, and now {}", before[i], types[i]);
  }
  return types;
}

Signature signature_of(const Node& node) {
  Signature signature{.attributes = node.attributes, .outputs = node.types};
  signature.inputs.reserve(node.inputs.size());
  for (const Port input : node.inputs) signature.inputs.push_back(input.type());
  return signature;
}

}  // namespace freshet::internal
