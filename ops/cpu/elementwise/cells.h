// Scalars of any dtype in numbered cells, and the steps that compute on them.
#pragma once

#include <cstring>

#include "core/tensor/elements.h"
#include "ops/defs/elementwise/elementwise.h"

namespace freshet::internal::cpu {

struct Cell {
  template <class T>
  T get() const {
    T value{};
    std::memcpy(&value, bytes.data(), sizeof(T));
    return value;
  }
  template <class T>
  void set(T value) {
    std::memcpy(bytes.data(), &value, sizeof(T));
  }

  alignas(double) std::array<std::byte, sizeof(double)> bytes;
};

struct CellStep {
  using Function = void (*)(const CellStep&, Cell*);

  Function function;
  std::array<int, kMaxArity> operands;
  int result;
};

/// `dtype` is that of the op's last operand.
CellStep::Function cell_function(Elementwise op, DType dtype);

}  // namespace freshet::internal::cpu
