// A norm's statistics in one pass over memory: each block of rows is centred on its own mean while
// it is in the cache.
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/moments.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

using P = Pack<float>;
using Index = std::int64_t;

/// Adds the rows to `sums`; or if `Squares`, the squares of their distances from `means`.
template <bool Squares, class T, std::size_t... R>
HWY_INLINE void add_rows(const T* x, Index columns, const float* means, float* sums,
                         std::index_sequence<R...> /*rows*/) {
  for (Index i = 0; i < columns; i += P::kLanes) {
    const Index left = columns - i;
    const P mean = Squares ? P::load(means + i, left) : P(0);
    const std::array terms{(load(x + (R * columns) + i, left) - mean)...};
    (P::load(sums + i, left) + (... + (Squares ? terms[R] * terms[R] : terms[R])))
        .store(sums + i, left);
  }
}

template <bool Squares, class T>
void add_block(const T* x, Index rows, Index columns, const float* means, float* sums) {
  constexpr Index kTogether = 4;
  std::fill_n(sums, columns, 0.0F);
  for (; rows >= kTogether; rows -= kTogether, x += kTogether * columns)
    add_rows<Squares>(x, columns, means, sums, std::make_index_sequence<kTogether>());
  for (; rows > 0; --rows, x += columns)
    add_rows<Squares>(x, columns, means, sums, std::make_index_sequence<1>());
}

template <class T>
void find_moments(const KernelContext& c) {
  const Index columns = c.output_tensor(0).size();
  const Index rows = c.input_tensor(0).size() / columns;
  const Index block = std::clamp<Index>((16 << 10) / columns, 64, 256);
  const Index blocks = ceil_div(rows, block);
  const auto count_in = [&](Index i) { return std::min(block, rows - (i * block)); };
  const Tensor partial = c.allocate(f32, {blocks, 2 * columns});
  c.parallel_for(blocks, grain_for(block * columns), [&](Index i, Index last) {
    for (; i < last; ++i) {
      const T* x = c.input<T>(0) + (i * block * columns);
      float* means = raw<float>(partial) + (2 * i * columns);
      add_block<false>(x, count_in(i), columns, nullptr, means);
      for (Index k = 0; k < columns; ++k) means[k] /= static_cast<float>(count_in(i));
      add_block<true>(x, count_in(i), columns, means, means + columns);
    }
  });
  // In f64, distances from the first block's means lose nothing.
  const Tensor wide = c.allocate(f64, {2, columns});
  auto* shifts = raw<double>(wide);
  double* squares = shifts + columns;
  const float* origin = raw<float>(partial);
  std::fill_n(shifts, 2 * columns, 0);
  for (Index i = 0; i < blocks; ++i) {
    const float* means = origin + (2 * i * columns);
    const auto count = static_cast<double>(count_in(i));
    for (Index k = 0; k < columns; ++k) {
      // An infinite mean must stay that, and not become a NaN.
      const double shift = double{means[k]} - (std::abs(origin[k]) < INFINITY ? origin[k] : 0);
      shifts[k] += count * shift;
      squares[k] += means[columns + k] + (count * shift * shift);
    }
  }
  const auto count = static_cast<double>(rows);
  for (Index k = 0; k < columns; ++k) {
    c.output<float>(0)[k] =
        static_cast<float>(shifts[k] + (count * (std::abs(origin[k]) < INFINITY ? origin[k] : 0)));
    c.output<float>(1)[k] = static_cast<float>(squares[k] - (shifts[k] * shifts[k] / count));
  }
  *c.output<float>(2) = static_cast<float>(rows);
}

Kernel make_moments(DType dtype) {
  return dtype == f32 ? find_moments<float> : find_moments<BFloat16>;
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(make_moments);

Kernel moments(const Signature& s) { return HWY_DYNAMIC_DISPATCH(make_moments)(s.dtype(0)); }

}  // namespace freshet::internal::cpu
#endif
