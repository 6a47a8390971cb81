// Loops, branches and control edges.
#pragma once

#include <freshet/value.h>

#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace freshet {

struct LoopOptions {
  /// How many iterations may be under way at once. Results do not depend on it.
  int parallel_iterations = 8;
  /// Declares loop variables that change shape: one entry each, with -1 for the sizes that change,
  /// or `std::nullopt` for a variable that keeps its shape.
  std::vector<std::optional<Shape>> shapes{};
  /// Wraps the body in `recompute`.
  bool recompute = false;
};

/// An op that is done when all of `ops` are.
Op group(const Ops& ops, Site site = {});
/// `value`, once `ops` have run.
Value with_dependencies(const Ops& ops, const Arg& value);
/// `value` itself, under the current device and control dependencies.
Value identity(const Arg& value);
/// `value`, treated as a constant by gradients.
Value stop_gradient(const Arg& value);

namespace internal {

/// What the function of a frame returned, and what the frame gives back.
struct Results {
  Values values{};
  Op op{};
};
using FrameFunction = std::function<Results()>;

Values while_loop(const std::function<Value(const Values&)>& test,
                  const std::function<Values(const Values&)>& body, const Values& initial,
                  const LoopOptions& options);
Results cond(const Value& predicate, const FrameFunction& if_true, const FrameFunction& if_false);
Results recompute(Graph& graph, const FrameFunction& block);
/// The graph of the first value; an error that names `user` if there is none.
Graph& first_graph(const Values& values, std::string_view user);

inline Results flatten(const Value& value) { return {.values = {value}}; }
inline Results flatten(const Variable& variable) { return {.values = {Value(variable)}}; }
inline Results flatten(const Values& values) { return {.values = values}; }
inline Results flatten(const Op& op) { return {.op = op}; }
template <class... T>
Results flatten(const std::tuple<T...>& tuple) {
  static_assert((std::is_convertible_v<T, Value> && ...),
                "a tuple of state or results must hold Values; for a number, use Graph::constant");
  return std::apply([](const T&... item) { return Results{.values = Values{Value(item)...}}; },
                    tuple);
}

template <class T>
  requires std::is_arithmetic_v<T>
Results flatten(T /*number*/) {
  static_assert(
      sizeof(T) == 0,
      "a loop's state or a branch's result cannot be a plain number; use Graph::constant");
  return {};
}

template <class F>
FrameFunction flattened(F& function) {
  return [&function] {
    if constexpr (std::is_void_v<std::invoke_result_t<F&>>) {
      function();
      return Results{};
    } else {
      return flatten(function());
    }
  };
}

/// Gives results the form of `Form`: a Value, a vector or tuple of them, or an Op.
template <class Form>
auto unflatten(const Results& results) {
  if constexpr (std::is_void_v<Form> || std::is_same_v<Form, Op>) {
    return results.op;
  } else if constexpr (std::is_same_v<Form, Values>) {
    return results.values;
  } else if constexpr (std::is_convertible_v<Form, Value>) {
    return results.values.front();
  } else {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return std::tuple{results.values[I]...};
    }(std::make_index_sequence<std::tuple_size_v<Form>>());
  }
}

template <class Form, class F>
auto call_with(F& function, const Values& values) {
  const auto state = unflatten<Form>({.values = values});
  if constexpr (std::is_same_v<Form, Values> || std::is_convertible_v<Form, Value>) {
    return function(state);
  } else {
    return std::apply(function, state);
  }
}

}  // namespace internal

/// Runs `body` while `test` holds, and gives the last state. The state is a Value, a vector of
/// them, or a tuple, which the functions take as separate arguments. Each function is called once,
/// now.
template <class Test, class Body, class State>
auto while_loop(Test&& test, Body&& body, const State& initial, const LoopOptions& options = {},
                Site /*site*/ = {}) {
  return internal::unflatten<State>(
      {.values = internal::while_loop(
           [&](const Values& state) -> Value { return internal::call_with<State>(test, state); },
           [&](const Values& state) {
             return internal::flatten(internal::call_with<State>(body, state)).values;
           },
           internal::flatten(initial).values, options)});
}

/// Runs one of two branches. They return a Value, a vector or tuple of them, an Op or nothing;
/// for the last two the result is an Op.
template <class IfTrue, class IfFalse>
auto cond(const Arg& predicate, IfTrue&& if_true, IfFalse&& if_false) {
  return internal::unflatten<std::decay_t<std::invoke_result_t<IfTrue&>>>(
      internal::cond(predicate, internal::flattened(if_true), internal::flattened(if_false)));
}

/// `block(inputs)`, where `inputs` is as a loop's state; it may use other values too. Gradients
/// compute the block's inner values again instead of keeping them, with the same variable
/// snapshots and random bits. Its writes happen once.
template <class Block, class Inputs>
auto recompute(Block&& block, const Inputs& inputs, Site /*site*/ = {}) {
  const Values values = internal::flatten(inputs).values;
  auto call = [&] { return internal::call_with<Inputs>(block, values); };
  return internal::unflatten<decltype(call())>(
      internal::recompute(internal::first_graph(values, "recompute"), internal::flattened(call)));
}

}  // namespace freshet
