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
  Built(const Program& program, int parallel_iterations);

  freshet::Graph graph;
  freshet::Value x;
  freshet::Value training;
  freshet::Variables variables;
  freshet::Values fetches;
  freshet::Ops targets;
  MaskLog log;
};

}  // namespace random_programs
