// The op table: element-wise ops.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/defs/elementwise/elementwise.h"
#include "tests/ops/op_table.h"

namespace op_table {
namespace {

using fr::internal::Elementwise;
using V = const double*;
using Scalar = double (*)(V);

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

double truth(bool condition) { return condition ? 1 : 0; }

ref::Function mapped(Scalar function) {
  return [function](Ref x) { return ref::map(x, function); };
}

/// Rows for inputs of one shape, scalars, broadcast, empty, and large enough for several threads.
void each_shape(Table& t, const std::string& name, std::vector<Input> inputs, const Build& build,
                Scalar function) {
  const std::vector<std::pair<const char*, std::vector<ref::Index>>> variants{
      {"", {{2, 19}}},
      {"_scalar", {{}}},
      {"_broadcast", {{3, 1, 18}, {2, 1}, {18}, {}}},
      {"_broadcast_first", {{1}, {2, 3}, {2, 1}}},
      {"_empty", {{0, 3}, {1, 3}}},
      {"_large", {{701, 99}, {99}}}};
  for (const auto& [suffix, shapes] : variants) {
    for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i].shape = shapes[i % shapes.size()];
    t.add(name + suffix, inputs, build, mapped(function));
  }
}

template <class Op>
void unary(Table& t, const std::string& name, const Input& input, Op op, Scalar function) {
  const Build build = [op](In x) { return op(x[0]); };
  each_shape(t, name, {input}, build, function);
  t.add(name + "_extremes", {exactly({0, -0.0, 1, -1, 1e-3, -200, 800, -800, kInf, -kInf, kNan})},
        build, mapped(function));
  t.reject(name + "_of_bool", {flags({2})}, build, "bool");
}

using Binary = fr::Value (*)(const fr::Operand&, const fr::Operand&);

void binary(Table& t, const std::string& name, const std::vector<Input>& inputs, Binary op,
            Scalar function) {
  const Build build = [op](In x) { return op(x[0], x[1]); };
  each_shape(t, name, inputs, build, function);
  t.reject(name + "_shapes", {{{2, 3}, 0, 1, inputs[0].dtype}, {{4}, 0, 1, inputs[0].dtype}}, build,
           "cannot broadcast [2, 3] with [4]");
  if (inputs[0].dtype) return;
  t.add(name + "_extremes",
        {exactly({0, 1, 1, kNan, 2, kInf, -kInf}), exactly({0, 1, 0, 1, kNan, 2, kInf})}, build,
        mapped(function));
  t.reject(name + "_dtypes", {real({2}), integer({2}, 1, 5)}, build, "cast one of them");
}

void hidden(Table& t, const std::string& name, Elementwise op, const std::vector<Input>& inputs,
            Scalar function) {
  const Build build = [op](In x) {
    using fr::internal::elementwise;
    if (x.size() == 2) return elementwise(op, {x[0], x[1]});
    return x.size() == 4 ? elementwise(op, {x[0], x[1], x[2], x[3]})
                         : elementwise(op, {x[0], x[1], x[2], x[3], x[4], x[5]});
  };
  each_shape(t, name, inputs, build, function);
}

void add_unary_rows(Table& t) {
  const Input any = real({});
  const Input above_zero = positive({});
  unary(t, "negate", any, [](const fr::Value& x) { return -x; }, [](V v) { return -v[0]; });
  unary(t, "abs", any, fr::abs, [](V v) { return std::abs(v[0]); });
  unary(t, "sign", any, fr::sign,
        [](V v) { return std::isnan(v[0]) ? kNan : truth(v[0] > 0) - truth(v[0] < 0); });
  unary(t, "relu", any, fr::relu, [](V v) { return v[0] < 0 ? 0 : v[0]; });
  unary(
      t, "leaky_relu", any, [](const fr::Value& x) { return fr::leaky_relu(x, 0.25); },
      [](V v) { return v[0] < 0 ? v[0] / 4 : v[0]; });
  unary(t, "floor", any, fr::floor, [](V v) { return std::floor(v[0]); });
  unary(t, "square", any, fr::square, [](V v) { return v[0] * v[0]; });
  unary(t, "sqrt", above_zero, fr::sqrt, [](V v) { return std::sqrt(v[0]); });
  unary(t, "rsqrt", above_zero, fr::rsqrt, [](V v) { return 1 / std::sqrt(v[0]); });
  unary(t, "exp", any, fr::exp, [](V v) { return std::exp(v[0]); });
  unary(t, "log", above_zero, fr::log, [](V v) { return std::log(v[0]); });
  unary(t, "log1p", above_zero, fr::log1p, [](V v) { return std::log1p(v[0]); });
  unary(t, "sin", any, fr::sin, [](V v) { return std::sin(v[0]); });
  unary(t, "cos", any, fr::cos, [](V v) { return std::cos(v[0]); });
  unary(t, "tanh", any, fr::tanh, [](V v) { return std::tanh(v[0]); });
  unary(t, "erf", any, fr::erf,
        [](V v) { return static_cast<double>(1 - std::erfc(static_cast<long double>(v[0]))); });
  unary(t, "sigmoid", any, fr::sigmoid, [](V v) { return (1 + std::tanh(v[0] / 2)) / 2; });
  unary(t, "ceil", any, fr::ceil, [](V v) { return std::ceil(v[0]); });
  unary(t, "round", any, fr::round, [](V v) { return std::nearbyint(v[0]); });
  t.add(
      "round_halves", {exactly({0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.498046875})},
      [](In x) { return fr::round(x[0]); }, mapped([](V v) { return std::nearbyint(v[0]); }));
  unary(t, "expm1", any, fr::expm1, [](V v) { return std::expm1(v[0]); });
  t.add(
      "expm1_near_zero", {{{9}, -1e-2, 1e-2}}, [](In x) { return fr::expm1(x[0]); },
      mapped([](V v) { return std::expm1(v[0]); }));
  t.add(
      "erf_far_out", {{{500}, -6, 6}}, [](In x) { return fr::erf(x[0]); },
      mapped([](V v) { return std::erf(v[0]); }));
  unary(
      t, "elu", any, [](const fr::Value& x) { return fr::elu(x, 0.5); },
      [](V v) { return v[0] > 0 ? v[0] : std::expm1(v[0]) / 2; });
  unary(t, "silu", any, fr::silu, [](V v) { return v[0] * (1 + std::tanh(v[0] / 2)) / 2; });
  unary(
      t, "gelu", any, [](const fr::Value& x) { return fr::gelu(x); },
      [](V v) { return v[0] * std::erfc(-v[0] / std::sqrt(2)) / 2; });
  unary(
      t, "gelu_tanh", any, [](const fr::Value& x) { return fr::gelu(x, fr::Gelu::tanh); },
      [](V v) {
        return v[0] *
               (1 +
                std::tanh(std::sqrt(2 / std::acos(-1)) * (v[0] + (0.044715 * std::pow(v[0], 3))))) /
               2;
      });
  unary(t, "softplus", any, fr::softplus,
        [](V v) { return v[0] > 700 ? v[0] : std::log(1 + std::exp(v[0])); });
  unary(t, "hard_swish", {{}, -4, 4}, fr::hard_swish,
        [](V v) { return v[0] * std::clamp((v[0] / 6) + 0.5, 0.0, 1.0); });
  t.add(
      "is_nan", {exactly({0, kInf, kNan})}, [](In x) { return fr::is_nan(x[0]); },
      mapped([](V v) { return truth(std::isnan(v[0])); }));
  unary(t, "is_finite", any, fr::is_finite, [](V v) { return truth(std::isfinite(v[0])); });
  t.reject(
      "exp_of_integers", {integer({2}, 0, 3)}, [](In x) { return fr::exp(x[0]); },
      "it takes floats, not i32[2]");
}

void add_binary_rows(Table& t) {
  const std::vector<Input> any{real({}), real({})};
  const std::vector<Input> divisible{real({}), positive({})};
  binary(t, "add", any, fr::operator+, [](V v) { return v[0] + v[1]; });
  binary(t, "subtract", any, fr::operator-, [](V v) { return v[0] - v[1]; });
  binary(t, "multiply", any, fr::operator*, [](V v) { return v[0] * v[1]; });
  binary(t, "divide", divisible, fr::operator/, [](V v) { return v[0] / v[1]; });
  binary(t, "remainder", {{{}, 2.2, 2.8}, {{}, 1.5, 2}}, fr::operator%,
         [](V v) { return std::fmod(v[0], v[1]); });
  binary(t, "divide_no_nan", divisible, fr::divide_no_nan,
         [](V v) { return v[1] == 0 ? 0 : v[0] / v[1]; });
  binary(t, "pow", {positive({}), real({})}, fr::pow, [](V v) { return std::pow(v[0], v[1]); });
  binary(t, "atan2", {positive({}), real({})}, fr::atan2,
         [](V v) { return std::atan2(v[0], v[1]); });
  binary(t, "maximum", any, fr::maximum,
         [](V v) { return std::isunordered(v[0], v[1]) ? kNan : std::fmax(v[0], v[1]); });
  binary(t, "minimum", any, fr::minimum,
         [](V v) { return std::isunordered(v[0], v[1]) ? kNan : std::fmin(v[0], v[1]); });
  binary(t, "less", any, fr::operator<, [](V v) { return truth(v[0] < v[1]); });
  binary(t, "less_equal", any, fr::operator<=, [](V v) { return truth(v[0] <= v[1]); });
  binary(t, "greater", any, fr::operator>, [](V v) { return truth(v[0] > v[1]); });
  binary(t, "greater_equal", any, fr::operator>=, [](V v) { return truth(v[0] >= v[1]); });
  binary(t, "equal", any, fr::operator==, [](V v) { return truth(v[0] == v[1]); });
  binary(t, "not_equal", any, fr::operator!=, [](V v) { return truth(v[0] != v[1]); });
  binary(t, "and", {flags({}), flags({})}, fr::operator&&, [](V v) { return v[0] * v[1]; });
  binary(t, "or", {flags({}), flags({})}, fr::operator||,
         [](V v) { return std::fmax(v[0], v[1]); });
  each_shape(t, "not", {flags({})}, [](In x) { return !x[0]; }, [](V v) { return 1 - v[0]; });
  each_shape(
      t, "select", {flags({}), real({}), real({})},
      [](In x) { return fr::select(x[0], x[1], x[2]); },
      [](V v) { return v[0] != 0 ? v[1] : v[2]; });
  each_shape(
      t, "clip", {real({})}, [](In x) { return fr::clip(x[0], -1, 0.5); },
      [](V v) { return std::fmin(std::fmax(v[0], -1), 0.5); });
  t.reject(
      "select_by_float", {real({2})}, [](In x) { return fr::select(x[0], x[0], 0); },
      "it takes a bool");
  t.reject("and_of_floats", {real({2})}, [](In x) { return x[0] && x[0]; }, "it takes a bool");
}

void add_integer_rows(Table& t) {
  for (const fr::DType dtype : {fr::i32, fr::i64, fr::u8}) {
    const std::string suffix(to_string(dtype));
    const std::vector<Input> inputs{integer({}, dtype == fr::u8 ? 0 : -9, 10, dtype),
                                    integer({}, 1, 5, dtype)};
    each_shape(
        t, "arithmetic_" + suffix, inputs,
        [](In x) {
          return (x[0] * x[1]) + (x[0] / x[1]) + fr::maximum(x[0] % x[1], 1) - 1 + fr::abs(x[0]);
        },
        [](V v) {
          return (v[0] * v[1]) + std::trunc(v[0] / v[1]) + std::fmax(std::fmod(v[0], v[1]), 1) - 1 +
                 std::abs(v[0]);
        });
    each_shape(
        t, "compare_" + suffix, inputs, [](In x) { return x[0] <= x[1]; },
        [](V v) { return truth(v[0] <= v[1]); });
    t.reject(
        "divide_by_zero_" + suffix, {integer({3}, 1, 5, dtype)}, [](In x) { return x[0] / 0; },
        "integer division by zero");
  }
  t.add(
      "lowest_by_minus_one", {integer({2}, -2147483648.0, -2147483647.0)},
      [](In x) { return x[0] / -1; }, [](Ref x) { return x[0]; });
  t.reject(
      "bytes_over_a_float", {integer({2}, 0, 255, fr::u8)}, [](In x) { return x[0] / 255.0; },
      "would round toward zero");
  t.reject(
      "integers_times_fraction", {integer({2}, 0, 3)}, [](In x) { return x[0] * 0.5; },
      "0.5 is not a value of i32");
  each_shape(
      t, "cast_to_f64", {real({})},
      [](In x) { return fr::cast(fr::cast(x[0], fr::f64), x[0].dtype()); },
      [](V v) { return v[0]; });
  each_shape(
      t, "cast_to_i32", {{{}, -90, 90}}, [](In x) { return fr::cast(x[0], fr::i32); },
      [](V v) { return std::trunc(v[0]); });
  t.add(
      "cast_saturates", {exactly({-3, 0.9, 300, kInf, kNan})},
      [](In x) { return fr::cast(x[0], fr::u8); },
      [](Ref) { return ref::Array{{5}, {0, 0, 255, 255, 0}}; });
}

void add_hidden_rows(Table& t) {
  const Input any = real({});
  const Input above_zero = positive({});
  hidden(t, "chain", Elementwise::chain, {any, any}, [](V v) { return v[0] * v[1]; });
  hidden(t, "chain_divide", Elementwise::chain_divide, {any, above_zero},
         [](V v) { return v[0] / v[1]; });
  hidden(t, "if_positive", Elementwise::if_positive, {any, any},
         [](V v) { return v[0] * truth(v[1] > 0); });
  hidden(t, "tanh_gradient", Elementwise::tanh_gradient, {any, {{}, -0.9, 0.9}},
         [](V v) { return v[0] / std::pow(std::cosh(std::atanh(v[1])), 2); });
  hidden(t, "sigmoid_gradient", Elementwise::sigmoid_gradient, {any, any},
         [](V v) { return v[0] * (v[1] - (v[1] * v[1])); });
  t.add(
      "custom_gradient", {real({3})},
      [](In x) {
        return fr::custom_gradient({fr::stop_gradient(fr::sin(x[0]))}, x,
                                   [](const fr::Backward& b) {
                                     return fr::Values{b.gradients[0] * fr::cos(b.inputs[0])};
                                   })[0];
      },
      mapped([](V v) { return std::sin(v[0]); }));
}

}  // namespace

void add_elementwise_rows(Table& t) {
  add_unary_rows(t);
  add_binary_rows(t);
  add_integer_rows(t);
  add_hidden_rows(t);
}

}  // namespace op_table
