// The attributes that convolutions and pooling share.
#pragma once

#include <freshet/spatial.h>

#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {

struct Windows {
  /// Of input 0, for windows of those sizes.
  Windows(const Call& c, Ints window);

  std::int64_t reach(std::size_t axis) const { return ((sizes[axis] - 1) * dilations[axis]) + 1; }
  /// The padding, as numbers wherever it can be.
  Margins margins() const;

  Layout layout;
  /// With its channels last.
  Value x;
  /// One for each spatial axis.
  Ints sizes;
  Ints strides;
  Ints dilations;
  Ints before;
  Ints after;
  std::string_view automatic;
};

}  // namespace freshet::internal::onnx
