// Preparing kernels, at planning time or during a run.
#include "runtime/plan/plan.h"

#include <algorithm>

#include "core/tensor/message.h"
#include "core/tensor/shapes.h"

namespace freshet::internal {

Prepared prepare(const Node& node, Types inputs, Device& device, int threads) {
  const Primitive& primitive = *node.primitive;
  Signature signature{
      .attributes = node.attributes, .inputs = std::move(inputs), .threads = threads};
  signature.outputs = primitive.infer(signature);
  require(signature.outputs.size() == node.types.size(),
          "its shape rule gave {} outputs when it was built, and now {}", node.types.size(),
          signature.outputs.size());
  for (std::size_t i = 0; i < node.types.size() && node.marks.is_users; ++i) {
    const Type& type = signature.outputs[i];
    require(type.dtype == node.types[i].dtype && compatible(type.shape, node.types[i].shape),
            "its shape rule gave {} when it was built, and now {}", node.types[i], type);
  }
  bool empty = !primitive.traits.makes_outputs && !primitive.traits.stateful;
  for (const Type& type : signature.outputs) {
    require(type.shape.known() || primitive.traits.makes_outputs,
            "its shape rule gives {} although every input size is known", type);
    empty = empty && type.shape.elements() == 0;
  }
  Kernel kernel = empty ? nullptr : kernel_maker(primitive, device.backend())(signature);
  require(empty || kernel, "its record gave an empty Kernel");
  return {std::move(signature.inputs), std::move(signature.outputs), std::move(kernel)};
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
