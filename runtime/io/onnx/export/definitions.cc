// Primitives that ONNX or its runtimes lack, in terms of those that they have.
#include <freshet/scan.h>

#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"
#include "ops/defs/reduce/order.h"
#include "runtime/io/onnx/export/rules.h"

namespace freshet::internal::onnx::exporting {
namespace {

using Definition = std::function<Values(const Forward&)>;

Definition of_two(Value (*function)(const Value&, const Value&)) {
  return [function](const Forward& f) { return Values{function(f.inputs[0], f.inputs.back())}; };
}

/// The logarithm of the rounded sum, corrected for the rounding. Runtimes would simplify
/// `(1 + x) - 1`, were it not for the `abs`.
Value log1p_of(const Value& x, const Value& /*same*/) {
  const Value sum = 1 + x;
  const Value kept = abs(sum) - 1;
  return select(kept == 0 && sum > 0, x, select(kept == x, log(sum), log(sum) * (x / kept)));
}

Values select_bools(const Forward& f) {
  return {(f.inputs[0] && f.inputs[1]) || (!f.inputs[0] && f.inputs[2])};
}

Values unslice(const Forward& f) {
  Value x = f.inputs[0];
  const Intervals& ranges = f.get<Slice>().ranges;
  for (int axis = 0; axis < std::ssize(ranges); ++axis) {
    if (!ranges[axis].begin && !ranges[axis].end && ranges[axis].step == 1) continue;
    Sizes sizes = dims(x);
    sizes[axis] = dim(f.inputs[1], axis, i64);
    const Value places =
        apply_one(slice_record(), {range(x.graph(), sizes[axis], i64)}, Slice{{ranges[axis]}});
    x = scatter(zeros(x.graph(), sizes, x.dtype()), places, x, axis);
  }
  return {x};
}

/// With factors. The first of them is not used, whatever it is.
Values recurrence(const Forward& f) {
  const auto along = f.get<Recurrence>();
  Graph& graph = f.inputs[0].graph();
  const Value terms = move_axis(f.inputs[0], along.axis, 0);
  const Value length = dim(terms, 0, i64);
  const Value places = range(graph, length, i64);
  Sizes row = dims(terms);
  row.erase(row.begin());
  const auto step = [](const Values& state, const Values& rows) {
    const Value next = select(rows[2], rows[0], (rows[1] * state[0]) + rows[0]);
    return Scanned{{next}, {next}};
  };
  const Values sequences{terms, move_axis(f.inputs[1], along.axis, 0),
                         along.reverse ? places == length - 1 : places == 0};
  const Scanned all =
      scan(step, sequences, {zeros(graph, row, terms.dtype())}, {.reverse = along.reverse});
  return {move_axis(all.outputs[0], 0, along.axis)};
}

Value channel_sums(const Value& x) { return sum(x, axis_range(0, x.rank() - 1)); }

Values centered_sums_of(const Forward& f) {
  const Value a = f.inputs[0] - f.inputs[1];
  return {channel_sums(a), channel_sums(a * (f.inputs[2] - f.inputs[3]))};
}

std::map<std::string, Definition> definitions() {
  using V = const Value&;
  return {{"not_equal", of_two([](V a, V b) { return !(a == b); })},
          {"relu", of_two([](V a, V) { return maximum(a, 0); })},
          {"remainder", of_two([](V a, V b) { return a - (a / b * b); })},
          {"log1p", of_two(log1p_of)},
          {"chain", of_two([](V a, V b) { return select(a == 0, a, a * b); })},
          {"chain_divide", of_two([](V a, V b) { return select(a == 0, a, a / b); })},
          {"if_positive", of_two([](V a, V b) { return select(b > 0, a, 0); })},
          {"tanh_gradient", of_two([](V a, V b) { return chain(a, 1 - (b * b)); })},
          {"sigmoid_gradient", of_two([](V a, V b) { return chain(a, b * (1 - b)); })},
          {"shard_sums", of_two([](V a, V) { return broadcast_to(channel_sums(a), dims(a)); })},
          {"select", select_bools},
          {"unslice", unslice},
          {"recurrence", recurrence},
          {"centered_sums", centered_sums_of}};
}

}  // namespace

const Primitive* definition_of(const std::string& op) {
  static const auto records = [] {
    std::map<std::string, Primitive> all;
    for (const auto& [name, definition] : definitions())
      all[name] = {.name = name, .decompose = definition};
    return all;
  }();
  const auto found = records.find(op);
  return found != records.end() ? &found->second : nullptr;
}

}  // namespace freshet::internal::onnx::exporting
