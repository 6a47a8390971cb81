// Keeps a gradient's zeros from turning into NaNs in a product.
//
// The usual kernel runs first. Only if it met a number that is not finite is anything done again.
#include <atomic>
#include <cmath>

#include "core/tensor/storage.h"
#include "ops/cpu/products/products.h"
#include "ops/cpu/reduce_vector.h"

namespace freshet::internal::cpu {
namespace {

bool is_finite(const KernelContext& c, const Tensor& x) {
  std::atomic<bool> finite = true;
  c.parallel_for(x.size(), 4 * kGrain, [&](std::int64_t first, std::int64_t last) {
    if (!all_finite(x.dtype(), raw<std::byte>(x) + (first * size_of(x.dtype())), last - first))
      finite = false;
  });
  return finite;
}

/// Calls `function` on each element of a tensor of floats, with its index.
template <class F>
void change(const Tensor& x, const F& function) {
  visit_any(x.dtype(), [&]<class T>(T) {
    for (std::int64_t i = 0; i < x.size(); ++i)
      raw<T>(x)[i] = convert<T>(function(convert<double>(raw<T>(x)[i]), i));
  });
}

struct Chained {
  void operator()(const KernelContext& c) const {
    product(c);
    // Either the output or the other input tells, and the smaller is quicker.
    const Tensor& out = c.output_tensor(0);
    const Tensor& other = c.input_tensor(1 - gradient);
    if ((out.size() < other.size() && is_finite(c, out)) || is_finite(c, other)) return;
    const std::vector<double> finite_terms = product_of(
        c, [](double g) { return g; }, [](double x) { return std::isfinite(x) ? x : 0; });
    const std::vector<double> bad_terms = product_of(
        c, [](double g) { return g != 0 ? 1. : 0; },
        [](double x) { return std::isfinite(x) ? 0. : 1; });
    change(out,
           [&](double sum, std::int64_t i) { return bad_terms[i] == 0 ? finite_terms[i] : sum; });
  }

  /// The product of the operands, with each element of theirs changed by a function.
  std::vector<double> product_of(const KernelContext& c, double (*of_gradient)(double),
                                 double (*of_other)(double)) const {
    std::array<Tensor, 3> tensors;
    for (const std::size_t input : {0, 1}) {
      const Tensor& x = c.input_tensor(input);
      convert_all(c, x, tensors.at(input) = c.allocate(x.dtype(), x.shape()));
      change(tensors.at(input), [&](double each, std::int64_t) {
        return (input == gradient ? of_gradient : of_other)(each);
      });
    }
    tensors[2] = c.allocate(c.output_tensor(0).dtype(), c.output_tensor(0).shape());
    run_on(c, unpacked, tensors, 2);
    return tensors[2].to_vector<double>();
  }

  Kernel product;
  Kernel unpacked;
  std::size_t gradient;
};

}  // namespace

Kernel guarded(const std::function<Kernel(const Signature&, const Extras&)>& make,
               GradientIn gradient, const Signature& s, const Extras& extras) {
  if (s.dtype(0) == f16)
    return in_f32([&](const Signature& wide) { return guarded(make, gradient, wide, extras); })(s);
  Kernel product = make(s, extras);
  if (gradient == GradientIn::neither) return product;
  return Chained{product, extras.packed > 0 ? make(s, {}) : product,
                 static_cast<std::size_t>(gradient)};
}

}  // namespace freshet::internal::cpu
