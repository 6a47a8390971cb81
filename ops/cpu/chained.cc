// Keeps a gradient's zeros from turning into NaNs in a product.
//
// The usual kernel runs first. Only if it met a number that is not finite is anything done again.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/elements.h"
#include "core/storage.h"
#include "ops/cpu/reduce_vector.h"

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
        looks_at_output_(s.outputs[0].shape.elements() < s.shape(other_).elements()) {}

  void operator()(const KernelContext& c) const {
    product_(c);
    if (looks_at_output_ && is_finite(c, c.output_tensor(0))) return;
    if (!is_finite(c, c.input_tensor(other_))) mend(c);
  }

 private:
  /// By its sums, so it may also say no for huge numbers, which only costs time.
  bool is_finite(const KernelContext& c, const Tensor& x) const {
    std::atomic<bool> finite = true;
    c.parallel_for(x.size(), 8 * kGrain, [&](std::int64_t first, std::int64_t last) {
      T total = 0;
      sum_(raw<T>(x) + first, last - first, 1, &total);
      if (!std::isfinite(total)) finite = false;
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
    for (std::int64_t i = 0, count = bad_terms.size(); i < count; ++i) {
      if (raw<T>(bad_terms)[i] == 0) c.output<T>(0)[i] = raw<T>(finite_terms)[i];
    }
  }

  Kernel product_;
  Kernel exact_;
  std::size_t gradient_;
  std::size_t other_;
  /// Either that or the other input tells, and the smaller is quicker.
  bool looks_at_output_;
  FoldLoop<T> sum_ = reduce_loops(T{}).folds[static_cast<std::size_t>(Fold::sum)];
};

}  // namespace

Kernel chained(Kernel product, GradientIn gradient, const Signature& s, Kernel exact) {
  if (gradient == GradientIn::neither) return product;
  return visit_float(s.dtype(0), [&]<class T>(T) -> Kernel {
    return Chained<T>(std::move(product), std::move(exact), gradient, s);
  });
}

}  // namespace freshet::internal::cpu
