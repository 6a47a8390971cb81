// The layout ops as strided copies, which is all that a device needs to know of them.
#pragma once

#include <optional>

#include "ops/strides.h"

namespace freshet::internal {

/// Where the elements of some index space lie in an array.
struct Region {
  Strides strides;
  std::int64_t offset = 0;
};

Region whole(const Shape& shape);

struct Move {
  Shape space;
  Region from;
  Region to;
  std::size_t input = 0;
  std::size_t output = 0;
};

inline Move all_of(const Shape& shape) { return {shape, whole(shape), whole(shape)}; }

struct Moves {
  std::vector<Move> copies;
  /// What output 0 is filled with first.
  std::optional<double> fill{};
};

Moves broadcast_moves(const Signature& s);
Moves transpose_moves(const Signature& s);
Moves concat_moves(const Signature& s);
Moves split_moves(const Signature& s);
Moves slice_moves(const Signature& s);
Moves unslice_moves(const Signature& s);
Moves pad_moves(const Signature& s);

/// `record`, with kernels that make those moves.
Primitive moving(Moves (*moves)(const Signature&), Primitive record);

}  // namespace freshet::internal
