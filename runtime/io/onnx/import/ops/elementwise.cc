// Element-wise ops. They work in any layout.
#include <cmath>

#include "core/tensor/elements.h"
#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

using X = const Value&;
using C = const Call&;

/// `Function` of the value, and of the call if it takes that. 16-bit floats are rounded once.
template <auto Function>
Terms unary(C c) {
  const Value x = in_f32_if_half(c[0].stored);
  Value y;
  if constexpr (std::is_invocable_v<decltype(Function), X, C>) {
    y = Function(x, c);
  } else {
    y = Function(x);
  }
  return c[0].with(y.dtype() == boolean || y.dtype() == c[0].dtype() ? y : cast(y, c[0].dtype()));
}

/// For those that are one op already.
template <Value (*Function)(const Arg&)>
Terms same(C c) {
  return c[0].with(Function(c[0].stored));
}

/// Folds any number of inputs.
template <auto Function>
Terms binary(C c) {
  return combined(c.all(), [](const Values& all) {
    Value result = all[0];
    for (const Value& next : std::span(all).subspan(1)) result = Function(result, next);
    return result;
  });
}
template <Value (*Function)(const Operand&, const Operand&)>
Terms arithmetic(C c) {
  return binary<Function>(c);
}

/// Under mixed precision, a product's bias is narrowed as a dense layer's is.
Terms added(C c) {
  Terms terms = c.all();
  require(terms.size() == 2, "it takes two inputs");
  for (const std::size_t i : {0, 1}) {
    const Call* product = terms[1 - i].origin;
    if (terms[i].weight != nullptr && product != nullptr && product->operation.op == "MatMul")
      terms[i].stored = narrowed(terms[i].stored);
  }
  return combined(terms, [](const Values& both) { return both[0] + both[1]; });
}

Terms power(C c) {
  const std::optional<Tensor> known = c.facts().tensor(c[1].stored);
  const double exponent = known && known->size() == 1 ? known->item<double>() : NAN;
  return combined({c[0], c[1]}, [&](const Values& v) {
    if (exponent == 2) return v[0] * v[0];
    if (exponent == 3) return v[0] * v[0] * v[0];
    const DType dtype = is_float(v[0].dtype()) ? v[0].dtype() : f64;
    return cast(pow(cast(v[0], dtype), cast(v[1], dtype)), v[0].dtype());
  });
}

Terms modulo(C c) {
  return combined({c[0], c[1]}, [&](const Values& v) {
    Value rest = v[0] % v[1];
    if (c.flag("fmod")) return rest;
    return select(rest == 0, sign(v[1]) * 0, select((rest < 0) != (v[1] < 0), rest + v[1], rest));
  });
}

Terms clipped(C c) {
  Value x = c[0].stored;
  for (const std::size_t input : {1, 2}) {
    const auto* old = c.find<double>(input == 1 ? "min" : "max");
    if (old == nullptr && !c.has(input)) continue;
    const Operand bound = old != nullptr ? Operand(*old) : reshape(c.setting(input), {});
    x = input == 1 ? maximum(x, bound) : minimum(x, bound);
  }
  return c[0].with(x);
}

Terms cast_to(const Term& x, DType dtype) {
  return x.dtype() == dtype ? x : x.with(cast(x.stored, dtype));
}

Terms dropout(C c) {
  const Term& x = c[0];
  nn::Training training = false;
  if (c.importer.training) {
    training = *c.importer.training;
  } else if (const std::optional<Tensor> mode = c.has(2) ? c.known(2) : Tensor(false)) {
    training = mode->item<bool>();
  } else {
    training = reshape(c.plain(2), {});
  }
  const Value rate = c.has(1) ? cast(reshape(c.setting(1), {}), f32)
                              : c.graph().constant(static_cast<float>(c.real("ratio", 0.5)));
  const std::optional<Tensor> known = c.facts().tensor(rate);
  const auto* mode = std::get_if<Value>(&training);
  if ((mode == nullptr && !std::get<bool>(training)) || (known && known->item<double>() == 0))
    return {x, x.with(cast(ones_like(x.stored), boolean))};
  if (known && !c.gives(1)) return x.with(nn::dropout(x.stored, known->item<double>(), training));
  const Value share = mode != nullptr ? select(*mode, rate, 0) : rate;
  const Value kept = random_uniform(c.graph(), dims(x.stored)) >= share;
  return {x.with(select(kept, x.stored / cast(1 - share, x.dtype()), 0)), x.with(kept)};
}

Value hard_sigmoid(X x, C c) {
  return clip((x * c.real("alpha", 0.2)) + c.real("beta", 0.5), 0, 1);
}
Value gelu_of(X x, C c) {
  return gelu(x, c.choice("approximate", {"none", "tanh"}) == "none" ? Gelu::exact : Gelu::tanh);
}
Value swish(X x, C c) {
  const double alpha = c.real("alpha", 1);
  return alpha == 1 ? silu(x) : x * sigmoid(x * alpha);
}
template <Value (*Gate)(X, C)>
Terms gated(C c) {
  return combined({c[0], c[1]}, [&](const Values& v) {
    return cast(Gate(in_f32_if_half(v[0]), c) * in_f32_if_half(v[1]), v[0].dtype());
  });
}
Value other_side(X x) { return sqrt((1 - x) * (1 + x)); }
Value asinh(X x) {
  const Value wide = cast(x, f64);
  const Value size = select(wide < 0, -wide, wide);
  const Value y = log1p(size + (size * (size / (1 + sqrt((size * size) + 1)))));
  return select(is_finite(wide), select(wide < 0, -y, y), wide);
}
Value is_infinite(X x, C c) {
  return (x == (c.flag("detect_positive", true) ? INFINITY : NAN)) ||
         (x == (c.flag("detect_negative", true) ? -INFINITY : NAN));
}

