// Loops over the first axis of arrays.
#include <freshet/scan.h>

#include "core/build/loops.h"
#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

/// `build_loop` for a counted loop that also ends once `until` holds, with `inputs` for its lists.
/// The number of iterations follows the state in the results.
Values build_until(GraphState& graph, const LoopSpec& counted, const Values& inputs,
                   const std::function<Value(const Values&)>& until) {
  LoopSpec spec = counted;
  spec.lists.clear();
  spec.initial.push_back(zeros_like(counted.count));
  if (!spec.options.shapes.empty()) spec.options.shapes.emplace_back();
  spec.test = [&](const Values& state) {
    const Value done = until({state.begin(), state.end() - 1});
    Check(done, "scan")(port_of(done).type() == Type{boolean},
                        "`until` must give a bool scalar, not {}; use all or any",
                        port_of(done).type());
    return !done && state.back() < counted.count;
  };
  spec.body = [&](Values state) {
    const Value position = state.back();
    state.pop_back();
    for (const Value& input : inputs) state.push_back(gather(input, position));
    Values next = counted.body(state);
    next.insert(next.begin() + std::ssize(counted.initial), position + 1);
    return next;
  };
  return build_loop(graph, spec);
}

}  // namespace

Scanned scan(const std::function<Scanned(const Values&, const Values&)>& body, const Values& inputs,
             const Values& initial, const ScanOptions& options, Site /*site*/) {
  const bool has_length_value = options.length && options.length->value.defined();
  Graph& graph = has_length_value ? options.length->value.graph()
                                  : first_graph(inputs.empty() ? initial : inputs, "scan");
  const Check check(graph_of(graph), "scan");
  check(options.length || !inputs.empty(), "with no inputs, it needs the `length` option");
  for (const Value& input : inputs) check(input.rank() > 0, "cannot loop over a scalar");
  check(!options.until || (!options.reverse && !initial.empty()),
        "`until` needs a state to test, and does not go with `reverse`");
  Value length = make_shape(graph, {options.length ? *options.length : dim(inputs[0], 0, i64)});
  const auto carried = std::ssize(initial);

  LoopSpec spec{.what = "scan",
                .count = count_along(length, {0}, i64),
                .initial = initial,
                .reversed = options.reverse,
                .has_outputs = true,
                .options = {options.parallel_iterations, options.shapes, options.recompute}};
  for (const Value& input : inputs) spec.lists.push_back(unstack_list(input, length));
  spec.body = [&](const Values& arguments) {
    const auto rows = arguments.begin() + carried;
    Scanned step = body({arguments.begin(), rows}, {rows, arguments.end()});
    check(step.state.size() == initial.size(), "the body returns a state of {} values, not {}",
          step.state.size(), initial.size());
    step.state.insert(step.state.end(), step.outputs.begin(), step.outputs.end());
    return step.state;
  };
  Values results;
  if (options.until) {
    // Stacking the lists again keeps the check of their lengths.
    Values checked;
    for (const Value& list : spec.lists) checked.push_back(stack_list(list, length));
    results = build_until(graph_of(graph), spec, checked, options.until);
    length = make_shape(graph, {results[carried]});
    results.erase(results.begin() + carried);
  } else {
    results = build_loop(graph_of(graph), spec);
  }
  Scanned scanned{{results.begin(), results.begin() + carried}};
  for (const Value& list : std::span(results).subspan(carried)) {
    scanned.outputs.push_back(stack_list(list, length));
  }
  return scanned;
}

Value scan(const std::function<Value(const Value&, const Value&)>& body, const Arg& input,
           const Arg& initial, const ScanOptions& options) {
  const auto step = [&](const Values& state, const Values& rows) {
    const Value next = body(state[0], rows[0]);
    return Scanned{{next}, {next}};
  };
  return scan(step, Values{input}, Values{initial}, options).outputs[0];
}

Values map_fn(const std::function<Values(const Values&)>& body, const Values& inputs,
              const ScanOptions& options, Site /*site*/) {
  const auto step = [&](const Values&, const Values& rows) { return Scanned{{}, body(rows)}; };
  return scan(step, inputs, Values{}, options).outputs;
}

Value map_fn(const std::function<Value(const Value&)>& body, const Arg& input,
             const ScanOptions& options) {
  return map_fn([&](const Values& rows) { return Values{body(rows[0])}; }, Values{input},
                options)[0];
}

}  // namespace freshet
