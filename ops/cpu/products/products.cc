// The kernels of products, from the loops: dtypes, packing and epilogues.
#include "ops/cpu/products/products.h"

#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cpu {
namespace {

using Index = std::int64_t;

Weights weights_in(const Signature& s) {
  return Weights::of(s.shape(1), s.get<Packing>().transposed, s.get<Packing>().dtype);
}

}  // namespace

void finish_after(const KernelContext& c, const Extras& extras,
                  const std::function<void(const Tensor&)>& compute) {
  constexpr Index kRows = 4;
  const Tensor& out = c.output_tensor(0);
  const Tensor sums = out.dtype() == f32 ? out : c.allocate(f32, out.shape());
  compute(sums);
  const Epilogue epilogue(c, extras);
  if (epilogue.is_plain) return;
  const Index columns = out.shape()[-1];
  c.parallel_for(out.size() / columns, grain_for(columns), [&](Index row, Index last) {
    for (; row < last; row += kRows) {
      std::array<Index, kRows> at{};
      for (Index i = 0; i < kRows; ++i) at[i] = (row + i) * columns;
      epilogue.finish(epilogue, raw<float>(sums) + at[0], columns,
                      std::span(at).first(std::min(kRows, last - row)), 0, columns);
    }
  });
}

Kernel finished(const KernelMaker& make, const Signature& s, const Extras& extras) {
  if (s.dtype(0) != bf16 && s.outputs[0].dtype != bf16 && !extras.has_epilogue()) return make(s);
  Signature wide = s;
  wide.inputs[0].dtype = wide.inputs[1].dtype = wide.outputs[0].dtype = f32;
  return [kernel = make(wide), extras](const KernelContext& c) {
    std::vector<Tensor> tensors;
    for (const Tensor* input : c.call().inputs)
      tensors.push_back(tensors.size() < 2 ? widened(c, *input) : *input);
    finish_after(c, extras, [&](const Tensor& sums) {
      tensors.push_back(sums);
      run_on(c, kernel, tensors, tensors.size() - 1);
    });
  };
}

Kernel tiled(std::vector<Part> parts, const Weights& weights, const Extras& extras) {
  return [parts = std::move(parts), weights, extras,
          type = weights.packed_type()](const KernelContext& c) {
    const Tensor packed =
        extras.packed > 0 ? c.input_tensor(extras.packed) : c.allocate(type.dtype, type.shape);
    if (extras.packed == 0) pack(c, weights, c.input_tensor(1), raw<float>(packed));
    const Tensor source = weights.takes_pairs() ? c.input_tensor(0) : widened(c, c.input_tensor(0));
    const Epilogue epilogue(c, extras);
    for (const Part& part : parts)
      multiply(c, part.patches, raw<void>(source), weights, raw<float>(packed), part.targets,
               epilogue);
  };
}

Kernel tiled_transposed(const Patches& patches, std::int64_t columns, const Extras& extras) {
  return [=](const KernelContext& c) {
    finish_after(c, extras, [&](const Tensor& sums) {
      multiply_transposed(c, patches, c.input_tensor(0), c.input_tensor(1), columns,
                          raw<float>(sums));
    });
  };
}

Type packed_type(const Signature& s) {
  const auto& how = s.get<Packing>();
  return how.winograd_tile > 0
             ? Type{f32, {size_for_winograd(s.shape(1), how.transposed, how.winograd_tile)}}
             : weights_in(s).packed_type();
}

Kernel pack(const Signature& s) {
  if (const auto how = s.get<Packing>(); how.winograd_tile > 0) {
    return [how](const KernelContext& c) {
      pack_for_winograd(c, widened(c, c.input_tensor(0)).reshaped(c.input_tensor(1).shape()),
                        how.transposed, how.winograd_tile, c.output<float>(0));
    };
  }
  return [weights = weights_in(s)](const KernelContext& c) {
    pack(c, weights, c.input_tensor(0), c.output<float>(0));
  };
}

std::function<void(const Tensor&, const Tensor&)> unpacker(const Signature& s) {
  if (s.get<Packing>().winograd_tile > 0 || (s.dtype(0) == f32 && weights_in(s).is_paired))
    return {};
  return [weights = weights_in(s)](const Tensor& packed, const Tensor& elements) {
    unpack(weights, packed, elements);
  };
}

}  // namespace freshet::internal::cpu
