// Kernels that move elements by index.
#include "ops/cuda/launch.h"
#include "ops/defs/array/layout.h"

namespace freshet::internal::cuda {
namespace {

/// The indices in input 1, checked.
struct Indices {
  Indices(const KernelContext& c, const Indexed& at)
      : data(c.input<std::byte>(1)),
        dtype(at.index_dtype),
        count(at.count),
        period(at.period),
        size(at.size),
        positions(at.positions),
        report(c, kBadIndex) {}

  /// -1 for one that is out of range.
  FRESHET_HD Index operator[](Index i) const {
    Index index = 0;
    if (dtype == DType::i64) {
      index = as<std::int64_t>(data)[i];
    } else if (dtype == DType::i32) {
      index = as<std::int32_t>(data)[i];
    } else {
      index = as<std::uint8_t>(data)[i];
      if (dtype == DType::i8 && index > INT8_MAX) index -= UINT8_MAX + 1;
    }
    if (index >= 0 && index < size) return index;
    report(index, positions.of(i), size);
    return -1;
  }
  /// Where the array has element `i` of the gathered array, in rows of `inner`; or -1.
  FRESHET_HD Index locate(Index i, Index inner) const {
    const Index row = i / inner;
    const Index index = (*this)[row % period];
    return index < 0 ? -1 : (((row / count * size) + index) * inner) + (i - (row * inner));
  }

  Ptr<const std::byte> data;
  DType dtype;
  Index count;
  Index period;
  Index size;
  Positions positions;
  Reporter report;
};

template <class Item>
struct Gather {
  FRESHET_HD void operator()(Index i) const {
    const Index at = indices.locate(i, inner);
    out[i] = at < 0 ? Item{} : in[at];
  }

  Indices indices;
  Index inner;
  Ptr<const Item> in;
  Ptr<Item> out;
};

/// Repeated indices add up in no fixed order.
template <class T>
struct AddAtomically {
  FRESHET_HD void operator()(Index i) const {
    const Index at = indices.locate(i, inner);
    if (at >= 0) atomic_add<Wide<T>>(out + at, widen(updates[i]));
  }

  Indices indices;
  Index inner;
  Ptr<const T> updates;
  Ptr<Wide<T>> out;
};

/// Each thread owns one column of some of the rows, and goes through the indices in order.
template <class T, bool Adds>
struct ScatterInOrder {
  using Out = std::conditional_t<Adds, Wide<T>, T>;

  FRESHET_HD void operator()(Index i) const {
    const Index column = i % inner;
    const Index share = (i / inner) & (shares - 1);
    const Index outer = i / inner / shares;
    const Index first = indices.count < indices.period ? outer * indices.count : 0;
    for (Index k = 0; k < indices.count; ++k) {
      const Index index = indices[first + k];
      if (index < 0 || (index & (shares - 1)) != share) continue;
      const T update = updates[(((outer * indices.count) + k) * inner) + column];
      Out& target = out[(((outer * indices.size) + index) * inner) + column];
      if constexpr (Adds) {
        target += widen(update);
      } else {
        target = update;
      }
    }
  }

  Indices indices;
  Index inner;
  Index shares;  // a power of two
  Ptr<const T> updates;
  Ptr<Out> out;
};

template <class T, bool Adds>
void scatter_in_order(const KernelContext& c, const Indexed& at, Index inner, const Tensor& out) {
  constexpr Index kThreads = 1 << 15;
  constexpr Index kMostShares = 256;  // each reads all the indices
  const Index wanted = std::min({kThreads / (at.outer * inner), at.size, at.count, kMostShares});
  const auto shares = static_cast<Index>(std::bit_floor<std::uint64_t>(std::max<Index>(wanted, 1)));
  using F = ScatterInOrder<T, Adds>;
  for_each(c, at.outer * shares * inner,
           F{{c, at}, inner, shares, c.input<T>(2), raw<typename F::Out>(out)});
}

template <class T>
void scatter_add(const KernelContext& c, const Indexed& at, const Tensor& out) {
  if constexpr (sizeof(T) > 1) {  // there is no atomic add for bytes
    if (std::is_integral_v<T> || !is_deterministic(c)) {
      return for_each(c, at.outer * at.count * at.inner,
                      AddAtomically<T>{{c, at}, at.inner, c.input<T>(2), raw<Wide<T>>(out)});
    }
  }
  scatter_in_order<T, true>(c, at, at.inner, out);
}

}  // namespace

Kernel gather(const Signature& s) {
  return [at = Indexed(s)](const KernelContext& c) {
    visit_widest(at.row_bytes | address(c.input<void>(0)) | address(c.output<void>(0)),
                 [&]<class Item>(Item) {
                   const auto inner = static_cast<Index>(at.row_bytes / sizeof(Item));
                   for_each(c, at.outer * at.count * inner,
                            Gather<Item>{{c, at}, inner, c.input<Item>(0), c.output<Item>(0)});
                 });
  };
}

Kernel scatter(const Signature& s) {
  return [at = Indexed(s), adds = s.get<Indexing>().adds](const KernelContext& c) {
    const Tensor& x = c.input_tensor(0);
    const Tensor& out = c.output_tensor(0);
    if (adds && is_half(x.dtype())) {
      const Tensor wide = c.allocate(f32, x.shape());
      convert_all(c, x, wide);
      (x.dtype() == f16 ? scatter_add<Half> : scatter_add<BFloat16>)(c, at, wide);
      return convert_all(c, wide, out);
    }
    if (raw<void>(x) != raw<void>(out)) copy(c, all_of(x.shape()), x, out);
    if (adds) return visit_number(x.dtype(), [&]<class T>(T) { scatter_add<T>(c, at, out); });
    visit_widest(at.row_bytes | address(c.input<void>(2)) | address(raw<void>(out)),
                 [&]<class Item>(Item) {
                   scatter_in_order<Item, false>(
                       c, at, static_cast<Index>(at.row_bytes / sizeof(Item)), out);
                 });
  };
}

}  // namespace freshet::internal::cuda
