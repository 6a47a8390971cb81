// A loop of scalar arithmetic, as a program over numbered cells.
#pragma once

#include <optional>

#include "ops/defs/elementwise/elementwise.h"

namespace freshet::internal {

struct ScalarLoop {
  struct Step {
    /// Without an op, it converts its first operand.
    std::optional<Elementwise> op;
    /// Of its last operand, and of its result.
    DType from;
    DType to;
    std::array<int, kMaxArity> operands;
    int result;
  };

  /// The kernel's inputs fill the first cells.
  int cells = 0;
  std::vector<Step> test{};
  /// A bool, or else an i64 count.
  int condition = 0;
  bool counted = false;
  /// It ends by updating the loop variables.
  std::vector<Step> body{};
  /// The kernel's outputs are the trip count, and then these.
  std::vector<int> results{};
};

}  // namespace freshet::internal
