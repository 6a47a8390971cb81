// The fixture of the scenarios, which run under each way of executing a graph.
// Batch-norm values were computed with PyTorch in f64, and the others by hand.
#pragma once

#include "tests/support.h"

struct Execution {
  int threads;
  int parallel_iterations;
  /// Whether even the smallest nodes go through the scheduler, as large ones would.
  bool finest_tasks;
  /// 0 for no strategy.
  int replicas = 0;
  bool passes = true;
};

class Scenario : public testing::TestWithParam<Execution> {
 protected:
  static fr::Session session_for(const fr::Graph& graph, const std::string& device = {});
  static fr::SessionOptions options();
  static int parallel() { return GetParam().parallel_iterations; }
  static fr::Value loop(const fr::Operand& count, const fr::Value& initial,
                        const std::function<fr::Value(const fr::Value&)>& body) {
    return repeat(count, initial, body, {.parallel_iterations = parallel()});
  }
  static bool is_mirrored() { return GetParam().replicas > 0; }
  /// A constant that replicas split, as they would a fed batch.
  fr::Value batch(const fr::Tensor& rows, int axis = 0) {
    return fr::as_batch(g.constant(rows), axis);
  }
  /// The variable of that full name.
  fr::Variable named(const std::string& name) const { return g.variables(name).at(0); }
  /// A norm's moving mean and then its moving variance.
  fr::Tensor statistics(fr::Session& session, const std::string& norm) const;

  fr::Graph g;
};

/// The scenarios' values are stated to six decimals, and computed here in f32.
constexpr double kStated = 5e-6;
