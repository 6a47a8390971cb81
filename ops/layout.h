// The attributes of the ops that move elements about.
#pragma once

#include <freshet/array.h>

namespace freshet::internal {

using Ranges = std::vector<Range>;

/// A Range along an axis of known size.
struct Span {
  std::int64_t first;
  std::int64_t count;
  std::int64_t step;
};
Span resolve(const Range& range, std::int64_t size);

struct Pad {
  std::vector<std::pair<std::int64_t, std::int64_t>> widths;
  double value;
};

/// The parts' sizes are given here, or by shapes as further inputs, or else they are equal.
struct Split {
  int axis;
  int count;
  std::vector<std::int64_t> sizes{};
};

struct Scatter {
  int axis;
  bool adds;
};

}  // namespace freshet::internal
