// The one reduction that all others are made of. Its order is fixed, so its bits repeat.
//
// An `Op` has a type `Total`, and functions `identity()`, `load(offset, row, column)`,
// `combine(a, b)` and `store(position, total)`.
#pragma once

#include <bit>
#include <span>

#include "ops/cuda/launch.h"

namespace freshet::internal::cuda {

/// Folds [outer, rows, columns] into [outer, parts, columns], with `lanes` threads for each result.
template <class Op>
struct Folding {
  using Total = typename Op::Total;
  using Shared = std::array<Total, kBlock>;

  FRESHET_HD int phases() const { return lane_bits + 2; }

  FRESHET_HD Total gather(Index result, int lane) const {
    const Index column = result % stage.columns;
    const Index part = result / stage.columns % parts;
    const Index start = (result / stage.columns / parts * stage.rows * stage.columns) + column;
    Total total = op.identity();
    for (Index row = (part << lane_bits) + lane; row < stage.rows; row += parts << lane_bits) {
      const Index at = start + (row * stage.columns);
      total = op.combine(total, from != nullptr ? from[at] : op.load(at, row, column));
    }
    return total;
  }

  FRESHET_HD void operator()(Index block, int phase, int thread, Shared& totals) const {
    // Adjacent threads read adjacent elements: those of one row if it is contiguous, else columns.
    const int per_block = kBlock >> lane_bits;
    const bool contiguous = stage.columns == 1;
    const int lane = contiguous ? thread & ((1 << lane_bits) - 1) : thread / per_block;
    const Index result =
        (block * per_block) + (contiguous ? thread >> lane_bits : thread % per_block);
    if (result >= results) return;
    if (phase == 0) {
      totals[thread] = gather(result, lane);
    } else if (phase <= lane_bits) {
      const int half = 1 << (lane_bits - phase);
      if (lane < half)
        totals[thread] =
            op.combine(totals[thread], totals[thread + (contiguous ? half : half * per_block)]);
    } else if (lane == 0 && to != nullptr) {
      to[result] = totals[thread];
    } else if (lane == 0) {
      op.store(result, totals[thread]);
    }
  }

  Op op;
  Stage stage;
  Index parts;
  Index results;
  int lane_bits;
  /// Totals of an earlier pass, or for a later one, in place of the op's own loads or stores.
  Ptr<const Total> from;
  Ptr<Total> to;
};

struct FoldShape {
  int lane_bits;
  Index parts;
};

/// Rows are cut into parts, for a second pass, only where the GPU would otherwise be idle.
inline FoldShape shape_of_fold(const Stage& stage, bool may_cut) {
  constexpr Index kRowsPerLane = 8;
  constexpr Index kWarp = 32;
  constexpr Index kThreads = 1 << 18;
  const auto power = [](Index n) { return std::bit_ceil<std::uint64_t>(std::max<Index>(n, 1)); };
  const std::uint64_t lanes = std::min(kBlock / power(std::min(stage.columns, kWarp)),
                                       power(ceil_div(stage.rows, kRowsPerLane)));
  const Index threads = stage.outer * stage.columns * static_cast<Index>(lanes);
  const Index parts =
      std::min(stage.rows / (kRowsPerLane * static_cast<Index>(lanes)), kThreads / threads);
  return {std::countr_zero(lanes), may_cut ? std::max<Index>(parts, 1) : 1};
}

/// No stage's result is empty.
template <class Op>
void fold(const KernelContext& c, const Op& op, std::span<const Stage> stages) {
  using Total = typename Op::Total;
  Tensor from;
  const auto pass = [&](const Stage& stage, FoldShape shape, bool is_last) {
    const Index results = stage.outer * shape.parts * stage.columns;
    const Tensor to = c.allocate(u8, {is_last ? 0 : results * Index{sizeof(Total)}});
    for_blocks(c, ceil_div(results, kBlock >> shape.lane_bits),
               Folding<Op>{op, stage, shape.parts, results, shape.lane_bits, raw<const Total>(from),
                           raw<Total>(to)});
    from = to;
  };
  for (const Stage& stage : stages) {
    const bool is_last = &stage == &stages.back();
    const FoldShape shape = shape_of_fold(stage, true);
    pass(stage, shape, is_last && shape.parts == 1);
    const Stage rest{stage.outer, shape.parts, stage.columns};
    if (shape.parts > 1) pass(rest, shape_of_fold(rest, false), is_last);
  }
}

template <class Op>
void fold(const KernelContext& c, const Op& op, const Stage& stage) {
  fold(c, op, std::span(&stage, 1));
}

}  // namespace freshet::internal::cuda
