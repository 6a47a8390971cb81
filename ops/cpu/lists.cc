// Kernels on lists. An item may itself be a list, or empty where a branch was not taken.
#include <algorithm>

#include "core/tensor/elements.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"
#include "ops/defs/array/layout.h"

namespace freshet::internal::cpu {

Kernel stack(const Signature& s) {
  return [type = s.outputs[0]](const KernelContext& c) {
    const std::vector<Tensor>& rows = items_of(c.input_tensor(0));
    const Shape shape = stacked_shape(rows, type.shape);
    c.output_tensor(0) = c.allocate(type.dtype, shape);
    c.parallel_for(shape[0], grain_for(shape.with(0, 1).elements()),
                   [&](std::int64_t first, std::int64_t last) {
                     for (std::int64_t i = first; i < last; ++i) {
                       std::ranges::copy(rows[i].bytes(),
                                         c.output<std::byte>(0) + (i * rows[i].bytes().size()));
                     }
                   });
  };
}

Kernel list_zeros(const Signature& s) {
  return [dtype = s.outputs[0].dtype](const KernelContext& c) {
    c.output_tensor(0) = map_list(c.input_tensor(0), [&](const Tensor& a) {
      Tensor zeros = c.allocate(dtype, a.shape());
      std::fill_n(raw<std::byte>(zeros), zeros.bytes().size(), std::byte{0});
      return zeros;
    });
  };
}

// Only higher-order gradients add lists, so this is plain rather than fast.
Kernel list_add(const Signature& /*s*/) {
  return [](const KernelContext& c) {
    c.output_tensor(0) =
        zip_lists(c.input_tensor(0), c.input_tensor(1), [](const Tensor& a, const Tensor& b) {
          std::vector<double> sums = a.to_vector<double>();
          std::ranges::transform(sums, b.to_vector<double>(), sums.begin(), std::plus<>());
          return Tensor(sums, a.shape()).to(a.dtype());
        });
  };
}

}  // namespace freshet::internal::cpu
