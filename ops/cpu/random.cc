// Random kernels. Element i is a hash of the key and i, so any split of the work gives the same.
#include <cmath>
#include <limits>
#include <numbers>

#include "core/elements.h"
#include "core/ir.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {
namespace {

/// The top bits as a fraction in [0, 1), so that f32 and f64 draws agree to f32's precision.
template <class T>
T fraction(std::uint64_t bits) {
  constexpr int kDigits = std::numeric_limits<T>::digits;
  return static_cast<T>(static_cast<std::int64_t>(bits >> (64U - kDigits))) /
         static_cast<T>(std::uint64_t{1} << kDigits);
}

/// Box and Muller's transform.
double normal_from(std::uint64_t bits) {
  const double radius = std::sqrt(-2 * std::log(1 - fraction<double>(bits)));
  return radius * std::cos(2 * std::numbers::pi * fraction<double>(mix(bits, 1)));
}

}  // namespace

Kernel random(const Type& type, bool normal) {
  return visit_float(type.dtype, [&]<class T>(T) -> Kernel {
    return [count = type.shape.elements(), normal](const KernelContext& c) {
      const auto key = static_cast<std::uint64_t>(*c.input<std::int64_t>(0));
      T* out = c.output<T>(0);
      c.parallel_for(count, kGrain / 4, [=](std::int64_t first, std::int64_t last) {
        for (std::int64_t i = first; i < last; ++i) {
          const std::uint64_t bits = mix(key, i);
          out[i] = normal ? static_cast<T>(normal_from(bits)) : fraction<T>(bits);
        }
      });
    };
  });
}

}  // namespace freshet::internal::cpu
