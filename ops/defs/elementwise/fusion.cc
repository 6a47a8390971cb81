// Several element-wise ops in one pass over memory.
#include "ops/defs/elementwise/fusion.h"

#include "core/tensor/elements.h"

namespace freshet::internal {

Fusion one_step(Elementwise op, const Signature& s) {
  const auto& [dtype, shape, depth] = s.outputs[0];
  Fusion fusion{shape, is_half(dtype) ? f32 : dtype, {}, {{op, {}, dtype}}};
  for (std::size_t k = 0; k < s.inputs.size(); ++k) {
    fusion.loads.push_back({k, dtype, {strides_of(s.shape(k), shape.rank())}});
    fusion.steps[0].operands.at(k) = static_cast<std::uint8_t>(k);
  }
  fusion.stores = {{0, dtype, whole(shape), static_cast<int>(s.inputs.size())}};
  return fusion;
}

}  // namespace freshet::internal
