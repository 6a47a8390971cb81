// Loops over the first axis of arrays.
#pragma once

#include <freshet/array.h>
#include <freshet/control_flow.h>

namespace freshet {

struct ScanOptions {
  /// The number of iterations; needed only if there are no inputs.
  std::optional<Size> length{};
  /// A bool scalar from the state that ends the loop early, before any iteration for which it
  /// holds. The outputs then have fewer rows. It does not go with `reverse`.
  std::function<Value(const Values& state)> until{};
  /// Whether to go from the last row to the first. Outputs stay in the inputs' order.
  bool reverse = false;
  /// The rest are as in LoopOptions.
  int parallel_iterations = 8;
  std::vector<std::optional<Shape>> shapes{};
  bool recompute = false;
};

/// From a body: the next state and this iteration's outputs.
/// From `scan`: the last state and the outputs, stacked along a new first axis.
struct Scanned {
  Values state{};
  Values outputs{};
};

/// Calls `body(state, rows)` with one row of each of `inputs` in turn. With no iterations, an
/// output size that only running the body could tell is 0.
Scanned scan(const std::function<Scanned(const Values&, const Values&)>& body, const Values& inputs,
             const Values& initial, const ScanOptions& options = {}, Site site = {});
/// Each `state = body(state, row)` in turn, stacked.
Value scan(const std::function<Value(const Value&, const Value&)>& body, const Arg& input,
           const Arg& initial, const ScanOptions& options = {});

/// `body(row)` for each row, stacked.
Value map_fn(const std::function<Value(const Value&)>& body, const Arg& input,
             const ScanOptions& options = {});
Values map_fn(const std::function<Values(const Values&)>& body, const Values& inputs,
              const ScanOptions& options = {}, Site site = {});

}  // namespace freshet
