// Element-wise kernels for scalars, integers and bools. Arrays of floats are left to fusions.
#include <tuple>

#include "core/tensor/elements.h"
#include "ops/cpu/elementwise/cells.h"
#include "ops/cpu/elementwise/functor.h"
#include "ops/cpu/walk.h"
#include "ops/defs/elementwise/scalar_math.h"

namespace freshet::internal::cpu {
namespace {

using namespace scalar;

#define FRESHET_OP(name, arity, domain, value, ...) \
  FRESHET_DEFINE_FUNCTOR(name, arity, domain, value)
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP

/// A dense block of output, and where its inputs are. A column stride is 1, or 0 to broadcast.
struct Tile {
  const KernelContext& context;
  const Offsets& offsets;  // the output's comes after kMaxArity others
  const Offsets& row_strides;
  const Offsets& column_strides;
  std::int64_t rows;
  std::int64_t columns;

  template <class T>
  const T* input_row(std::size_t k, std::int64_t row) const {
    return context.input<T>(k) + offsets[k] + (row * row_strides[k]);
  }
  template <class T>
  T* output_row(std::int64_t row) const {
    return context.output<T>(0) + offsets[kMaxArity] + (row * columns);
  }
};

struct Loops {
  void (*single)(const KernelContext&);
  CellStep::Function on_cells;
  /// Null if it is for a fusion.
  void (*tile)(const Tile&);
};

template <class Op, class T, class Indices = std::make_index_sequence<Op::kArity>>
struct Plain;

// Bools are handled as bytes, which compilers vectorize better.
template <class Op, class T, std::size_t... K>
struct Plain<Op, T, std::index_sequence<K...>> {
  template <std::size_t I>
  using In = std::conditional_t<Op::kDomain == Domain::choice && I == 0, std::uint8_t, T>;
  using Out = std::conditional_t<Op::kDomain == Domain::comparison, std::uint8_t, T>;
  static constexpr std::int64_t kRun = 32;

  static void single(const KernelContext& c) {
    *c.output<Out>(0) = static_cast<Out>(Op::template apply<T>(*c.input<In<K>>(K)...));
  }

  static void on_cells(const CellStep& step, Cell* cells) {
    cells[step.result].set(
        static_cast<Out>(Op::template apply<T>(cells[step.operands[K]].template get<In<K>>()...)));
  }

  // Broadcast inputs are repeated into short arrays, so that the innermost loop is contiguous.
  static void tile(const Tile& tile) {
    std::tuple<std::array<In<K>, kRun>...> repeated;
    const std::int64_t columns = tile.columns;
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      ((tile.column_strides[K] == 0 ? std::get<K>(repeated).fill(*tile.input_row<In<K>>(K, row))
                                    : void()),
       ...);
      for (std::int64_t first = 0; first < columns; first += kRun) {
        run(tile.output_row<Out>(row) + first, std::min(kRun, columns - first),
            (tile.column_strides[K] == 0 ? std::get<K>(repeated).data()
                                         : tile.input_row<In<K>>(K, row) + first)...);
      }
    }
  }

  static void run(Out* out, std::int64_t count, const In<K>*... in) {
    for (std::int64_t i = 0; i < count; ++i)
      out[i] = static_cast<Out>(Op::template apply<T>(in[i]...));
  }
};

template <class Op>
Loops loops_for(DType dtype) {
  const auto loops = []<class T>(T) -> Loops {
    if constexpr (std::is_floating_point_v<T> && Op::kDomain <= Domain::numbers) {
      return {Plain<Op, T>::single, Plain<Op, T>::on_cells, nullptr};
    } else {
      return {Plain<Op, T>::single, Plain<Op, T>::on_cells, Plain<Op, T>::tile};
    }
  };
  if constexpr (Op::kDomain == Domain::floats) {
    return visit_float(dtype, loops);
  } else if constexpr (Op::kDomain == Domain::logic) {
    return loops(std::uint8_t{});
  } else {
    return visit_number(dtype == boolean ? u8 : dtype, loops);
  }
}

Loops find_loops(Elementwise op, DType dtype) {
  static constexpr std::array kFinders{
#define FRESHET_OP(name, ...) loops_for<name##_functor>,
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP
  };
  return kFinders.at(static_cast<std::size_t>(op))(dtype);
}

}  // namespace

CellStep::Function cell_function(Elementwise op, DType dtype) {
  return find_loops(op, dtype).on_cells;
}

Kernel elementwise(Elementwise op, const Signature& s) {
  const DType dtype = s.inputs.back().dtype;
  const Shape& shape = s.outputs[0].shape;
  const Loops plain = find_loops(op, dtype);
  if (shape.elements() == 1) return plain.single;
  if (plain.tile == nullptr) return fusion(one_step(op, s));
  std::vector<Strides> strides(kMaxArity + 1);
  for (std::size_t k = 0; k < s.inputs.size(); ++k)
    strides[k] = strides_of(s.shape(k), shape.rank());
  strides.back() = strides_of(shape, shape.rank());
  return [loop = plain.tile, walk = Walk(shape, strides)](const KernelContext& c) {
    walk.run(c, [&](const Offsets& offsets, std::int64_t rows, std::int64_t columns) {
      loop({c, offsets, walk.row_strides(), walk.column_strides(), rows, columns});
    });
  };
}

}  // namespace freshet::internal::cpu
