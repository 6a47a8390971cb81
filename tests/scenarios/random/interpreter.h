// Runs a random program one statement at a time, as the documented rules say it behaves.
#pragma once

#include <map>

#include "tests/scenarios/random/program.h"

namespace random_programs {

/// Wider than the library's doubles, so that finite differences are exact enough to judge it.
using Real = long double;
/// A norm's variables use the first row.
using Array = std::array<Real, kSize>;
using State = std::array<Array, kVariables>;
/// By dropout node and iteration; see `next_path`.
using Masks = std::map<std::pair<int, std::int64_t>, Array>;

/// Numbers an iteration of nested loops: `path` is that of the enclosing ones, or 0.
template <class T>
T next_path(const T& path, const T& iteration) {
  return (path * 8) + iteration + 1;
}

struct Inputs {
  Array x;
  bool training;
  State variables;
  Masks masks;
};

struct Outcome {
  std::vector<Array> fetches;
  State variables;
  std::size_t masks_used = 0;
  /// What each read gave, and each test, in order.
  std::vector<Array> reads;
  std::vector<bool> decisions;
};

Outcome interpret(const Program& program, const Inputs& inputs);

/// The first fetch once the input and every read have moved by `step` times a direction. Reads and
/// tests otherwise give what they gave in `base`, since no gradient passes through those.
Array perturbed(const Program& program, const Inputs& inputs, const Outcome& base,
                const Inputs& direction, Real step);

}  // namespace random_programs
