// The inner loops of element-wise kernels.
#pragma once

#include "ops/cpu/walk.h"

namespace freshet::internal::cpu {

/// A dense block of output, and where its inputs are. A column stride is 1, or 0 to broadcast.
struct Tile {
  std::array<const void*, kMaxArity> inputs;
  void* output;
  const Offsets& offsets;  // the output's comes last
  const Offsets& row_strides;
  const Offsets& column_strides;
  std::int64_t rows;
  std::int64_t columns;

  template <class T>
  const T* input_row(std::size_t k, std::int64_t row) const {
    return static_cast<const T*>(inputs[k]) + offsets[k] + (row * row_strides[k]);
  }
  template <class T>
  T* output_row(std::int64_t row) const {
    return static_cast<T*>(output) + offsets.back() + (row * columns);
  }
};
using TileLoop = void (*)(const Tile&);

/// Highway's loop for an op from floats to floats; null for any other.
TileLoop vector_loop(Elementwise op, DType dtype);

}  // namespace freshet::internal::cpu

/// Defines a struct whose `apply` computes a row of the table, with the words in scope there.
#define FRESHET_DEFINE_FUNCTOR(name, arity, op_domain, value)                  \
  struct name##_functor {                                                      \
    static constexpr std::size_t kArity = arity;                               \
    static constexpr Domain kDomain = Domain::op_domain;                       \
    template <class V, class A>                                                \
    [[gnu::always_inline]] static auto apply(A a, [[maybe_unused]] V b = V(0), \
                                             [[maybe_unused]] V c = V(0),      \
                                             [[maybe_unused]] V d = V(0),      \
                                             [[maybe_unused]] V e = V(0),      \
                                             [[maybe_unused]] V f = V(0)) {    \
      return value;                                                            \
    }                                                                          \
  };
