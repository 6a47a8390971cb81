// Learning-rate schedules, as ops on an optimizer's count of steps.
#include <freshet/optimizers.h>

#include <algorithm>
#include <numbers>

#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

LearningRate::LearningRate(double rate)
    : schedule_([rate](const Value& step) { return step.graph().constant(rate); }) {
  require(rate >= 0, "a learning rate must be at least 0, not {}", rate);
}

LearningRate::LearningRate(const Value& rate) : schedule_([rate](const Value&) { return rate; }) {}

LearningRate::LearningRate(const Variable& rate)
    : schedule_([rate](const Value&) { return rate.read(); }) {}

Value LearningRate::at(const Value& step) const {
  const Value rate = schedule_(cast(step, f64));
  Check(rate, "learning rate")(rate.rank() == 0, "it must be a scalar, not {}", rate.shape());
  return cast(rate, f64);
}

namespace schedule {

LearningRate cosine(double first, std::int64_t steps, double last) {
  require(steps > 0, "a cosine schedule needs at least one step, not {}", steps);
  return [=](const Value& step) {
    return last + ((first - last) / 2 * (1 + cos(minimum(step / steps, 1) * std::numbers::pi)));
  };
}

LearningRate exponential(double first, double factor, std::int64_t steps, bool staircase) {
  require(steps > 0, "an exponential schedule needs at least one step, not {}", steps);
  return [=](const Value& step) {
    return first * pow(factor, staircase ? floor(step / steps) : step / steps);
  };
}

LearningRate piecewise(const std::vector<std::int64_t>& boundaries,
                       const std::vector<double>& rates) {
  require(rates.size() == boundaries.size() + 1 && std::ranges::is_sorted(boundaries),
          "a piecewise schedule needs rising boundaries and one more rate; it has {} and {}",
          boundaries.size(), rates.size());
  return [=](const Value& step) {
    Graph& graph = step.graph();
    const Value passed = step >= graph.constant(Tensor(boundaries).to(f64));
    return gather(graph.constant(rates), sum(cast(passed, i64)));
  };
}

LearningRate warmup(std::int64_t steps, const LearningRate& then) {
  require(steps >= 0, "a warm-up cannot have {} steps", steps);
  return [=](const Value& step) {
    return then.at(maximum(step - steps, 0)) *
           minimum((step + 1) / (static_cast<double>(steps) + 1), 1);
  };
}

}  // namespace schedule
}  // namespace freshet
