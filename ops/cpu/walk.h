// Walking several strided arrays in step.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "ops/cpu/kernels.h"
#include "ops/defs/array/strides.h"

namespace freshet::internal::cpu {

/// An index space and each array's strides in it, with axes merged wherever all arrays allow.
class Walk {
 public:
  Walk(const Shape& shape, const std::vector<Strides>& arrays);

  const Offsets& row_strides() const { return axes_[1].strides; }
  const Offsets& column_strides() const { return axes_[0].strides; }

  std::int64_t rows() const { return rows_; }
  std::int64_t columns() const { return axes_[0].size; }

  /// Covers the space, in parallel, with calls of `tile(offsets, rows, columns)`.
  template <class Tile>
  void run(const KernelContext& c, const Tile& tile, std::int64_t grain = kGrain) const {
    const std::int64_t columns = axes_[0].size;
    if (rows_ == 1) {
      c.parallel_for(columns, grain, [&](std::int64_t first, std::int64_t last) {
        Offsets offsets = axes_[0].strides;
        for (std::int64_t& offset : offsets) offset *= first;
        tile(offsets, 1, last - first);
      });
      return;
    }
    c.parallel_for(columns > 0 ? rows_ : 0, (grain / (columns + 1)) + 1,
                   [&](std::int64_t row, std::int64_t last) { run_rows(row, last, tile); });
  }

  /// Covers some of the rows, on this thread.
  template <class Tile>
  void run_rows(std::int64_t row, std::int64_t last, const Tile& tile) const {
    while (row < last) {
      const std::int64_t count = std::min(last - row, axes_[1].size - (row % axes_[1].size));
      tile(offsets_of(row, 1), count, columns());
      row += count;
    }
  }

  /// Where each array has the element (`from_axis` 0) or the row (1) of that number.
  Offsets offsets_of(std::int64_t number, std::size_t from_axis) const {
    return offsets_in(std::span(axes_).subspan(from_axis), number);
  }

 private:
  std::vector<Axis> axes_;  // innermost first; at least two
  std::int64_t rows_ = 1;
};

}  // namespace freshet::internal::cpu
