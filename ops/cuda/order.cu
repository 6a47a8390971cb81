// Sorting, as a bitonic network over positions, and running sums.
#include "ops/cuda/launch.h"
#include "ops/defs/reduce/order.h"

namespace freshet::internal::cuda {
namespace {

struct Number {
  FRESHET_HD void operator()(Index i) const { order[i] = i % size; }

  Index size;
  Ptr<Index> order;
};

/// Puts each position in order with the one that differs from it in the bits of `partner`. Every
/// pair is sorted the same way round, so a row acts as if it went on with elements that come last.
template <class T>
struct Exchange {
  FRESHET_HD void operator()(Index i) const {
    const Index own = i % size;
    const Index other = own ^ partner;
    if (other < own || other >= size) return;
    const Index row = i - own;
    const Index a = order[i];
    const Index b = order[row + other];
    if (ranks_before(descending, widen(in[row + a]), a, widen(in[row + b]), b)) return;
    order[i] = b;
    order[row + other] = a;
  }

  Index size;
  Index partner;
  bool descending;
  Ptr<const T> in;
  Ptr<Index> order;
};

struct TakeFirst {
  FRESHET_HD void operator()(Index i) const { out[i] = order[(i / count * size) + (i % count)]; }

  Index size;
  Index count;
  Ptr<const Index> order;
  Ptr<Index> out;
};

template <class T>
struct Run {
  FRESHET_HD void operator()(Index line) const { lines.run<T>(line, terms, factors, out); }

  Lines lines;
  Ptr<const T> terms;
  Ptr<const T> factors;
  Ptr<T> out;
};

}  // namespace

Kernel argsort(const Signature& s) {
  return visit_stored(s.dtype(0), [&]<class T>(T) -> Kernel {
    return
        [size = s.shape(0)[-1], descending = s.get<Ranking>().descending](const KernelContext& c) {
          const Tensor order = c.allocate(i64, c.input_tensor(0).shape());
          const auto exchange = [&](Index partner) {
            for_each(c, order.size(),
                     Exchange<T>{size, partner, descending, c.input<T>(0), raw<Index>(order)});
          };
          for_each(c, order.size(), Number{size, raw<Index>(order)});
          for (Index sorted = 1; sorted < size; sorted *= 2) {
            exchange((2 * sorted) - 1);
            for (Index distance = sorted / 2; distance > 0; distance /= 2) exchange(distance);
          }
          const Tensor& out = c.output_tensor(0);
          for_each(c, out.size(),
                   TakeFirst{size, out.shape()[-1], raw<const Index>(order), raw<Index>(out)});
        };
  });
}

Kernel recurrence(const Signature& s) {
  return visit_stored(s.dtype(0), [&]<class T>(T) -> Kernel {
    return [lines = Lines(s)](const KernelContext& c) {
      for_each(c, lines.count,
               Run<T>{lines, c.input<T>(0), c.input<T>(lines.has_factors ? 1 : 0), c.output<T>(0)});
    };
  });
}

}  // namespace freshet::internal::cuda
