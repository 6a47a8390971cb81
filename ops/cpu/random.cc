// Random kernels.
#include "core/tensor/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/defs/array/random_bits.h"

namespace freshet::internal::cpu {

Kernel random(const Type& type, const RandomDraw& draw) {
  return visit_float(type.dtype, [&]<class T>(T) -> Kernel {
    return [count = type.shape.elements(), draw](const KernelContext& c) {
      const std::int64_t key = *c.input<std::int64_t>(0);
      T* out = c.output<T>(0);
      c.parallel_for(count, kGrain / 4, [=](std::int64_t first, std::int64_t last) {
        for (std::int64_t i = first; i < last; ++i) out[i] = random_element<T>(key, i, draw);
      });
    };
  });
}

}  // namespace freshet::internal::cpu
