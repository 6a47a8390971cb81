// What the kernels of products share.
#pragma once

#include "ops/cpu/kernels.h"
#include "ops/cpu/products/gemm.h"

namespace freshet::internal::cpu {

/// Some rows of a result, which are one product of patches.
struct Part {
  Patches patches;
  Targets targets;
};

/// The parts of the first operand, times the second.
Kernel tiled(std::vector<Part> parts, const Weights& weights, const Extras& extras);
/// The transposed patches of the first operand, times the second.
Kernel tiled_transposed(const Patches& patches, std::int64_t columns, const Extras& extras);
/// Has `compute` fill a tensor of f32, and makes the output of that.
void finish_after(const KernelContext& c, const Extras& extras,
                  const std::function<void(const Tensor&)>& compute);
/// `make`'s kernel takes and gives f32 alone. This widens its operands, and applies the epilogue.
Kernel finished(const KernelMaker& make, const Signature& s, const Extras& extras);
/// Sees to f16, and to a gradient's zeros, which give zero whatever they meet.
Kernel guarded(const std::function<Kernel(const Signature&, const Extras&)>& make,
               GradientIn gradient, const Signature& s, const Extras& extras);

Kernel thin_matmul();
/// For nothing empty: in one group or in one for each channel, and in any number.
Kernel gemm_convolution(ConvPass pass, const Window& window, DType dtype, const Extras& extras);
Kernel grouped_convolution(ConvPass pass, const Window& window, const Signature& s);
/// A filter at Winograd's points, and the number of its elements.
void pack_for_winograd(const KernelContext& c, const Tensor& filter, bool turns, int tile,
                       float* packed);
std::int64_t size_for_winograd(const Shape& filter, bool turns, int tile);

}  // namespace freshet::internal::cpu