constexpr std::string_view kCasting = "to saturate round_mode";

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"Abs", "", same<abs>},
    {"Acos", "", unary<[](X x) { return atan2(other_side(x), x); }>},
    {"Acosh", "", unary<[](X x) { return log1p((x - 1) + (sqrt(x - 1) * sqrt(x + 1))); }>},
    {"Add", "", added},
    {"And", "", arithmetic<(operator&&)>},
    {"Asin", "", unary<[](X x) { return atan2(x, other_side(x)); }>},
    {"Asinh", "", unary<asinh>},
    {"Atan", "", unary<[](X x) { return atan2(x, 1); }>},
    {"Atanh", "", unary<[](X x) { return (log1p(x) - log1p(-x)) * 0.5; }>},
    {"Cast", kCasting, [](C c) { return cast_to(c[0], dtype_from(c.integer("to"))); }},
    {"CastLike", kCasting, [](C c) { return cast_to(c[0], c.like(1).dtype()); }},
    {"Ceil", "", same<ceil>},
    {"Celu", "alpha", unary<[](X x, C c) { return elu(x / c.real("alpha", 1)) * c.real("alpha", 1); }>},
    {"Clip", "min max", clipped},
    {"Cos", "", same<cos>},
    {"Cosh", "", unary<[](X x) { return (exp(x) + exp(-x)) * 0.5; }>},
    {"Div", "", arithmetic<(operator/)>},
    {"Dropout", "ratio seed", dropout},
    {"Elu", "alpha", unary<[](X x, C c) { return elu(x, c.real("alpha", 1)); }>},
    {"Equal", "", arithmetic<(operator==)>},
    {"Erf", "", same<erf>},
    {"Exp", "", same<exp>},
    {"Expm1", "", same<expm1>},
    {"Floor", "", same<floor>},
    {"GeGLU", "approximate", gated<gelu_of>},
    {"Gelu", "approximate", unary<gelu_of>},
    {"Greater", "", arithmetic<(operator>)>},
    {"GreaterOrEqual", "", arithmetic<(operator>=)>},
    {"HardSigmoid", "alpha beta", unary<hard_sigmoid>},
    {"HardSwish", "", unary<hard_swish>},
    {"IsInf", "detect_negative detect_positive", unary<is_infinite>},
    {"IsNaN", "", same<is_nan>},
    {"LeakyRelu", "alpha", unary<[](X x, C c) { return leaky_relu(x, c.real("alpha", 0.01)); }>},
    {"Less", "", arithmetic<(operator<)>},
    {"LessOrEqual", "", arithmetic<(operator<=)>},
    {"Log", "", same<log>},
    {"Log1p", "", same<log1p>},
    {"Max", "", arithmetic<maximum>},
    {"Mean", "", [](C c) -> Terms { const Term sum = arithmetic<(operator+)>(c)[0]; return sum.with(sum.stored / c.inputs.size()); }},
    {"Min", "", arithmetic<minimum>},
    {"Mish", "", unary<[](X x) { return x * tanh(softplus(x)); }>},
    {"Mod", "fmod", modulo},
    {"Mul", "", arithmetic<(operator*)>},
    {"Neg", "", same<(operator-)>},
    {"Not", "", same<(operator!)>},
    {"Or", "", arithmetic<(operator||)>},
    {"PRelu", "", binary<[](X x, X slope) { return select(x > 0, x, x * slope); }>},
    {"Pow", "", power},
    {"Reciprocal", "", unary<[](X x) { return 1 / x; }>},
    {"Relu", "", same<relu>},
    {"Round", "", same<round>},
    {"Selu", "alpha gamma", unary<[](X x, C c) { return elu(x, c.real("alpha", 1.6732632423543772)) * c.real("gamma", 1.0507009873554805); }>},
    {"Shrink", "bias lambd", unary<[](X x, C c) { return select(abs(x) > c.real("lambd", 0.5), x - (sign(x) * c.real("bias", 0)), 0); }>},
    {"Sigmoid", "", same<sigmoid>},
    {"Sign", "", same<sign>},
    {"Sin", "", same<sin>},
    {"Sinh", "", unary<[](X x) { return (expm1(x) - expm1(-x)) * 0.5; }>},
    {"Softplus", "", unary<softplus>},
    {"Softsign", "", unary<[](X x) { return x / (1 + abs(x)); }>},
    {"Sqrt", "", same<sqrt>},
    {"Sub", "", arithmetic<(operator-)>},
    {"Sum", "", arithmetic<(operator+)>},
    {"SwiGLU", "alpha", gated<swish>},
    {"Swish", "alpha", unary<swish>},
    {"Tan", "", unary<[](X x) { return sin(x) / cos(x); }>},
    {"Tanh", "", same<tanh>},
    {"ThresholdedRelu", "alpha", unary<[](X x, C c) { return select(x > c.real("alpha", 1), x, 0); }>},
    {"Where", "", [](C c) -> Terms { return combined({c[0], c[1], c[2]}, [](const Values& v) { return select(v[0], v[1], v[2]); }); }},
    {"Xor", "", arithmetic<(operator!=)>},
});
// clang-format on

}  // namespace

Translators elementwise_ops() { return kOps; }

}  // namespace freshet::internal::onnx
