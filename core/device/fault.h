// How a GPU kernel, which cannot throw, reports an error.
#pragma once

#include <array>
#include <cstdint>

namespace freshet::internal {

struct Node;

/// What the first failing GPU kernel writes. It starts as zeros.
struct Fault {
  int raised;
  const Node* node;
  /// A message and the numbers that go in it.
  const char* pattern;
  std::array<std::int64_t, 3> numbers;
};

}  // namespace freshet::internal
