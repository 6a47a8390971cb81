// The element-wise table on a GPU. One function serves it all: a kernel's threads take the same
// case of a switch, which costs little beside the memory traffic and saves much compiling.
#pragma once

#include "ops/cuda/launch.h"
#include "ops/defs/elementwise/scalar_math.h"

namespace freshet::internal::cuda {

using namespace scalar;

/// On floats, these get kernels of their own. Here they would cost every op registers and a stack.
constexpr bool is_generated(Elementwise op) { return op >= Elementwise::remainder; }

template <class V>
constexpr bool takes(Elementwise op, Domain domain) {
  if (std::is_floating_point_v<V>) return !is_generated(op);
  return domain == Domain::logic ? std::is_same_v<V, std::uint8_t> : domain != Domain::floats;
}

template <class V, Elementwise Op>
using Computed =
    std::conditional_t<Op <= Elementwise::multiply || Op == Elementwise::negate, Wrapping<V>, V>;

template <class V, std::size_t N>
using Operands = std::array<std::array<V, N>, kMaxArity>;

#define FRESHET_OP(name, arity, domain, value, ...)                                       \
  template <class V, std::size_t N>                                                       \
  FRESHET_HD std::array<V, N> evaluate_##name(const Operands<V, N>& in) {                 \
    std::array<V, N> out{};                                                               \
    if constexpr (takes<V>(Elementwise::name, Domain::domain)) {                          \
      FRESHET_UNROLL                                                                      \
      for (std::size_t j = 0; j < N; ++j) {                                               \
        [[maybe_unused]] const Computed<V, Elementwise::name> a = in[0][j], b = in[1][j], \
                                                              c = in[2][j];               \
        out[j] = static_cast<V>(value);                                                   \
      }                                                                                   \
    }                                                                                     \
    return out;                                                                           \
  }
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP

template <class V, std::size_t N>
FRESHET_HD std::array<V, N> evaluate(Elementwise op, const Operands<V, N>& in) {
  switch (op) {
#define FRESHET_OP(name, ...) \
  case Elementwise::name:     \
    return evaluate_##name<V, N>(in);
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP
  }
  return {};
}

}  // namespace freshet::internal::cuda
