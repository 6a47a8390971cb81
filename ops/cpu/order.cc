// Sorting and running sums.
#include "ops/defs/reduce/order.h"

#include <algorithm>

#include "core/tensor/elements.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {
namespace {

template <class T>
void rank_row(const T* in, std::int64_t size, bool descending, std::span<std::int64_t> out) {
  using Item = std::pair<T, std::int64_t>;
  const auto before = [descending](const Item& a, const Item& b) {
    return ranks_before(descending, a.first, a.second, b.first, b.second);
  };
  std::vector<Item> best(out.size());
  for (std::int64_t i = 0; i < std::ssize(best); ++i) best[i] = {in[i], i};
  // A heap with the worst of the best on top, which most of the others do not pass.
  if (size > std::ssize(best)) std::ranges::make_heap(best, before);
  for (std::int64_t i = std::ssize(best); i < size; ++i) {
    if (!before({in[i], i}, best.front())) continue;
    std::ranges::pop_heap(best, before);
    best.back() = {in[i], i};
    std::ranges::push_heap(best, before);
  }
  std::ranges::sort(best, before);
  std::ranges::transform(best, out.begin(), &Item::second);
}

}  // namespace

Kernel argsort(const Signature& s) {
  const std::int64_t size = s.shape(0)[-1];
  const std::int64_t count = s.outputs[0].shape[-1];
  return visit_number(s.dtype(0), [&]<class T>(T) -> Kernel {
    return [size, count, descending = s.get<Ranking>().descending](const KernelContext& c) {
      c.parallel_for(c.input_tensor(0).size() / size, grain_for(8 * size),
                     [&](std::int64_t row, std::int64_t last) {
                       for (; row < last; ++row)
                         rank_row(c.input<T>(0) + (row * size), size, descending,
                                  std::span(c.output<std::int64_t>(0) + (row * count), count));
                     });
    };
  });
}

Kernel recurrence(const Signature& s) {
  return visit_number(s.dtype(0), [&]<class T>(T) -> Kernel {
    return [lines = Lines(s)](const KernelContext& c) {
      c.parallel_for(
          lines.count, grain_for(4 * lines.length), [&](std::int64_t line, std::int64_t last) {
            for (; line < last; ++line)
              lines.run(line, c.input<T>(0), c.input<T>(lines.has_factors ? 1 : 0), c.output<T>(0));
          });
    };
  });
}

}  // namespace freshet::internal::cpu
