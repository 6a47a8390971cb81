// A random program as a graph, built through the public API alone.
#pragma once

#include <freshet/freshet.h>

#include <mutex>

#include "tests/scenarios/random/interpreter.h"

namespace random_programs {

/// Where a run reports its dropout masks, which the interpreter has no other way to know.
struct MaskLog {
  std::mutex mutex;
  Masks masks;
  std::size_t reports = 0;
};

struct Built {
  /// Without `reports`, its graph has no op of its own, and `log` stays empty.
  Built(const Program& program, int parallel_iterations, bool reports = true);

  freshet::Graph graph;
  freshet::Value x;
  freshet::Value training;
  freshet::Variables variables;
  freshet::Values fetches;
  freshet::Ops targets;
  MaskLog log;
  bool reports;
};

}  // namespace random_programs
