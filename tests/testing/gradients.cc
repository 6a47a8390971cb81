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

/// A slope by differences, and how far rounding may have moved it.
struct Slope {
  double value;
  double noise;
};

/// A weighted sum of values, as a function of one source.
struct Objective {
  Values ys;
  const Source& source;
  std::vector<Numbers> weights{};
  std::vector<Tensor> middle{};
  Numbers gradient{};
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
    for (const Tensor& fetch : evaluate(run_.fetches, sources_[0], sources_[0].value)) {
      if (std::ranges::any_of(fetch.to_vector<double>(), [](double x) { return std::isnan(x); }))
        return {"a fetch has a NaN; SessionOptions::check_nans names its node"};
    }
    // A gradient that cancels, as a bias's before a norm does, keeps the rounding of the others.
    for (const Source& source :
         sources_.size() > 1 && !options_.tolerance ? sources_ : std::vector<Source>()) {
      Objective f{run_.fetches, source};
      std::erase_if(f.ys, [](const Value& y) { return !is_float(y.dtype()); });
      differentiate(f);
      for (const double x : f.gradient)
        least_scale_ = std::fmax(least_scale_, std::isfinite(x) ? std::abs(x) / 10 : 0);
    }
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

  /// Values that are not finite, such as masked scores, get no weight.
  void differentiate(Objective& f) {
    Values seeds;
    f.middle = evaluate(f.ys, f.source, f.source.value);
    for (const Tensor& y : f.middle) {
      Numbers each = y.to_vector<double>();
      for (double& weight : each)
        weight =
            std::isfinite(weight) ? sign() * std::uniform_real_distribution(0.5, 1.0)(random_) : 0;
      const Tensor seed = Tensor(each, y.shape()).to(y.dtype());
      f.weights.push_back(seed.to_vector<double>());
      seeds.push_back(graph_.constant(seed));
    }
    const Sources by =
        f.source.feed ? Sources{run_.feeds[*f.source.feed].input} : Sources{f.source.variable};
    f.gradient =
        evaluate(gradients(f.ys, by, seeds), f.source, f.source.value)[0].to_vector<double>();
  }

  double sign() { return random_() % 2 == 0 ? 1 : -1; }

  /// None if the model refuses that point, as it does a label above 1.
  std::optional<Slope> slope(const Objective& f, const Numbers& direction, double step) try {
    Numbers at = f.source.value.to_vector<double>();
    for (std::size_t i = 0; i < at.size(); ++i) at[i] += step * direction[i];
    const std::vector<Tensor> values =
        evaluate(f.ys, f.source, Tensor(at, f.source.value.shape()).to(f.source.value.dtype()));
    double rise = 0;
    double squares = 0;
    for (std::size_t k = 0; k < values.size(); ++k) {
      const Numbers before = f.middle[k].to_vector<double>();
      const Numbers after = values[k].to_vector<double>();
      const double unit = values[k].dtype() == f64 ? 1e-15 : 4e-7;
      for (std::size_t i = 0; i < before.size(); ++i) {
        if (f.weights[k][i] == 0) continue;
        rise += f.weights[k][i] * (after.at(i) - before[i]);
        // A scalar may have lost all of the change, as a mean of many terms does.
        if (after[i] != before[i] || before.size() == 1) squares += std::pow(unit * before[i], 2);
      }
    }
    return Slope{rise / step, std::sqrt(squares) / std::abs(step)};
  } catch (const Error&) {
    return {};
  }

  /// Shorter steps cross fewer kinks, and are tried for as long as rounding leaves them any
  /// meaning.
  Result check_along(const Objective& f, const Numbers& direction, double scale,
                     const std::string& what) {
    const bool is_wide = f.source.value.dtype() == f64 &&
                         std::ranges::count(f.ys, f64, &Value::dtype) == std::ssize(f.ys);
    const double expected =
        std::inner_product(direction.begin(), direction.end(), f.gradient.begin(), 0.0);
    const double tolerance = options_.tolerance.value_or(is_wide ? 1e-6 : 2e-2);
    Result result;
    double step = is_wide ? 1e-6 : 2e-3;
    for (int tries = 0; tries < 4; ++tries, step /= 4) {
      const std::optional<Slope> above = slope(f, direction, step);
      const std::optional<Slope> below = slope(f, direction, -step);
      if (!above && !below) break;
      const Slope a = above.value_or(below.value_or(Slope{}));
      const Slope b = below.value_or(a);
      const double middle = (a.value + b.value) / 2;
      const double size = std::max({scale, std::abs(expected), std::abs(middle)});
      const double noise = std::max(a.noise, b.noise);
      if (tries > 0 && noise > size / 8) break;
      // At a kink, any slope between the two sides' is right.
      const double gap = std::abs(a.value - b.value);
      const double allowed = (tolerance * size) + noise + (gap > 0.01 * size ? gap / 2 : 0);
      if (std::abs(expected - middle) <= allowed) return {};
      if (tries == 0)
        result = {
            message("{} is {}, but differences give {} +- {}", what, expected, middle, allowed)};
    }
    return result;
  }

  Result check(Values ys, const Source& source) {
    const DType dtype = source.value.dtype();
    internal::require(dtype == f32 || dtype == f64,
                      "check_gradients: {} is {}, too coarse for differences; use check_precision",
                      source.name, dtype);
    std::erase_if(ys, [](const Value& y) { return !is_float(y.dtype()); });
    if (ys.empty() || source.value.size() == 0) return {};
    Objective f{ys, source};
    differentiate(f);
    const Numbers& gradient = f.gradient;
    const auto bad = std::ranges::find_if_not(gradient, [](double x) { return std::isfinite(x); });
    if (bad != gradient.end()) return {message("element {} is {}", bad - gradient.begin(), *bad)};

    // Single elements: the largest, and as many others.
    std::vector<std::size_t> order(gradient.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](std::size_t i) { return std::abs(gradient[i]); });
    const double largest = std::max(std::abs(gradient[order[0]]), least_scale_);
    const auto count = std::clamp<std::int64_t>(options_.most_elements, 1, std::ssize(order));
    std::shuffle(order.begin() + (count / 2), order.end(), random_);
    for (const std::size_t i : std::span(order).first(count)) {
      Numbers direction(gradient.size());
      direction[i] = 1;
      if (Result result = check_along(f, direction, largest, message("element {}", i)); !result)
        return result;
    }
    if (count == std::ssize(order)) return {};
    // All at once, which also shows what is too small to see in each.
    const double norm =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    for (const bool is_random : {false, true, true}) {
      Numbers direction;
      for (const double x : gradient)
        direction.push_back(is_random || x == 0 ? sign() : std::copysign(1, x));
      if (Result result = check_along(f, direction, std::max(4 * norm, least_scale_),
                                      "its slope along all elements");
          !result)
        return result;
    }
    return {};
  }

  const Case& run_;
  const GradientOptions& options_;
  Graph& graph_;
  Session session_;
  internal::SessionState& state_;
  std::vector<Source> sources_;
  std::vector<std::pair<const internal::Node*, Tensor>> initial_;
  std::mt19937 random_;
  double least_scale_ = 0;
};

}  // namespace

Result check_gradients(const Case& run, const GradientOptions& options) {
  internal::require(std::ranges::any_of(run.fetches, is_float, &Value::dtype),
                    "check_gradients: the case fetches no float");
  return Checker(run, options).check();
}

}  // namespace freshet::testing
