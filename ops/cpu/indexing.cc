// Kernels that move elements by index.
#include <cstring>

#include "core/tensor/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/defs/array/layout.h"

namespace freshet::internal::cpu {
namespace {

/// The row of the array that row `i` of the gathered array stands for.
std::int64_t row_of(const KernelContext& c, const Indexed& at, std::int64_t i) {
  const std::int64_t index = visit_integer(
      at.index_dtype, [&]<class I>(I) -> std::int64_t { return c.input<I>(1)[i % at.period]; });
  if (index < 0 || index >= at.size)
    fail(kBadIndex, index, at.positions.of(i % at.period), at.size);
  return (i / at.count * at.size) + index;
}

// Threads share out the columns. Each goes through the indices in order, so repeated ones give the
// same bits every time.
template <class Update>
Kernel scatter_with(const Signature& s, Update update) {
  return [at = Indexed(s), update](const KernelContext& c) {
    constexpr std::int64_t kColumns = 512;
    if (c.output<void>(0) != c.input<void>(0)) {
      std::memcpy(c.output<void>(0), c.input<void>(0), at.outer * at.size * at.row_bytes);
    }
    const std::int64_t rows = at.outer * at.count;
    c.parallel_for(
        at.inner, std::max(kColumns, grain_for(rows)), [&](std::int64_t first, std::int64_t last) {
          for (std::int64_t i = 0; i < rows; ++i)
            update(c, (row_of(c, at, i) * at.inner) + first, (i * at.inner) + first, last - first);
        });
  };
}

Kernel scatter_add(const Signature& s) {
  return visit_number(s.dtype(0), [&]<class T>(T) {
    return scatter_with(
        s, [](const KernelContext& c, std::int64_t to, std::int64_t from, std::int64_t count) {
          T* target = c.output<T>(0) + to;
          std::transform(target, target + count, c.input<T>(2) + from, target, std::plus<T>());
        });
  });
}

}  // namespace

Kernel gather(const Signature& s) {
  return [at = Indexed(s)](const KernelContext& c) {
    c.parallel_for(at.outer * at.count, grain_for(at.inner),
                   [&](std::int64_t first, std::int64_t last) {
                     for (std::int64_t i = first; i < last; ++i) {
                       const std::int64_t row = row_of(c, at, i);
                       std::memcpy(c.output<std::byte>(0) + (i * at.row_bytes),
                                   c.input<std::byte>(0) + (row * at.row_bytes), at.row_bytes);
                     }
                   });
  };
}

Kernel scatter(const Signature& s) {
  if (s.get<Indexing>().adds) return in_f32(scatter_add)(s);
  return scatter_with(s, [size = size_of(s.dtype(0))](const KernelContext& c, std::int64_t to,
                                                      std::int64_t from, std::int64_t count) {
    std::memcpy(c.output<std::byte>(0) + (to * size), c.input<std::byte>(2) + (from * size),
                count * size);
  });
}

}  // namespace freshet::internal::cpu
