// Conversion between dtypes, as an op and around kernels that lack the 16-bit types.
#include <algorithm>

#include "core/tensor/elements.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {
namespace {

void convert(const KernelContext& c, const Tensor& from, const Tensor& to) {
  const Converter function = converter(from.dtype(), to.dtype());
  c.parallel_for(from.size(), kGrain, [&](std::int64_t first, std::int64_t last) {
    function(raw<std::byte>(from) + (first * size_of(from.dtype())),
             raw<std::byte>(to) + (first * size_of(to.dtype())), last - first);
  });
}

bool widen(Types& types) {
  bool changed = false;
  for (Type& type : types) {
    changed = changed || is_half(type.dtype);
    if (is_half(type.dtype)) type.dtype = f32;
  }
  return changed;
}

/// Runs an f32 kernel on wide copies of the 16-bit tensors.
void run_widened(const KernelContext& c, const Kernel& kernel, std::size_t inputs,
                 std::size_t outputs) {
  std::vector<Tensor> tensors;

  for (std::size_t i = 0; i < inputs + outputs; ++i) {
    const Tensor& tensor = i < inputs ? c.input_tensor(i) : c.output_tensor(i - inputs);
    tensors.push_back(is_half(tensor.dtype()) ? c.allocate(f32, tensor.shape()) : tensor);
    if (i < inputs && is_half(tensor.dtype())) convert(c, tensor, tensors.back());
  }
  run_on(c, kernel, tensors, inputs);
  for (std::size_t i = 0; i < outputs; ++i) {
    if (is_half(c.output_tensor(i).dtype())) convert(c, tensors[inputs + i], c.output_tensor(i));
  }
}

}  // namespace

void run_on(const KernelContext& c, const Kernel& kernel, std::span<Tensor> tensors,
            std::size_t inputs) {
  std::vector<const Tensor*> given(inputs);
  for (std::size_t i = 0; i < inputs; ++i) given[i] = &tensors[i];
  KernelCall call = c.call();
  call.inputs = given;
  call.outputs = tensors.subspan(inputs);
  kernel(KernelContext(call));
}

Kernel cast(const Signature& /*s*/) {
  return [](const KernelContext& c) { convert(c, c.input_tensor(0), c.output_tensor(0)); };
}

KernelMaker in_f32(KernelMaker make) {
  return [make = std::move(make)](const Signature& s) -> Kernel {
    Signature wide = s;
    const bool wider_inputs = widen(wide.inputs);
    if (!widen(wide.outputs) && !wider_inputs) return make(s);
    return [kernel = make(wide), inputs = s.inputs.size(), outputs = s.outputs.size()](
               const KernelContext& c) { run_widened(c, kernel, inputs, outputs); };
  };
}

}  // namespace freshet::internal::cpu
