// Element-wise ops, casts and random values.
#include <algorithm>
#include <numbers>

#include "ops/defs/array/random.h"
#include "ops/defs/elementwise/activations.h"
#include "ops/defs/reduce/folds.h"
#include "runtime/io/onnx/export/rules.h"

namespace freshet::internal::onnx::exporting {
namespace {

const std::map<std::string, std::string> kDirect{
    {"add", "Add"},         {"subtract", "Sub"},
    {"multiply", "Mul"},    {"divide", "Div"},
    {"negate", "Neg"},      {"maximum", "Max"},
    {"minimum", "Min"},     {"abs", "Abs"},
    {"sign", "Sign"},       {"relu", "Relu"},
    {"less", "Less"},       {"less_equal", "LessOrEqual"},
    {"greater", "Greater"}, {"greater_equal", "GreaterOrEqual"},
    {"equal", "Equal"},     {"logical_and", "And"},
    {"logical_or", "Or"},   {"logical_not", "Not"},
    {"floor", "Floor"},     {"pow", "Pow"},
    {"sqrt", "Sqrt"},       {"exp", "Exp"},
    {"log", "Log"},         {"sin", "Sin"},
    {"cos", "Cos"},         {"tanh", "Tanh"},
    {"erf", "Erf"},         {"sigmoid", "Sigmoid"}};

/// `op` of the inputs, which it takes as `wide`.
Terms mapped(const Use& u, const std::string& op, DType wide, AttributeMap attributes = {}) {
  auto [names, sizes, layout] = u.b.align(u.inputs);
  for (Name& name : names) name = u.b.cast(name, stored(u[0].dtype), wide);
  const Name y = u.b.op(op, names, std::move(attributes));
  const DType dtype = stored(u.node.types[0].dtype);
  return u.result(dtype == boolean ? y : u.b.cast(y, wide, dtype), sizes, layout);
}

Terms direct(const Use& u) {
  const std::string& name = u.node.primitive->name;
  const DType dtype = u[0].dtype;
  if (name == "relu" && !is_float(dtype)) return {};
  const bool orders_bools = dtype == boolean && name != "equal" && !name.starts_with("logical");
  if (orders_bools) return mapped(u, kDirect.at(name), i32);
  return mapped(u, kDirect.at(name), name == "erf" ? f32 : computable(dtype));
}

/// Runtimes trap at the lowest integer over -1.
Terms divide(const Use& u) {
  Builder& b = u.b;
  const DType dtype = u[0].dtype;
  const bool is_safe =
      (dtype != i32 && dtype != i64) ||
      (u[1].tensor && std::ranges::count(u[1].tensor->to_vector<double>(), -1) == 0);
  if (is_safe) return direct(u);
  const auto [x, sizes, layout] = b.align(u.inputs);
  const Name one = b.number(1, dtype);
  const Name sign = b.op("Where", {b.op("Equal", {x[1], b.number(-1, dtype)}), x[1], one});
  return u.result(b.op("Mul", {b.op("Div", {x[0], b.op("Mul", {x[1], sign})}), sign}), sizes,
                  layout);
}

Terms remainder(const Use& u) {
  return is_float(u[0].dtype) ? mapped(u, "Mod", stored(u[0].dtype), {{"fmod", 1}}) : Terms();
}

Terms select(const Use& u) {
  const DType dtype = stored(u[1].dtype);
  if (dtype == boolean) return {};
  const DType wide = computable(dtype);
  const auto [x, sizes, layout] = u.b.align(u.inputs);
  const Name y = u.b.op("Where", {x[0], u.b.cast(x[1], dtype, wide), u.b.cast(x[2], dtype, wide)});
  return u.result(u.b.cast(y, wide, dtype), sizes, layout);
}

Terms atan2(const Use& u) {
  Builder& b = u.b;
  auto [x, sizes, layout] = b.align(u.inputs);
  const DType dtype = stored(u[0].dtype);
  const auto number = [&](double value) { return b.number(value, dtype); };
  // -0 counts as negative.
  const auto side = [&](const Name& a) {
    return b.op("Less", {b.op("Add", {a, b.op("Div", {number(1), a})}), number(0)});
  };
  const auto unit = [&](const Name& a) { return b.op("Where", {side(a), number(-1), number(1)}); };
  // Two zeros or two infinities have no quotient.
  const Name is_diagonal = b.op("Equal", {b.op("Abs", {x[0]}), b.op("Abs", {x[1]})});
  const Name slope = b.op("Where", {is_diagonal, b.op("Mul", {b.op("Sign", {x[0]}), unit(x[1])}),
                                    b.op("Div", {x[0], x[1]})});
  const Name angle = b.cast(b.op("Atan", {b.cast(slope, dtype, f32)}), f32, dtype);
  const Name turned = b.op("Add", {angle, b.op("Mul", {unit(x[0]), number(std::numbers::pi)})});
  return u.result(b.op("Where", {side(x[1]), turned, angle}), sizes, layout);
}

/// ONNX leaves a float outside the integer's range undefined; Freshet takes the nearest, or 0.
Name saturated(Builder& b, const Name& x, DType from, DType to) {
  const auto [lowest, highest] = visit_integer(to, []<class T>(T) {
    return std::pair<Tensor, Tensor>{identity_of<T>(Fold::max), identity_of<T>(Fold::min)};
  });
  const DType wide = computable(to);
  const Name raised = b.op("Where", {b.op("IsNaN", {x}), b.number(0, from),
                                     b.op("Max", {x, b.constant(lowest.to(from))})});
  const Name is_over = b.op("GreaterOrEqual", {x, b.constant(highest.to(from))});
  return b.cast(b.op("Where", {is_over, b.constant(highest.to(wide)), b.cast(raised, from, wide)}),
                wide, to);
}

Terms cast(const Use& u) {
  Term x = u[0];
  const DType from = stored(x.dtype);
  const DType to = u.node.types[0].dtype;
  // Mixed precision is only for speed, but any other cast to 16 bits is there to round.
  const bool rounds = is_half(to) && u.node.marks.policy.cast == nullptr;
  x.dtype = to;
  if (from == stored(to) && !rounds) return {x};
  const Name name = u.b.as_is(x);
  if (is_float(from) && is_integer(to)) return u.result(saturated(u.b, name, from, to), x);
  const DType first = rounds ? to : stored(to);
  return u.result(u.b.cast(u.b.cast(name, from, first), first, stored(to)), x);
}

Terms gated(const Use& u) {
  const auto gate = u.get<Gate>();
  if (gate == Gate::sigmoid || u[0].dtype == f64) return {};
  return mapped(u, "Gelu", f32, {{"approximate", gate == Gate::cubic ? "tanh" : "none"}});
}

Terms random(const Use& u) {
  const auto& how = u.get<Distribution>();
  return u.result(u.b.emit(how.normal ? "RandomNormalLike" : "RandomUniformLike",
                           {u.b.full(u[1].sizes, 0, how.dtype)}, 1)[0],
                  u[1].sizes);
}

}  // namespace

Rules elementwise_rules() {
  Rules rules{{"divide", divide}, {"remainder", remainder},
              {"select", select}, {"atan2", atan2},
              {"cast", cast},     {"gated", gated},
              {"random", random}, {"assert_that", [](const Use& u) { return u.inputs; }}};
  for (const auto& [name, op] : kDirect) rules.emplace(name, direct);
  return rules;
}

}  // namespace freshet::internal::onnx::exporting
