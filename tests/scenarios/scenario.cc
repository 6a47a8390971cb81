// The fixture of the scenarios.
#include "tests/scenarios/scenario.h"

#include <fmt/format.h>

fr::Session Scenario::session_for(const fr::Graph& graph, const std::string& device) {
  fr::SessionOptions options{
      .device = device, .threads = GetParam().threads, .deterministic = true};
  if (is_mirrored()) options.strategy = replicas(GetParam().replicas);
  if (GetParam().finest_tasks) options.task_grain = {};
  return fr::Session(graph, options);
}

fr::Tensor Scenario::statistics(fr::Session& session, const std::string& norm) const {
  Numbers values = numbers(session.get(named(norm + "/moving_mean")));
  for (const double variance : numbers(session.get(named(norm + "/moving_variance"))))
    values.push_back(variance);
  return values;
}

INSTANTIATE_TEST_SUITE_P(With, Scenario,
                         testing::Values(Execution{1, 1, false}, Execution{1, 8, false},
                                         Execution{4, 1, false}, Execution{4, 8, false},
                                         Execution{4, 8, true}, Execution{1, 8, false, 2},
                                         Execution{4, 8, true, 3}),
                         [](const auto& info) {
                           return fmt::format("{}Threads{}Iterations{}{}", info.param.threads,
                                              info.param.parallel_iterations,
                                              info.param.finest_tasks ? "FinestTasks" : "",
                                              info.param.replicas > 0
                                                  ? fmt::format("{}Replicas", info.param.replicas)
                                                  : "");
                         });
