// The attributes of the ops that read and make shapes.
#pragma once

#include <freshet/primitive.h>

namespace freshet::internal {

struct Count {
  std::vector<int> axes;
  DType dtype;
  FRESHET_FIELDS(axes, dtype)
};

/// One size of a shape being made: a number, an input's sizes along some axes, or an input's value.
struct SizeSource {
  std::int64_t number = 0;
  int input = -1;
  std::vector<int> axes{};
  FRESHET_FIELDS(number, input, axes)
};
using SizeSources = std::vector<SizeSource>;

struct MakeShape {
  SizeSources sizes;
  FRESHET_FIELDS(sizes)
};

}  // namespace freshet::internal
