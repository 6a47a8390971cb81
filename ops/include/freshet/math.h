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
Value ceil(const Arg& x);
/// To the nearest whole number; halves go to the even one.
Value round(const Arg& x);
Value square(const Arg& x);
Value sqrt(const Arg& x);
Value rsqrt(const Arg& x);
Value exp(const Arg& x);
/// `exp(x) - 1`, accurate near 0.
Value expm1(const Arg& x);
Value log(const Arg& x);
Value log1p(const Arg& x);
Value sin(const Arg& x);
Value cos(const Arg& x);
/// The angle of the point (x, y), from −π to π.
Value atan2(const Operand& y, const Operand& x);
Value tanh(const Arg& x);
/// The error function.
Value erf(const Arg& x);
Value sigmoid(const Arg& x);
Value relu(const Arg& x);
/// `x` where it is positive, else `slope * x`.
Value leaky_relu(const Arg& x, double slope = 0.01);
/// `x` where it is positive, else `alpha * expm1(x)`.
Value elu(const Arg& x, double alpha = 1);
/// `x * sigmoid(x)`.
Value silu(const Arg& x);
enum class Gelu : std::uint8_t { exact, tanh };
/// `x` times the normal distribution function at `x`, or times GPT-2's approximation to that.
Value gelu(const Arg& x, Gelu form = Gelu::exact);
/// `log(1 + exp(x))`.
Value softplus(const Arg& x);
/// `x * clip(x + 3, 0, 6) / 6`.
Value hard_swish(const Arg& x);
Value is_finite(const Arg& x);
Value is_nan(const Arg& x);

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

/// That of bool, u8 or i8 values is an i64.
Value sum(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value mean(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value prod(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
/// The squared distances from the mean, over their number less `correction`; 1 makes it unbiased.
Value variance(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false,
               double correction = 0);
/// `log(sum(exp(x)))`, without overflow.
Value logsumexp(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
/// Equal extremes share the gradient evenly.
Value max(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value min(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value any(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
Value all(const Arg& x, const Axes& axes = {}, KeepDims keep_dims = false);
/// The i64 position of the first maximum, or of the first NaN.
Value argmax(const Arg& x, int axis = -1);
Value argmin(const Arg& x, int axis = -1);

/// Running sums and products, which include the element at each position. Dtypes are as for `sum`.
Value cumsum(const Arg& x, int axis = -1);
Value cumprod(const Arg& x, int axis = -1);

/// Equal elements keep their order, and NaN counts as the largest.
enum class Order : std::uint8_t { ascending, descending };
Value sort(const Arg& x, int axis = -1, Order order = Order::ascending);
/// The i64 positions that `sort` takes its elements from.
Value argsort(const Arg& x, int axis = -1, Order order = Order::ascending);
struct TopK {
  Value values;
  Value indices;
};
/// The `k` largest along an axis, largest first. It is an error if there are fewer.
TopK top_k(const Arg& x, std::int64_t k, int axis = -1);

Value softmax(const Arg& logits, int axis = -1);
Value log_softmax(const Arg& logits, int axis = -1);

struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
};
/// The product over the last two axes; the others broadcast. A vector is a row or column.
Value matmul(const Arg& a, const Arg& b, const MatmulOptions& options = {});
/// Sums of products in NumPy's notation, such as "bij,bjk->bik", "ii" or "...i,...i". Operands are
/// multiplied from left to right.
Value einsum(std::string_view equation, const Values& operands, Site site = {});

}  // namespace freshet
