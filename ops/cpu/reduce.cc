// Reductions and the softmax family.
//
// A long axis is folded in blocks, and then the blocks' results are. That keeps rounding errors
// near those of pairwise summation, and the blocks, hence the bits, do not depend on the threads.
#include <algorithm>
#include <numeric>

#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/reduce_vector.h"
#include "ops/defs/array/layout.h"

namespace freshet::internal::cpu {
namespace {

constexpr std::int64_t kBlockRows = 64;
constexpr std::int64_t kBlockElements = 2048;

template <Fold F, class T>
void fold_integers(const T* in, std::int64_t rows, std::int64_t columns, T* out) {
  const auto combine = [](T a, T b) {
    if constexpr (F == Fold::sum) return static_cast<T>(a + b);
    return F == Fold::max ? std::max(a, b) : std::min(a, b);
  };
  if (columns == 1) return void(*out = std::accumulate(in, in + rows, identity_of<T>(F), combine));
  std::fill_n(out, columns, identity_of<T>(F));
  for (const T* row = in; row < in + (rows * columns); row += columns)
    std::transform(out, out + columns, row, out, combine);
}

template <class T>
FoldLoop<T> fold_loop(Fold fold) {
  const auto index = static_cast<std::size_t>(fold);
  if constexpr (std::is_floating_point_v<T>) {
    return reduce_loops(T{}).folds.at(index);
  } else {
    return std::array{fold_integers<Fold::sum, T>, fold_integers<Fold::max, T>,
                      fold_integers<Fold::min, T>}
        .at(index);
  }
}

template <class T>
void fold_stage(const KernelContext& c, FoldLoop<T> loop, const T* in, Stage stage, T* out) {
  const auto [outer, rows, columns] = stage;
  const std::int64_t block = columns == 1 ? kBlockElements : kBlockRows;
  const std::int64_t blocks = std::max<std::int64_t>(ceil_div(rows, block), 1);
  const Tensor partial =
      blocks > 1 ? c.allocate(dtype_of<T>(), {outer * blocks * columns}) : Tensor();
  T* target = blocks > 1 ? raw<T>(partial) : out;
  c.parallel_for(outer * blocks, grain_for(std::min(rows, block) * columns),
                 [&](std::int64_t i, std::int64_t last) {
                   for (; i < last; ++i) {
                     const std::int64_t first = i % blocks * block;
                     loop(in + (((i / blocks * stage.rows) + first) * stage.columns),
                          std::min(block, stage.rows - first), stage.columns,
                          target + (i * stage.columns));
                   }
                 });
  if (blocks > 1) fold_stage<T>(c, loop, target, {outer, blocks, columns}, out);
}

/// A kernel that calls `row(context, first, last, length)` on the rows along the last axis of input
/// 0.
template <class Row>
Kernel for_rows(const Signature& s, Row row) {
  const Shape& shape = s.shape(0);
  return [rows = shape.with(-1, 1).elements(), length = shape[-1], row](const KernelContext& c) {
    c.parallel_for(rows, grain_for(4 * length),
                   [&](std::int64_t first, std::int64_t last) { row(c, first, last, length); });
  };
}

}  // namespace

Kernel reduce(Fold fold, const Type& input, const Shape& result) {
  return visit_number(input.dtype, [&]<class T>(T) -> Kernel {
    return [loop = fold_loop<T>(fold),
            stages = stages_for(input.shape, result)](const KernelContext& c) {
      Tensor from = c.input_tensor(0);
      for (const Stage& stage : stages) {
        Tensor to = &stage == &stages.back()
                        ? c.output_tensor(0)
                        : c.allocate(dtype_of<T>(), {stage.outer * stage.columns});
        fold_stage<T>(c, loop, raw<T>(from), stage, raw<T>(to));
        from = std::move(to);
      }
    };
  });
}

Kernel centered_sums(const Signature& s) {
  const std::int64_t columns = s.shape(0)[-1];
  const std::int64_t rows = s.shape(0).elements() / columns;
  return visit_float(s.dtype(0), [&]<class T>(T) -> Kernel {
    return [loops = reduce_loops(T{}), rows, columns](const KernelContext& c) {
      const std::int64_t blocks = ceil_div(rows, kBlockRows);
      const Tensor partial = c.allocate(dtype_of<T>(), {(blocks + 1) * 2 * columns});
      c.parallel_for(blocks, grain_for(kBlockRows * columns),
                     [&](std::int64_t i, std::int64_t last) {
                       for (; i < last; ++i) {
                         const std::int64_t at = i * kBlockRows * columns;
                         loops.centered_sums(
                             {c.input<T>(0) + at, c.input<T>(1), c.input<T>(2) + at, c.input<T>(3)},
                             std::min(kBlockRows, rows - (i * kBlockRows)), columns,
                             raw<T>(partial) + (i * 2 * columns));
                       }
                     });
      T* totals = raw<T>(partial) + (blocks * 2 * columns);
      fold_stage<T>(c, loops.folds[0], raw<T>(partial), {1, blocks, 2 * columns}, totals);
      std::copy_n(totals, columns, c.output<T>(0));
      std::copy_n(totals + columns, columns, c.output<T>(1));
    };
  });
}

Kernel argmax(const Signature& s) {
  const Shape& shape = s.shape(0);
  const std::int64_t size = shape[s.get<Along>().axis];
  const std::int64_t inner = shape.axes(s.get<Along>().axis + 1, shape.rank()).elements();
  return visit_number(s.dtype(0), [&]<class T>(T) -> Kernel {
    return [count = shape.elements() / size, size, inner](const KernelContext& c) {
      c.parallel_for(count, grain_for(size), [&](std::int64_t i, std::int64_t last) {
        for (; i < last; ++i) {
          const T* in = c.input<T>(0) + (i / inner * size * inner) + (i % inner);
          std::int64_t best = 0;
          for (std::int64_t j = 1; j < size && !std::isnan(in[best * inner]); ++j) {
            if (!(in[j * inner] <= in[best * inner])) best = j;
          }
          c.output<std::int64_t>(0)[i] = best;
        }
      });
    };
  });
}

Kernel softmax(const Signature& s) {
  return visit_float(s.dtype(0), [&]<class T>(T) {
    return for_rows(
        s, [loop = reduce_loops(T{}).softmax, logarithm = s.get<Softmax>().logarithm](
               const KernelContext& c, std::int64_t row, std::int64_t last, std::int64_t length) {
          loop(c.input<T>(0) + (row * length), last - row, length, logarithm,
               c.output<T>(0) + (row * length));
        });
  });
}

Kernel cross_entropy(const Signature& s) {
  return visit_float(s.dtype(0), [&]<class T>(T) {
    return for_rows(s, [loop = reduce_loops(T{}).cross_entropy, positions = s.get<Positions>()](
                           const KernelContext& c, std::int64_t row, std::int64_t last,
                           std::int64_t length) {
      const auto* labels = c.input<std::int64_t>(1);
      for (std::int64_t i = row; i < last; ++i) {
        if (labels[i] < 0 || labels[i] >= length)
          fail(kBadLabel, labels[i], positions.of(i), length);
      }
      loop(c.input<T>(0) + (row * length), last - row, length, labels + row, c.output<T>(0) + row);
    });
  });
}

Kernel total_of_squares(const Signature& /*s*/) {
  return [](const KernelContext& c) {
    std::vector<double> totals(c.call().inputs.size());
    c.parallel_for(std::ssize(totals), 1, [&](std::int64_t i, std::int64_t last) {
      for (; i < last; ++i) {
        const auto* x = c.input<float>(i);
        totals[i] = std::transform_reduce(x, x + c.input_tensor(i).size(), 0.0, std::plus(),
                                          [](double each) { return each * each; });
      }
    });
    *c.output<double>(0) = std::reduce(totals.begin(), totals.end());
  };
}

}  // namespace freshet::internal::cpu
