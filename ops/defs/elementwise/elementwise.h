// The element-wise primitives, as the rest of the library uses them.
#pragma once

#include <freshet/primitive.h>

#include <initializer_list>

namespace freshet::internal {

enum class Elementwise : std::uint8_t {
#define FRESHET_OP(name, ...) name,
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP
};

constexpr std::string_view names_of(Elementwise /*any*/) {
  return
#define FRESHET_OP(name, ...) #name " "
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP
      ;
}

/// The dtypes that an op takes and gives.
enum class Domain : std::uint8_t {
  floats,
  numbers,
  comparison,  // any dtype to bool
  logic,       // bool
  choice,      // a bool, and then any dtype
};

constexpr int kMaxArity = 3;

Value elementwise(Elementwise op, std::initializer_list<Operand> operands);
/// `g * x`, but 0 wherever the gradient `g` is, even if `x` is infinite or NaN.
Value chain(const Value& g, const Value& x);

}  // namespace freshet::internal
