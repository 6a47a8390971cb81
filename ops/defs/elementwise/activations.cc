// Activation functions, composed from the element-wise primitives.
#include "ops/defs/elementwise/activations.h"

#include <numbers>

#include "ops/defs/elementwise/elementwise.h"
#include "ops/defs/internal.h"
#include "ops/defs/registry.h"

namespace freshet {

using namespace internal;

namespace {

// (1 + tanh(u)) / 2 is sigmoid(2u). These are twice the terms of u = √(2 / π) (x + 0.044715 x³).
constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubic = kLinear * 0.044715;

/// The gate's value at `sign` times `x`. Every gate is 1 minus its own mirror image.
Value gate_at(Gate gate, const Value& x, double sign) {
  if (gate == Gate::sigmoid) return sigmoid(sign > 0 ? x : -x);
  if (gate == Gate::normal) return (erf(x * (sign / std::numbers::sqrt2)) * 0.5) + 0.5;
  return sigmoid(x * ((x * (x * (sign * kCubic))) + (sign * kLinear)));
}

/// It shares no node with the forward pass, which therefore keeps only its input.
Values gated_gradient(const Backward& b) {
  const auto gate = b.get<Gate>();
  const Value x = in_f32_if_half(b.inputs[0]);
  const Value closed = gate_at(gate, x, -1);
  const Value open = 1 - closed;
  Value slope = gate == Gate::normal
                    ? exp(x * (x * -0.5)) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2)
                    : open * closed;
  if (gate == Gate::cubic) slope = chain(slope, (x * (x * (3 * kCubic))) + kLinear);
  const Value& g = b.gradients[0];
  return {cast(chain(in_f32_if_half(g), open + (x * slope)), g.dtype())};
}

/// `x` times a gate that rises from 0 to 1.
const Primitive& gated_record() {
  static const Primitive record{
      .name = "gated",
      .attributes = Gate{},
      .decompose =
          [](const Forward& f) {
            const Value x = in_f32_if_half(f.inputs[0]);
            return Values{cast(x * gate_at(f.get<Gate>(), x, 1), f.inputs[0].dtype())};
          },
      .gradient = gated_gradient};
  return record;
}

}  // namespace

Value gelu(const Arg& x, Gelu form) {
  Check(x, "gelu").floats(x);
  return apply_one(gated_record(), {x}, form == Gelu::exact ? Gate::normal : Gate::cubic);
}

Value silu(const Arg& x) {
  Check(x, "silu").floats(x);
  return apply_one(gated_record(), {x}, Gate::sigmoid);
}

Value leaky_relu(const Arg& x, double slope) {
  Check(x, "leaky_relu").floats(x);
  return select(x > 0, x, x * slope);
}

Value elu(const Arg& x, double alpha) {
  Check(x, "elu").floats(x);
  return select(x > 0, x, cast(expm1(x) * alpha, x.dtype()));
}

Value softplus(const Arg& x) {
  Check(x, "softplus").floats(x);
  // Both pieces switch at one test, so that the gradient is right at 0 too.
  const Value positive = x >= 0;
  return select(positive, x, 0) + log1p(exp(select(positive, -x, x)));
}

Value hard_swish(const Arg& x) {
  Check(x, "hard_swish").floats(x);
  return x * ((clip(x, -3, 3) + 3) / 6);
}

Records internal::activation_records() { return {&gated_record()}; }

}  // namespace freshet
