// The matrix product under products and convolutions: rows of A, wherever they lie, times a B that
// has been packed into panels.
//
// The loops work on words of 32 bits. A word is an f32 or, where the processor multiplies those, a
// pair of bf16 that are neighbours along the depth. Elsewhere a bf16 matrix is still packed in
// pairs, which the loop takes apart: a thin product's time is that of reading it. Sums are in f32
// either way.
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
  /// The taps come in runs of this many that are neighbours, in the source and in the filter.
  std::int64_t run = 1;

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
  /// Of a matrix or a filter, for a product in that dtype.
  static Weights of(const Shape& shape, bool transposed, DType dtype);

  std::int64_t taps;
  std::int64_t depth;
  std::int64_t columns;
  bool transposed;
  /// Whether they are packed as pairs.
  bool is_paired = false;

  std::int64_t words() const { return is_paired ? depth / 2 : depth; }
  /// Whether what they multiply is in pairs too.
  bool takes_pairs() const;
  Type packed_type() const;
};

/// Extras, as found in a kernel's context.
struct Epilogue {
  Epilogue(const KernelContext& c, const Extras& extras);

  /// Stores `count` columns from `first` on, of rows of sums that lie `pitch` apart and whose
  /// column 0 goes to the elements `at`.
  void (*finish)(const Epilogue&, const float* sums, std::int64_t pitch,
                 std::span<const std::int64_t> at, std::int64_t first, std::int64_t count);
  const float* offset;
  const float* scale;
  const float* shift;
  const void* residual;
  float low;
  float high;
  void* out;
  /// Of an element of each.
  std::int64_t residual_bytes;
  std::int64_t out_bytes;
  /// Whether `finish` would only copy.
  bool is_plain;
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
    /// If it is not null, as many panels that will be needed next.
    const float* next = nullptr;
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
  bool is_paired = false;
};

/// This machine's loops.
struct Gemm {
  /// The rows that are multiplied together, and the columns of a panel.
  std::int64_t rows;
  std::int64_t panel;
  /// Whether it multiplies pairs of bf16, and faster than as many f32.
  bool has_pairs;
  void (*multiply_dense)(const DenseProduct& product);
};
Gemm gemm();

// These share their work out among the context's threads. Operands are in f32 or bf16.

void pack(const KernelContext& c, const Weights& weights, const Tensor& from, float* packed);
void unpack(const Weights& weights, const Tensor& packed, const Tensor& to);
/// patches × weights. The source is in bf16 if they take pairs, and else in f32.
void multiply(const KernelContext& c, const Patches& patches, const void* source,
              const Weights& weights, const float* packed, const Targets& targets,
              const Epilogue& epilogue);
/// The transposed patches × a dense matrix of that many columns, into a dense matrix.
void multiply_transposed(const KernelContext& c, const Patches& patches, const Tensor& source,
                         const Tensor& right, std::int64_t columns, float* out);
/// The same two for each channel by itself, with weights of [taps, channels].
void multiply_depthwise(const KernelContext& c, const Patches& patches, const Tensor& source,
                        const float* weights, const Targets& targets, const Epilogue& epilogue);
void multiply_depthwise_transposed(const KernelContext& c, const Patches& patches,
                                   const Tensor& source, const Tensor& right, float* out);

}  // namespace freshet::internal::cpu
