// The inner loops of reductions over floats.
#pragma once

#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {

/// Folds the rows of a dense [rows, columns] array into one.
template <class T>
using FoldLoop = void (*)(const T* in, std::int64_t rows, std::int64_t columns, T* out);

template <class T>
struct ReduceLoops {
  std::array<FoldLoop<T>, 3> folds;  // by Fold
  /// `in` is a, a's center, b and b's center; `out` gets the two rows of sums.
  void (*centered_sums)(const std::array<const T*, 4>& in, std::int64_t rows, std::int64_t columns,
                        T* out);
  /// Of rows with `count` elements. `out` may be `in`.
  void (*softmax)(const T* in, std::int64_t rows, std::int64_t count, bool logarithm, T* out);
  void (*cross_entropy)(const T* in, std::int64_t rows, std::int64_t count,
                        const std::int64_t* labels, T* out);
};

/// Those for this CPU; the argument only selects the type.
ReduceLoops<float> reduce_loops(float);
ReduceLoops<double> reduce_loops(double);

/// Of f32, f64 or bf16.
bool all_finite(DType dtype, const void* elements, std::int64_t count);

/// Of rows' sums of absolute values.
struct Magnitudes {
  /// The least above zero, and the most, which is NaN if any is.
  float least;
  float most;
  bool has_zero;
};
Magnitudes magnitudes(const float* in, std::int64_t rows, std::int64_t columns);

}  // namespace freshet::internal::cpu
