// Element-wise ops, reductions and matrix products.
//
// Element-wise operands broadcast as in NumPy and must have one dtype; a number adopts it.
#pragma once

#include <freshet/value.h>

#include <concepts>
#include <initializer_list>
#include <optional>
#include <vector>

namespace freshet {

Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
/// Integers divide toward zero, as in C++; dividing one by zero is an error.
Value operator/(const Operand& a, const Operand& b);
/// The remainder of that division, with the sign of `a`.
Value operator%(const Operand& a, const Operand& b);
Value operator-(const Arg& x);
/// These make `a` name a new value. To change a Variable, use its `assign_add`.
Value& operator+=(Value& a, const Operand& b);
Value& operator-=(Value& a, const Operand& b);
Value& operator*=(Value& a, const Operand& b);
Value& operator/=(Value& a, const Operand& b);

Value operator<(const Operand& a, const Operand& b);
Value operator<=(const Operand& a, const Operand& b);
Value operator>(const Operand& a, const Operand& b);
Value operator>=(const Operand& a, const Operand& b);
Value operator==(const Operand& a, const Operand& b);
Value operator!=(const Operand& a, const Operand& b);
/// Both operands are always computed.
Value operator&&(const Operand& a, const Operand& b);
Value operator||(const Operand& a, const Operand& b);
Value operator!(const Arg& x);

/// `a` where `condition` holds, else `b`. The side not chosen gets a gradient of zero, which
/// element-wise ops pass back as zero even where their derivative is not finite.
Value select(const Arg& condition, const Operand& a, const Operand& b);
/// Floats round to nearest, or toward zero into an integer's range.
Value cast(const Arg& x, DType dtype);
/// `condition`, a bool. A run that computes it fails with `message` unless all of it is true.
Value assert_that(const Arg& condition, std::string_view message);

Value maximum(const Operand& a, const Operand& b);
Value minimum(const Operand& a, const Operand& b);
Value clip(const Arg& x, const Operand& low, const Operand& high);
Value pow(const Operand& base, const Operand& exponent);
/// `a / b`, or 0 where `b` is 0.
Value divide_no_nan(const Operand& a, const Operand& b);
Value abs(const Arg& x);
Value sign(const Arg& x);
Value floor(const Arg& x);
Value square(const Arg& x);
Value sqrt(const Arg& x);
Value rsqrt(const Arg& x);
Value exp(const Arg& x);
Value log(const Arg& x);
Value log1p(const Arg& x);
Value sin(const Arg& x);
Value cos(const Arg& x);
Value tanh(const Arg& x);
/// The error function.
Value erf(const Arg& x);
Value sigmoid(const Arg& x);
Value relu(const Arg& x);
/// `x` where it is positive, else `slope * x`.
Value leaky_relu(const Arg& x, double slope = 0.01);
Value is_finite(const Arg& x);

/// The axes of a reduction: all of them by default. Negative ones count from the end.
struct Axes {
  Axes() = default;
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Axes(T axis) : list(std::vector{static_cast<int>(axis)}) {}
  Axes(std::initializer_list<int> axes) : list(axes) {}
  Axes(std::vector<int> axes) : list(std::move(axes)) {}

  std::optional<std::vector<int>> list;
};

/// Whether reduced axes stay, with size 1. Only a bool will do, so that `sum(x, 1, 2)` is no call.
struct KeepDims {
  template <std::same_as<bool> T>
  KeepDims(T keep) : value(keep) {}

  bool value;
};

/// That of bool or u8 values is an i64.
Value sum(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value mean(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
/// Equal extremes share the gradient evenly.
Value max(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value min(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value any(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value all(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
/// The i64 position of the first maximum, or of the first NaN.
Value argmax(const Arg& x, int axis = -1);

Value softmax(const Arg& logits, int axis = -1);
Value log_softmax(const Arg& logits, int axis = -1);

struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
};
/// The product over the last two axes; the others broadcast. A vector is a row or column.
Value matmul(const Arg& a, const Arg& b, const MatmulOptions& options = {});

}  // namespace freshet
