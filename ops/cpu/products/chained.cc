// Keeps a gradient's zeros from turning into NaNs in a product.
//
// The usual kernel runs first. Only if it met a number that is not finite is anything done again.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/tensor/elements.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {
namespace {

template <class T>
class Chained {
 public:
  Chained(Kernel product, Kernel exact, GradientIn gradient, const Signature& s)
      : product_(std::move(product)),
        exact_(exact ? std::move(exact) : product_),
        gradient_(static_cast<std::size_t>(gradient)),
        other_(1 - gradient_),
        output_size_(s.outputs[0].shape.elements()),
        other_size_(s.shape(other_).elements()) {}

  void operator()(const KernelContext& c) const {
    product_(c);
    // Either the output or the other input tells, and the smaller is quicker.
    if (output_size_ < other_size_ && is_finite(c, c.output<T>(0), output_size_)) return;
    if (!is_finite(c, c.input<T>(other_), other_size_)) mend(c);
  }

 private:
  static bool is_finite(const T* x, std::int64_t size) {
    int others = 0;  // a loop with no exit becomes vector code
    for (std::int64_t i = 0; i < size; ++i)
      others |= std::abs(x[i]) <= std::numeric_limits<T>::max() ? 0 : 1;
    return others == 0;
  }

  static bool is_finite(const KernelContext& c, const T* x, std::int64_t size) {
    constexpr std::int64_t kLarge = 8 * kGrain;
    if (size <= kLarge) return is_finite(x, size);
    std::atomic<bool> finite = true;
    c.parallel_for(size, kLarge, [&](std::int64_t first, std::int64_t last) {
      if (!is_finite(x + first, last - first)) finite = false;
    });
    return finite;
  }

  /// The product of the inputs, with each element of theirs changed by a function.
  Tensor product_of(const KernelContext& c, T (*of_gradient)(T), T (*of_other)(T)) const {
    std::array<Tensor, 3> tensors;
    for (const auto& [input, function] : {std::pair(gradient_, of_gradient), {other_, of_other}}) {
      const Tensor& x = c.input_tensor(input);
      tensors.at(input) = c.allocate(x.dtype(), x.shape());
      std::transform(raw<T>(x), raw<T>(x) + x.size(), raw<T>(tensors.at(input)), function);
    }
    tensors[2] = c.allocate(dtype_of<T>(), c.output_tensor(0).shape());
    run_on(c, exact_, tensors, 2);
    return tensors[2];
  }

  void mend(const KernelContext& c) const {
    const Tensor finite_terms =
        product_of(c, [](T g) { return g; }, [](T x) { return std::isfinite(x) ? x : 0; });
    const Tensor bad_terms = product_of(
        c, [](T g) -> T { return g != 0 ? 1 : 0; },
        [](T x) -> T { return std::isfinite(x) ? 0 : 1; });
    for (std::int64_t i = 0; i < output_size_; ++i) {
      if (raw<T>(bad_terms)[i] == 0) c.output<T>(0)[i] = raw<T>(finite_terms)[i];
    }
  }

  Kernel product_;
  Kernel exact_;
  std::size_t gradient_;
  std::size_t other_;
  std::int64_t output_size_;
  std::int64_t other_size_;
};

}  // namespace

Kernel chained(Kernel product, GradientIn gradient, const Signature& s, Kernel exact) {
  if (gradient == GradientIn::neither) return product;
  return visit_float(s.dtype(0), [&]<class T>(T) -> Kernel {
    return Chained<T>(std::move(product), std::move(exact), gradient, s);
  });
}

}  // namespace freshet::internal::cpu
