// The fixture of the scenarios.
#include "tests/scenarios/scenario.h"

#include <fmt/format.h>

fr::SessionOptions Scenario::options() {
  fr::SessionOptions options{.threads = GetParam().threads, .deterministic = true};
  if (is_mirrored()) options.strategy = replicas(GetParam().replicas);
  if (!GetParam().passes) options.passes = fr::Passes::none();
  if (GetParam().finest_tasks) options.task_grain = {};
  return options;
}

fr::Session Scenario::session_for(const fr::Graph& graph, const std::string& device) {
  fr::SessionOptions on_device = options();
  on_device.device = device;
  return fr::Session(graph, on_device);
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
                                         Execution{4, 8, true, 3}, Execution{4, 8, true, 0, false},
                                         Execution{1, 8, false, 2, false}),
                         [](const auto& info) {
                           return fmt::format("{}Threads{}Iterations{}{}{}", info.param.threads,
                                              info.param.parallel_iterations,
                                              info.param.finest_tasks ? "FinestTasks" : "",
                                              info.param.replicas > 0
                                                  ? fmt::format("{}Replicas", info.param.replicas)
                                                  : "",
                                              info.param.passes ? "" : "NoPasses");
                         });
