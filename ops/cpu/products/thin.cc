// A few rows times a transposed matrix, as in decoding. The matrix is read once, where it lies, so
// the time is that of the memory.
#include "core/tensor/shapes.h"
#include "ops/cpu/products/products.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/thin.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

using P = Pack<float>;
using Index = std::int64_t;

/// A tile is this many columns of up to four rows. They lie far apart, so that each is a long
/// stream.
constexpr Index kColumns = 3;

struct Thin {
  const float* a;
  const float* b;
  float* out;
  Index rows;
  Index depth;
  Index columns;
  Index spacing = ceil_div(columns, kColumns);
};

/// Rows and columns past the end repeat the last. It fetches the next tile's columns meanwhile.
template <std::size_t... I>
void multiply_tile(const Thin& p, Index row, Index column, std::index_sequence<I...> /*elements*/) {
  const std::array rows{std::min<Index>(row + (I / kColumns), p.rows - 1)...};
  const std::array columns{std::min<Index>(column + (I % kColumns * p.spacing), p.columns - 1)...};
  const std::array a{p.a + (rows[I] * p.depth)...};
  const std::array b{p.b + (columns[I] * p.depth)...};
  const Index ahead = columns.back() + 1 < p.columns ? p.depth : 0;
  std::array sums{(static_cast<void>(I), P(0))...};
  const Index depth = p.depth;
  Index k = 0;
  for (; k + P::kLanes <= depth; k += P::kLanes) {
    ((I < kColumns ? hwy::Prefetch(b[I] + ahead + k) : void()), ...);
    ((sums[I] = hn::MulAdd(P::load(a[I] + k).v, P::load(b[I] + k).v, sums[I].v)), ...);
  }
  std::array totals{sum_of_lanes(sums[I])...};
  for (std::size_t i = 0; i < totals.size(); ++i) {
    for (Index rest = k; rest < depth; ++rest) totals[i] += a[i][rest] * b[i][rest];
    if (column + (Index(i) % kColumns * p.spacing) < p.columns)
      p.out[(rows[i] * p.columns) + columns[i]] = totals[i];
  }
}

void multiply_thin(const KernelContext& c) {
  const Shape& shape = c.output_tensor(0).shape();
  const Thin p{c.input<float>(0),
               c.input<float>(1),
               c.output<float>(0),
               shape[0],
               c.input_tensor(0).shape()[1],
               shape[1]};
  c.parallel_for(p.spacing, grain_for(kColumns * p.depth), [&](Index first, Index last) {
    for (Index column = first; column < last; ++column) {
      for (Index row = 0; row < p.rows; row += 4) {
        if (p.rows - row == 1) {
          multiply_tile(p, row, column, std::make_index_sequence<kColumns>());
        } else {
          multiply_tile(p, row, column, std::make_index_sequence<4 * kColumns>());
        }
      }
    }
  });
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(multiply_thin);

bool is_thin(const Signature& s) {
  const auto& how = s.get<Matmul>();
  const Shape& a = s.shape(0);
  const Shape& b = s.shape(1);
  return s.dtype(0) == f32 && how.transpose_b && !how.transpose_a &&
         how.gradient == GradientIn::neither && a.rank() == 2 && b.rank() == 2 && a[0] <= 16 &&
         b[1] >= 256 && b.elements() > (1 << 16);
}

Kernel thin_matmul() {
  return [](const KernelContext& c) { HWY_DYNAMIC_DISPATCH(multiply_thin)(c); };
}

}  // namespace freshet::internal::cpu
#endif
