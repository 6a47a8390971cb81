// A step's way from the graph to a plan.
#include "runtime/session/planner.h"

#include <algorithm>

#include "core/build/scopes.h"
#include "core/ir/text.h"
#include "core/tensor/storage.h"

namespace freshet::internal {

bool CompiledPlan::takes_flags(const std::vector<Tensor>& feeds) const {
  return std::ranges::all_of(
      flags, [&](const auto& flag) { return *raw<bool>(feeds[flag.first]) == flag.second; });
}

void Planner::make(const PlanRequest& request, const std::vector<Tensor>& feeds,
                   const Planning& planning, CompiledPlan& compiled) {
  std::unique_lock lock = planning.limits.lock(graph.mutex, "is planned");
  require_complete(graph, request.roots());
  if (!planning.initializes()) require_frozen_scopes(graph);
  if (planning.show) planning.show("as built", graph, request);
  const Flags flags = choose_flags(graph, request, feeds);
  std::vector<Shape> shapes;
  for (std::size_t i = 0; i < feeds.size(); ++i) {
    shapes.push_back(feeds[i].shape());
    if (flags.contains(request.inputs[i]))
      compiled.flags.emplace_back(i, flags.at(request.inputs[i]));
  }

  compiled.optimized =
      optimize(graph, request, replication != nullptr ? Origin::to_mirror : Origin::built, shapes,
               flags, planning);
  if (replication != nullptr) {
    const Replicated& all =
        compiled.replicated.emplace(replication->replicate(compiled.optimized, shapes, planning));
    if (planning.show) planning.show("mirror", *all.graph, all.request);
    compiled.optimized = optimize(*all.graph, all.request, Origin::mirrored, {}, {}, planning);
    all.graph->nodes.clear();
    all.graph->frames.clear();
  }

  // Passes make constants of their own, which go with their plans.
  std::erase_if(constants, [](const auto& entry) { return is_unique(entry.second.first); });
  GpuConstants used_once;
  lower(compiled.optimized, planning, planning.initializes() ? used_once : constants,
        compiled.plan);
  lock.unlock();
  defer_updates(compiled.plan);
  if (!planning.replay || !schedule_in_batches(compiled.plan, task_grain))
    schedule(compiled.plan.root, planning.threads, task_grain);
  plan_memory(compiled.plan.root);
}

decltype(Planning::show) stage_printer(const Symbols& symbols, std::string& text) {
  return [&symbols, &text, last = std::string()](std::string_view stage, const GraphState& graph,
                                                 const PlanRequest& request) mutable {
    const SizeList names = symbols.names();
    std::string now = ir_text(graph, needed_by(graph, request.roots(), Edges::all), names);
    for (const Port fetch : request.fetches) now += message("fetch {}\n", port_text(fetch));
    if (std::exchange(last, now) == now) return void(text += message("== {}: no change\n", stage));
    text += message("== {}", stage);
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (names[i] >= 0) text += message(", n{} = {}", i, names[i]);
    }
    text += "\n" + now;
  };
}

}  // namespace freshet::internal
