// The attributes of matrix products and convolutions.
#pragma once

#include <freshet/spatial.h>

namespace freshet::internal {

/// Which input of a product is a gradient. As in `chain`, its zeros give zero whatever they meet,
/// so an example that was masked out cannot poison the others' sum.
enum class GradientIn : std::uint8_t { first, second, neither };
constexpr std::string_view names_of(GradientIn /*any*/) { return "first second neither"; }

struct Matmul {
  bool transpose_a = false;
  bool transpose_b = false;
  GradientIn gradient = GradientIn::neither;
  FRESHET_FIELDS(transpose_a, transpose_b, gradient)
};

/// A product with transposes around it, none of which moves a last axis.
struct StridedMatmul {
  Matmul product;
  /// Of the two operands, and of the result.
  std::array<std::vector<int>, 3> orders;
  FRESHET_FIELDS(product, orders)

  Shape permuted(std::size_t which, const Shape& shape) const {
    Shape result;
    for (const int axis : orders.at(which)) result.push_back(shape[axis]);
    return result;
  }
};

struct Convolving {
  ConvOptions options;
  GradientIn gradient = GradientIn::neither;
  FRESHET_FIELDS(options, gradient)
};

/// `matmul`.
Value multiply(const Value& a, const Value& b, const Matmul& how);

}  // namespace freshet::internal
