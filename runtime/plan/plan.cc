// Preparing kernels, at planning time or during a run.
#include "runtime/plan/plan.h"

#include <algorithm>
#include <atomic>

#include "core/build/inference.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal {

Prepared prepare(const Node& node, Signature signature, Device& device) {
  const Primitive& primitive = *node.primitive;
  signature.outputs = infer(node, signature);
  bool empty = !primitive.traits.makes_outputs && !primitive.traits.stateful;
  for (const Type& type : signature.outputs) {
    require(type.shape.known() || primitive.traits.makes_outputs,
            "its shape rule gives {} although every input size is known", type);
    empty = empty && type.shape.elements() == 0;
  }
  Kernel kernel = empty ? nullptr : kernel_maker(primitive, device.backend())(signature);
  require(empty || kernel, "its record gave an empty Kernel");
  return {std::move(signature.outputs), std::move(kernel)};
}

Prepared prepare(const Node& node, const Binding& binding, Device& device, int threads) {
  // A list's items may differ, so kernels look at those.
  const auto is_static = [](const Type& type) { return type.shape.known() || type.list_depth > 0; };
  const Signature signature{binding(node.attributes), binding(signature_of(node).inputs),
                            binding(node.types), threads};
  try {
    if (std::ranges::all_of(signature.inputs, is_static)) return prepare(node, signature, device);
  } catch (const std::bad_alloc&) {
    fail("{}: out of memory", describe(node));  // it must not shape a plan that is kept
  } catch (...) {  // NOLINT(bugprone-empty-catch): if it does run, it fails then in the same way
  }
  Prepared later{.cache = std::make_unique<Prepared::Cache>()};
  std::tie(later.cache->attributes, later.cache->inputs, later.outputs) =
      std::tie(signature.attributes, signature.inputs, signature.outputs);
  return later;
}

Tensor constant_of(const Node& node, const Binding& binding) {
  const Type& type = node.types[0];
  return type.dtype == DType::none ? bare_shape(binding(type.shape))
                                   : binding(node.attributes).get<Tensor>();
}

BoundKernels::BoundKernels(const Plan& plan, const Binding& binding, int threads)
    : constants(plan.constants), prepared(plan.instructions) {
  static std::atomic<std::uint64_t> count = 0;
  id = ++count;
  for (const auto& [index, node] : plan.symbolic_constants)
    constants[index] = constant_of(*node, binding);
  for (std::vector open{&plan.root.instructions, &plan.commit}; !open.empty();) {
    const std::vector<Instruction>& instructions = *open.back();
    open.pop_back();
    for (const Instruction& each : instructions) {
      for (const Block& block : each.blocks) open.push_back(&block.instructions);
      prepared[each.id] =
          !binding.changes(each.symbols)
              ? &each.prepared
              : &own.emplace_back(each.kind == Instruction::Kind::kernel
                                      ? prepare(*each.node, binding, *each.device, threads)
                                      : Prepared{binding(each.prepared.outputs)});
    }
  }
}

bool may_overwrite(const Instruction& kernel, Slot slot) {
  const auto last =
      kernel.inputs.begin() + std::clamp<std::ptrdiff_t>(kernel.node->primitive->traits.in_place, 0,
                                                         std::ssize(kernel.inputs));
  return std::find(kernel.inputs.begin(), last, slot) != last;
}

bool is_scheduled(const Instruction& instruction) {
  return std::ranges::any_of(instruction.blocks, [](const Block& block) { return !block.serial; });
}

}  // namespace freshet::internal
