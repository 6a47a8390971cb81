// Random kernels.
#include "core/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/random_bits.h"

namespace freshet::internal::cpu {

Kernel random(const Type& type, const Drawing& drawing) {
  return visit_float(type.dtype, [&]<class T>(T) -> Kernel {
    return [count = type.shape.elements(), drawing](const KernelContext& c) {
      const std::int64_t key = *c.input<std::int64_t>(0);
      T* out = c.output<T>(0);
      c.parallel_for(count, kGrain / 4, [=](std::int64_t first, std::int64_t last) {
        for (std::int64_t i = first; i < last; ++i) out[i] = random_element<T>(key, i, drawing);
      });
    };
  });
}

}  // namespace freshet::internal::cpu
