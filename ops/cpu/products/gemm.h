// The f32 matrix product under products and convolutions: rows of A, wherever they lie, times a B
// that has been packed into panels.
#pragma once

#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {

/// Where a window's tap lies in the source, from an output position times the stride.
struct Tap {
  std::int64_t y;
  std::int64_t x;
  /// Which of the filter's taps it is.
  std::int64_t index;
};

/// A matrix with a row for each position in a batch of grids. That row is the channels of the
/// source's pixel under each tap in turn, with zeros for a tap outside the source.
struct Patches {
  /// A plain matrix.
  static Patches of_matrix(std::int64_t rows, std::int64_t columns) {
    return {1, {1, rows}, {1, rows}, {1, 1}, columns, {{0, 0, 0}}, true};
  }

  std::int64_t batch;
  Size2 grid;
  Size2 source;
  Size2 stride;
  std::int64_t channels;
  std::vector<Tap> taps;
  /// Whether the rows are simply the source's pixels, and those of the product are evenly spaced.
  bool is_matrix = false;

  std::int64_t rows() const { return batch * grid.height * grid.width; }
  std::int64_t depth() const { return std::ssize(taps) * channels; }
};

/// Where the product's row for each position of the grids starts.
struct Targets {
  std::int64_t image;
  std::int64_t y;
  std::int64_t x;
  std::int64_t offset = 0;
};

/// A stack of `taps` matrices of `depth` rows, each dense and perhaps transposed.
struct Weights {
  std::int64_t taps;
  std::int64_t depth;
  std::int64_t columns;
  bool transposed;
};

/// A product for one thread, whose operands are used where they are.
struct DenseProduct {
  struct Left {
    const float* data;
    std::int64_t row_pitch;
    std::int64_t step;  // along the depth
  };
  /// It is read in whole vectors, so up to 15 elements past a row's end.
  struct Right {
    const float* data;
    std::int64_t step;  // along the depth
    std::int64_t panel_pitch;
  };

  Left left;
  Right right;
  float* out;
  std::int64_t out_pitch;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
  /// Whether it is added to what `out` holds.
  bool adds;
};

/// This machine's loops. Those that take a context share their work out among its threads.
struct Gemm {
  /// The rows that are multiplied together, and the columns of a panel.
  std::int64_t rows;
  std::int64_t panel;
  void (*multiply_dense)(const DenseProduct& product);
  /// Writes `packed_size` elements.
  void (*pack)(const KernelContext& c, const Weights& weights, const float* from, float* packed);
  /// patches × weights.
  void (*multiply)(const KernelContext& c, const Patches& patches, const float* source,
                   const Weights& weights, const float* packed, const Targets& targets, float* out);
  /// The transposed patches × a dense matrix of that many columns, into a dense matrix.
  void (*multiply_transposed)(const KernelContext& c, const Patches& patches, const float* source,
                              const float* right, std::int64_t columns, float* out);

  std::int64_t packed_size(const Weights& w) const {
    return (w.columns + panel - 1) / panel * panel * w.taps * w.depth;
  }
};
Gemm gemm();

}  // namespace freshet::internal::cpu
