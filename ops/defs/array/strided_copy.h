// The layout ops as strided copies, which is all that a device needs to know of them.
#pragma once

#include <optional>

#include "ops/defs/array/strides.h"

namespace freshet::internal {

/// Where the elements of some index space lie in an array.
struct Region {
  Strides strides;
  std::int64_t offset = 0;
};

Region whole(const Shape& shape);

struct StridedCopy {
  Shape space;
  Region from;
  Region to;
  std::size_t input = 0;
  std::size_t output = 0;
};

inline StridedCopy all_of(const Shape& shape) { return {shape, whole(shape), whole(shape)}; }

struct StridedCopies {
  std::vector<StridedCopy> copies;
  /// What output 0 is filled with first.
  std::optional<double> fill{};
};

StridedCopies broadcast_copies(const Signature& s);
StridedCopies transpose_copies(const Signature& s);
StridedCopies concat_copies(const Signature& s);
StridedCopies split_copies(const Signature& s);
StridedCopies slice_copies(const Signature& s);
StridedCopies unslice_copies(const Signature& s);
StridedCopies pad_copies(const Signature& s);

/// `record`, with kernels that make those copies.
Primitive with_copy_kernels(StridedCopies (*copies)(const Signature&), Primitive record);

}  // namespace freshet::internal
