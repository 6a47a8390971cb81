// Rewriting a request's graph for speed.
#pragma once

#include "runtime/plan/plan.h"

namespace freshet::internal {

/// A request, as one on a private graph that gives the same results. Its nodes borrow the names of
/// the original's, which must outlive it.
struct Optimized {
  std::shared_ptr<GraphState> graph;
  PlanRequest request;
};

struct PassOptions {
  Passes passes;
  Devices& devices;
  int threads;
  /// Whether the targets only list every node, so that those without an effect need not run.
  bool targets_all;
};

/// The caller holds the graph's mutex.
Optimized optimize(const GraphState& graph, const PlanRequest& request,
                   const std::vector<Shape>& feed_shapes, const PassOptions& options);
/// The nodes that make a shape from computed numbers. `optimize` settles them with no pass on.
std::vector<Node*> computed_shapes(const GraphState& graph);

}  // namespace freshet::internal
