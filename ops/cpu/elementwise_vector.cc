// Element-wise loops over floats, compiled for each instruction set and chosen at run time.
#include "core/elements.h"
#include "ops/cpu/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/elementwise_vector.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

#define FRESHET_OP(name, arity, domain, value, ...) \
  FRESHET_DEFINE_FUNCTOR(name, arity, domain, value)
#include "ops/elementwise_table.h"
#undef FRESHET_OP

// A broadcast input reads the same vector over and over, through an index that is masked to 0.
// The last elements take the same path as the others, so results do not depend on the tiling.
template <class Op, class T, std::size_t... K>
HWY_INLINE void run_rows(const Tile& tile, std::index_sequence<K...> /*inputs*/) {
  using P = Pack<T>;
  const std::array masks{-tile.column_strides[K]...};
  const std::int64_t columns = tile.columns;
  std::array<std::array<T, P::kLanes>, sizeof...(K)> repeated;
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    std::array in{tile.input_row<T>(K, row)...};
    for (std::size_t k = 0; k < in.size(); ++k) {
      if (masks[k] != 0) continue;
      P(*in[k]).store(repeated[k].data());
      in[k] = repeated[k].data();
    }
    T* out = tile.output_row<T>(row);
    std::int64_t i = 0;
    for (; i + P::kLanes <= columns; i += P::kLanes) {
      Op::template apply<P>(P::load(in[K] + (i & masks[K]))...).store(out + i);
    }
    if (i < columns) {
      Op::template apply<P>(P::load(in[K] + (i & masks[K]), columns - i)...)
          .store(out + i, columns - i);
    }
  }
}

template <class Op, class T>
void run_tile(const Tile& tile) {
  run_rows<Op, T>(tile, std::make_index_sequence<Op::kArity>());
}

template <class Op>
TileLoop loop_for(DType dtype) {
  if constexpr (Op::kDomain == Domain::floats || Op::kDomain == Domain::numbers) {
    if (dtype == f32) return run_tile<Op, float>;
    if (dtype == f64) return run_tile<Op, double>;
  }
  return nullptr;
}

TileLoop find_loop(Elementwise op, DType dtype) {
  static constexpr std::array kFinders{
#define FRESHET_OP(name, ...) loop_for<name##_functor>,
#include "ops/elementwise_table.h"
#undef FRESHET_OP
  };
  return kFinders.at(static_cast<std::size_t>(op))(dtype);
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(find_loop);

TileLoop vector_loop(Elementwise op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(find_loop)(op, dtype);
}

}  // namespace freshet::internal::cpu
#endif
