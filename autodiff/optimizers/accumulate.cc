// Adding up gradients over several steps, so that they equal those of one large batch.
#include <algorithm>

#include "autodiff/optimizers/update.h"
#include "ops/nn/weights.h"

namespace freshet::internal {

std::vector<std::pair<Value, Value>> by_counts(const Value& loss) {
  std::vector<std::pair<Value, Value>> parts;
  const auto port = [](const Value& count) { return count.defined() ? port_of(count) : Port(); };
  for (const Term& term : terms_of(loss)) {
    const Value own = cast(term.value * term.factor, loss.dtype());
    const auto part = std::ranges::find(parts, port(term.count),
                                        [&](const auto& entry) { return port(entry.second); });
    if (part == parts.end()) {
      parts.emplace_back(own, term.count);
    } else {
      part->first += own;
    }
  }
  return parts;
}

Op accumulate(const std::vector<Share>& shares, std::int64_t steps, const Op& first,
              const std::function<Op(const Gradients&)>& apply) {
  Graph& graph = shares[0].gradients[0].value.graph();
  std::vector<std::pair<Variable, Value>> totals;
  const auto add = [&](std::string_view name, const Shape& shape, const Value& amount) {
    const Variable total = optimizer_state(graph, name, shape, amount.dtype());
    return totals.emplace_back(total, total + amount).second;
  };
  Gradients means;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    const Value count =
        shares[i].count.defined() ? cast(stop_gradient(shares[i].count), f64) : graph.constant(1.0);
    const Value all = add(message("accumulated_count_{}", i), {}, reshape(count, {}));
    for (const Gradient& gradient : shares[i].gradients) {
      const auto slots = graph.scope(gradient.variable.name());
      const auto beside = graph.colocate_with(gradient.variable);
      const DType dtype = gradient.value.dtype();
      // The mean over nothing may be NaN.
      const Value weighted = select(count == 0, 0, gradient.value * cast(count, dtype));
      const Value mean = add(message("accumulated_{}", i), gradient.variable.shape(), weighted) *
                         cast(divide_no_nan(1, all), dtype);
      const auto earlier = std::ranges::find(means, gradient.variable, &Gradient::variable);
      if (earlier == means.end()) {
        means.push_back({mean, gradient.variable});
      } else {
        earlier->value += mean;
      }
    }
  }
  const Value is_last = add("accumulated_steps", {},
                            with_dependencies({first}, graph.constant(std::int64_t{1}))) >= steps;
  Ops writes{freshet::cond(is_last, [&] { return apply(means); }, [] { return Op(); })};
  for (const auto& [total, value] : totals) {
    const auto beside = graph.colocate_with(total);
    writes.emplace_back(total.assign(select(is_last, 0, value)));
  }
  return group(writes);
}

}  // namespace freshet::internal
