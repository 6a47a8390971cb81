// A step's way from the graph to a plan.
#pragma once

#include "runtime/exec/execution.h"
#include "runtime/exec/spares.h"
#include "runtime/passes/passes.h"
#include "runtime/plan/plan.h"
#include "runtime/session/kept_values.h"
#include "runtime/session/replication.h"

namespace freshet::internal {

/// What is made once for a step, and serves all the feed shapes that its symbols accept.
struct CompiledPlan {
  /// The fed bools that it was made for, by their position.
  std::vector<std::pair<std::size_t, bool>> flags;
  Symbols symbols;
  /// Under a strategy. Of its graph, only the names are kept.
  std::optional<Replicated> replicated;
  Rewritten optimized;
  Plan plan;
  /// For each of the plan's recipes.
  std::vector<std::shared_ptr<Kept>> kept;
  mutable Spares<Workspace> workspaces;

  bool takes_flags(const std::vector<Tensor>& feeds) const;
  bool communicates() const { return replicated && replicated->traffic.collectives > 0; }
  /// Whether it must succeed in all processes or in none.
  bool is_joint() const {
    return replicated && plan.fetches_to_host && (communicates() || !plan.writes.empty());
  }
};

/// What a session brings to each of its plans.
struct Planner {
  /// Fills `compiled`, whose symbols `planning` has.
  void make(const PlanRequest& request, const std::vector<Tensor>& feeds, const Planning& planning,
            CompiledPlan& compiled);

  GraphState& graph;
  Replication* replication;
  double task_grain;
  /// Under the graph's mutex.
  GpuConstants constants{};
};

/// For `Planning::show`: appends each stage that changes the graph to `text`.
decltype(Planning::show) stage_printer(const Symbols& symbols, std::string& text);

}  // namespace freshet::internal
