// Comparing gradients with finite differences.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/build/builder.h"
#include "runtime/session/session_state.h"
#include "tests/testing/values.h"

namespace freshet::testing {
namespace {

using internal::message;
using Numbers = std::vector<double>;

/// A fed input, by its position, or else a variable.
struct Source {
  std::string name;
  std::optional<std::size_t> feed;
  Variable variable;
  Tensor value;
};

/// A weighted sum, and the sum of its terms' magnitudes.
struct Objective {
  double value = 0;
  double terms = 0;
};

class Checker {
 public:
  Checker(const Case& run, const GradientOptions& options)
      : run_(run),
        options_(options),
        graph_(internal::first_graph(run.fetches, "check_gradients")),
        session_(graph_, options.session),
        state_(internal::SessionAccess::state(session_)) {
    const bool takes_all = options.inputs.empty() && options.variables.empty();
    for (std::size_t i = 0; i < run.feeds.size(); ++i) {
      const auto& [input, tensor] = run.feeds[i];
      const auto is_input = [&, port = internal::port_of(input)](const Value& value) {
        return internal::port_of(value) == port;
      };
      if (takes_all ? is_float(input.dtype()) : std::ranges::any_of(options.inputs, is_input))
        sources_.push_back({name_of(input), i, {}, tensor.to(input.dtype())});
    }
    internal::require(takes_all || sources_.size() == options.inputs.size(),
                      "check_gradients: each of `inputs` must be one of the case's feeds");
    for (const Variable& variable : takes_all ? graph_.trainable_variables() : options.variables)
      sources_.push_back({message("the variable \"{}\"", escaped(variable.name())),
                          {},
                          variable,
                          session_.get(variable)});
    internal::require(!sources_.empty(),
                      "check_gradients: there is no fed float or variable to differentiate by");
    for (const Variable& variable : graph_.variables())
      initial_.emplace_back(internal::port_of(variable).node, session_.get(variable));
  }

  Result check() {
    for (const Source& source : sources_) {
      const Result result = check(run_.fetches, source);
      if (result) continue;
      // The shortest run of values, from the first on, whose gradients are wrong ends at the cause.
      const Values all = values_behind(run_);
      std::vector<std::ptrdiff_t> lengths(all.size());
      std::iota(lengths.begin(), lengths.end(), 1);
      const auto first = std::ranges::partition_point(lengths, [&](std::ptrdiff_t length) {
        return static_cast<bool>(check({all.begin(), all.begin() + length}, source));
      });
      return {message(
          "the gradient for {}: {}{}", source.name, result.failure,
          first != lengths.end() ? ". It first goes wrong at " + name_of(all[*first - 1]) : "")};
    }
    return {};
  }

 private:
  std::vector<Tensor> evaluate(const Values& fetches, const Source& source, const Tensor& value) {
    state_.set(initial_, internal::RandomState{options_.session.seed, 0});
    Feeds feeds = run_.feeds;
    source.feed ? void(feeds[*source.feed].tensor = value) : session_.set(source.variable, value);
    return session_.run(fetches, feeds);
  }

  Objective objective(const Values& ys, const std::vector<Numbers>& weights, const Source& source,
                      const Numbers& at) {
    const std::vector<Tensor> values =
        evaluate(ys, source, Tensor(at, source.value.shape()).to(source.value.dtype()));
    Objective sum;
    for (std::size_t k = 0; k < values.size(); ++k) {
      for (std::size_t i = 0; const double value : values[k].to_vector<double>()) {
        const double weight = weights[k].at(i++);
        sum.value += weight != 0 ? weight * value : 0;
        sum.terms += weight != 0 ? std::abs(weight * value) : 0;
      }
    }
    return sum;
  }

  /// Values that are not finite, such as masked scores, get no weight.
  Numbers analytic(const Values& ys, const Source& source, std::vector<Numbers>& weights) {
    Values seeds;
    for (const Tensor& y : evaluate(ys, source, source.value)) {
      Numbers each = y.to_vector<double>();
      for (double& weight : each)
        weight = std::isfinite(weight) ? std::uniform_real_distribution(-1.0, 1.0)(random_) : 0;
      const Tensor seed = Tensor(each, y.shape()).to(y.dtype());
      weights.push_back(seed.to_vector<double>());
      seeds.push_back(graph_.constant(seed));
    }
    const Sources by =
        source.feed ? Sources{run_.feeds[*source.feed].input} : Sources{source.variable};
    return evaluate(gradients(ys, by, seeds), source, source.value)[0].to_vector<double>();
  }

  Result check(Values ys, const Source& source) {
    const DType dtype = source.value.dtype();
    internal::require(dtype == f32 || dtype == f64,
                      "check_gradients: {} is {}, too coarse for differences; use check_precision",
                      source.name, dtype);
    std::erase_if(ys, [](const Value& y) { return !is_float(y.dtype()); });
    if (ys.empty()) return {};
    const bool is_wide =
        dtype == f64 && std::ranges::count(ys, f64, &Value::dtype) == std::ssize(ys);
    const double step = is_wide ? 1e-6 : 2e-3;
    std::vector<Numbers> weights;
    const Numbers actual = analytic(ys, source, weights);
    Numbers at = source.value.to_vector<double>();
    const Objective middle = objective(ys, weights, source, at);

    std::vector<std::size_t> elements(at.size());
    std::iota(elements.begin(), elements.end(), 0);
    std::ranges::shuffle(elements, random_);
    elements.resize(
        std::min<std::size_t>(at.size(), std::max<std::int64_t>(options_.most_elements, 1)));
    Numbers expected = actual;
    for (const std::size_t i : elements) {
      const double x = at[i];
      const auto slope = [&](double sign) {
        at[i] = Tensor(x + (sign * step * std::max(std::abs(x), 1.0))).to(dtype).item<double>();
        const double rise = objective(ys, weights, source, at).value - middle.value;
        return rise / (std::exchange(at[i], x) - x);
      };
      const double above = slope(1);
      const double below = slope(-1);
      // At a kink, any slope between the two sides' is right.
      const bool has_kink = std::abs(above - below) > 0.1 * (std::abs(above) + std::abs(below));
      const bool is_between = (actual[i] - above) * (actual[i] - below) <= 0;
      if (!has_kink || !is_between) expected[i] = (above + below) / 2;
    }
    // The differences have rounding errors of their own, even where the derivative is zero.
    const double tolerance = options_.tolerance.value_or(is_wide ? 1e-6 : 2e-2);
    const double rounding = (is_wide ? 1e-15 : 1e-7) * middle.terms / step;
    return check_close(actual, expected, tolerance, rounding / tolerance);
  }

  const Case& run_;
  const GradientOptions& options_;
  Graph& graph_;
  Session session_;
  internal::SessionState& state_;
  std::vector<Source> sources_;
  std::vector<std::pair<const internal::Node*, Tensor>> initial_;
  std::mt19937 random_;
};

}  // namespace

Result check_gradients(const Case& run, const GradientOptions& options) {
  internal::require(std::ranges::any_of(run.fetches, is_float, &Value::dtype),
                    "check_gradients: the case fetches no float");
  return Checker(run, options).check();
}

}  // namespace freshet::testing
