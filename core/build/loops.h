// The loop that `while_loop` and `scan` are both made of.
#pragma once

#include <freshet/control_flow.h>

#include "core/ir/ir.h"

namespace freshet::internal {

struct LoopSpec {
  std::string_view what;
  /// Either a test or a count.
  std::function<Value(const Values&)> test{};
  Value count{};
  Values initial{};
  /// Lists of `count` items each.
  Values lists{};
  /// Whether lists, given and returned, are passed from the end.
  bool reversed = false;
  /// From the state and then one item of each list, to the next state and then any outputs.
  std::function<Values(const Values&)> body{};
  bool has_outputs = false;
  LoopOptions options{};
};

/// The last state, and then a list for each output.
Values build_loop(GraphState& graph, const LoopSpec& spec);

}  // namespace freshet::internal
