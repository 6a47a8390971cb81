// Layer and RMS norm, and their gradient, a row at a time while it is in the cache.
#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/row_norm.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

using Index = std::int64_t;

/// Each block of rows has sums of its own, so that the bits do not depend on the threads.
constexpr Index kBlockRows = 64;

template <class T>
struct Row {
  using P = Pack<T>;

  HWY_INLINE Row(const T* elements, Index size, const RowNorm& norm) : x(elements), width(size) {
    P total(0);
    for (Index i = 0; i < width && norm.centers; i += P::kLanes)
      total = total + P::load(x + i, width - i);
    mean = mean_of(total);
    P squares(0);
    for (Index i = 0; i < width; i += P::kLanes)
      squares = hn::MulAdd(centered(i).v, centered(i).v, squares.v);
    inverse = 1 / std::sqrt(mean_of(squares) + static_cast<T>(norm.epsilon));
  }

  HWY_INLINE T mean_of(P total) const { return sum_of_lanes(total) / static_cast<T>(width); }
  HWY_INLINE P centered(Index i) const { return P::load(x + i, width - i, mean) - P(mean); }
  HWY_INLINE P unit(Index i) const { return centered(i) * P(inverse); }

  const T* x;
  Index width;
  T mean = 0;
  T inverse = 0;
};

template <class T>
HWY_INLINE Pack<T> chain(Pack<T> g, Pack<T> x) {
  return where(g == Pack<T>(0), g, g * x);
}

template <class T>
void normalize(const KernelContext& c, const RowNorm& norm, Index width, Index first, Index last) {
  using P = Pack<T>;
  const T* gamma = c.input<T>(1);
  const T* beta = c.input<T>(2);
  for (Index at = first * width; at < last * width; at += width) {
    const Row<T> row(c.input<T>(0) + at, width, norm);
    T* out = c.output<T>(0) + at;
    for (Index i = 0; i < width; i += P::kLanes)
      ((row.unit(i) * P::load(gamma + i, width - i)) + P::load(beta + i, width - i))
          .store(out + i, width - i);
  }
}

/// `sums` gets a row for gamma and one for beta.
template <class T>
void differentiate(const KernelContext& c, const RowNorm& norm, Index width, Index first,
                   Index last, T* sums) {
  using P = Pack<T>;
  const T* gamma = c.input<T>(1);
  std::fill_n(sums, 2 * width, 0);
  for (Index at = first * width; at < last * width; at += width) {
    const Row<T> row(c.input<T>(0) + at, width, norm);
    const T* gradient = c.input<T>(2) + at;
    T* out = c.output<T>(0) + at;
    P total(0);
    P along(0);
    for (Index i = 0; i < width; i += P::kLanes) {
      const Index left = width - i;
      const P g = P::load(gradient + i, left);
      const P scaled = chain(g, P::load(gamma + i, left));
      const P unit = row.unit(i);
      total = total + scaled;
      along = along + chain(scaled, unit);
      scaled.store(out + i, left);
      (P::load(sums + i, left) + chain(g, unit)).store(sums + i, left);
      (P::load(sums + width + i, left) + g).store(sums + width + i, left);
    }
    const P shift(norm.centers ? row.mean_of(total) : 0);
    const P slope(row.mean_of(along));
    for (Index i = 0; i < width; i += P::kLanes)
      chain(P::load(out + i, width - i) - chain(slope, row.unit(i)) - shift, P(row.inverse))
          .store(out + i, width - i);
  }
}

template <class T>
Kernel typed_kernel(const Signature& s) {
  const Index width = s.shape(0)[-1];
  const Index rows = s.shape(0).elements() / width;
  const auto norm = s.get<RowNorm>();
  if (s.outputs.size() == 1) {
    return [=](const KernelContext& c) {
      c.parallel_for(rows, grain_for(width),
                     [&](Index first, Index last) { normalize<T>(c, norm, width, first, last); });
    };
  }
  const Type partial{s.dtype(0), {ceil_div(rows, kBlockRows), 2 * width}};
  return [=, add_up = reduce(Fold::sum, partial, {2 * width})](const KernelContext& c) {
    std::array sums{c.allocate(partial.dtype, partial.shape),
                    c.allocate(partial.dtype, {2 * width})};
    c.parallel_for(partial.shape[0], grain_for(kBlockRows * width), [&](Index block, Index last) {
      for (; block < last; ++block)
        differentiate<T>(c, norm, width, block * kBlockRows,
                         std::min((block + 1) * kBlockRows, rows),
                         raw<T>(sums[0]) + (2 * width * block));
    });
    run_on(c, add_up, sums, 1);
    for (const Index i : {0, 1})
      std::copy_n(raw<T>(sums[1]) + (i * width), width, c.output<T>(1 + i));
  };
}

Kernel make_row_norm(const Signature& s) {
  return s.dtype(0) == f32 ? typed_kernel<float>(s) : typed_kernel<double>(s);
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(make_row_norm);

/// The gradient too, which has three outputs.
Kernel row_norm(const Signature& s) { return HWY_DYNAMIC_DISPATCH(make_row_norm)(s); }

}  // namespace freshet::internal::cpu
#endif
