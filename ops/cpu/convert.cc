// Conversion between dtypes, as an op and around kernels that lack the 16-bit types.
#include <algorithm>

#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/convert.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

template <class From, class To>
void convert_floats(const void* source, void* target, std::int64_t count) {
  constexpr std::int64_t kLanes = Pack<float>::kLanes;
  const auto* from = static_cast<const From*>(source);
  auto* to = static_cast<To*>(target);
  for (; count >= kLanes; count -= kLanes, from += kLanes, to += kLanes)
    store(load(from, kLanes), to, kLanes);
  if (count > 0) store(load(from, count), to, count);
}

Converter bf16_converter(bool widens) {
  return widens ? convert_floats<BFloat16, float> : convert_floats<float, BFloat16>;
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(bf16_converter);

namespace {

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
  for (std::size_t i = 0; i < inputs; ++i) tensors.push_back(widened(c, c.input_tensor(i)));
  for (const Tensor& output : c.call().outputs)
    tensors.push_back(is_half(output.dtype()) ? c.allocate(f32, output.shape()) : output);
  run_on(c, kernel, tensors, inputs);
  for (std::size_t i = 0; i < outputs; ++i) {
    if (is_half(c.output_tensor(i).dtype()))
      convert_all(c, tensors[inputs + i], c.output_tensor(i));
  }
}

}  // namespace

Converter vector_converter(DType from, DType to) {
  const bool is_known = (from == bf16 && to == f32) || (from == f32 && to == bf16);
  return is_known ? HWY_DYNAMIC_DISPATCH(bf16_converter)(to == f32) : converter(from, to);
}

void convert_all(const KernelContext& c, const Tensor& from, const Tensor& to) {
  const Converter function = vector_converter(from.dtype(), to.dtype());
  c.parallel_for(from.size(), kGrain, [&](std::int64_t first, std::int64_t last) {
    function(raw<std::byte>(from) + (first * size_of(from.dtype())),
             raw<std::byte>(to) + (first * size_of(to.dtype())), last - first);
  });
}

Tensor widened(const KernelContext& c, const Tensor& tensor) {
  if (!is_half(tensor.dtype())) return tensor;
  Tensor wide = c.allocate(f32, tensor.shape());
  convert_all(c, tensor, wide);
  return wide;
}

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
  return [](const KernelContext& c) { convert_all(c, c.input_tensor(0), c.output_tensor(0)); };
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
#endif
