// The attributes of matrix products and convolutions.
#pragma once

#include <freshet/spatial.h>

namespace freshet::internal {

/// Which input of a product is a gradient. As in `chain`, its zeros give zero whatever they meet,
/// so an example that was masked out cannot poison the others' sum.
enum class GradientIn : std::int8_t { neither = -1, first, second };

struct Matmul {
  bool transpose_a = false;
  bool transpose_b = false;
  GradientIn gradient = GradientIn::neither;
};

struct Convolving {
  ConvOptions options;
  GradientIn gradient = GradientIn::neither;
};

/// `matmul`.
Value multiply(const Value& a, const Value& b, const Matmul& how);

}  // namespace freshet::internal
