// The attributes of the ops that move elements about.
#pragma once

#include <freshet/array.h>
#include <freshet/primitive.h>

#include "core/tensor/portable.h"

namespace freshet::internal {

struct Along {
  int axis;
  FRESHET_FIELDS(axis)
};

struct Transpose {
  std::vector<int> order;
  FRESHET_FIELDS(order)
};

/// `open` is the axis that takes whatever is left. A replica is given its `own` shape instead.
struct Reshape {
  int open = -1;
  std::optional<Shape> own{};
  FRESHET_FIELDS(open, own)
};

/// A Range of numbers.
struct Interval {
  std::optional<std::int64_t> begin{};
  std::optional<std::int64_t> end{};
  std::int64_t step = 1;
  FRESHET_FIELDS(begin, end, step)
};

using Intervals = std::vector<Interval>;

struct Slice {
  Intervals ranges;
  FRESHET_FIELDS(ranges)
};

/// What an op's error says.
struct Message {
  std::string text;
  FRESHET_FIELDS(text)
};

/// An Interval along an axis of known size.
struct Span {
  std::int64_t first;
  std::int64_t count;
  std::int64_t step;
};
Span resolve(const Interval& range, std::int64_t size);

struct Pad {
  std::vector<std::pair<std::int64_t, std::int64_t>> widths;
  double value;
  FRESHET_FIELDS(widths, value)
};

/// `how` is a Pad.
Value pad_by(const Value& x, const Attributes& how);

/// The parts' sizes are given here, or by shapes as further inputs, or else they are equal.
struct Split {
  int axis;
  int count;
  std::vector<std::int64_t> sizes{};
  FRESHET_FIELDS(axis, count, sizes)
};

/// The shape of a list's items stacked; an error if they differ.
Shape stacked_shape(const std::vector<Tensor>& rows, const Shape& planned);

/// Where a replica's indices lie among those of the whole batch, for errors to name.
struct Positions {
  Positions() = default;
  Positions(const Shape& whole, const Sharding& sharding, Shard shard);

  FRESHET_HD std::int64_t of(std::int64_t own) const { return first + own + (own / run * gap); }

  /// It has `run` in a row, and then other replicas have `gap`.
  std::int64_t first = 0;
  std::int64_t run = 1;
  std::int64_t gap = 0;
  FRESHET_FIELDS(first, run, gap)
};

/// The attribute of gather and scatter.
struct Indexing {
  int axis;
  bool adds = false;
  Positions positions{};
  /// Whether the indices have the array's leading axes too, so that each line has its own.
  bool batched = false;
  FRESHET_FIELDS(axis, adds, positions, batched)
};

/// Input 0 as [outer, size, inner], indexed along the middle by `count` indices in input 1.
/// Those repeat with that `period`.
struct Indexed {
  explicit Indexed(const Signature& s) : Indexed(s, s.get<Indexing>().axis) {}
  Indexed(const Signature& s, int axis)
      : outer(s.shape(0).axes(0, axis).elements()),
        size(s.shape(0)[axis]),
        inner(s.shape(0).axes(axis + 1, s.shape(0).rank()).elements()),
        count(s.get<Indexing>().batched ? s.shape(1)[-1] : s.shape(1).elements()),
        period(s.shape(1).elements()),
        row_bytes(inner * size_of(s.dtype(0))),
        index_dtype(s.dtype(1)),
        positions(s.get<Indexing>().positions) {}

  std::int64_t outer;
  std::int64_t size;
  std::int64_t inner;
  std::int64_t count;
  std::int64_t period;
  std::size_t row_bytes;
  DType index_dtype;
  Positions positions;
};

constexpr const char* kBadIndex = "index {}, at position {}, is outside [0, {})";
constexpr const char* kBadLabel = "label {}, at position {}, is outside [0, {})";

}  // namespace freshet::internal
