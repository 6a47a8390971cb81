// Comparing runs of one model.
#include <algorithm>
#include <cmath>
#include <map>
#include <ostream>
#include <set>

#include "core/build/builder.h"
#include "core/ir/liveness.h"
#include "tests/testing/values.h"

namespace freshet::testing {
namespace {

using internal::message;
/// A tensor, under a name that two graphs of one model share.
struct Observation {
  std::string name;
  Tensor tensor;
  bool is_gradient = false;
};
using Observed = std::vector<Observation>;

double tolerance_of(DType dtype) {
  if (dtype == f64 || dtype == f32) return dtype == f64 ? 1e-10 : 1e-4;
  return dtype == f16 ? 1e-2 : 5e-2;
}

struct Side {
  Case run;
  SessionOptions options;

  Graph& graph() const {
    return run.fetches.empty() ? internal::graph_of(run.targets[0]).self : run.fetches[0].graph();
  }

  /// An optimizer's gradients stand for the variables that it writes, since one such as Adam turns
  /// the rounding in a gradient of zero into a whole step.
  Observed results() const {
    internal::GraphState& state = internal::graph_of(graph());
    const std::vector<bool> needed =
        needed_by(state, nodes_in(state, run.targets), internal::Edges::all);
    Values fetches = run.fetches;
    Observed all;
    for (const Value& fetch : fetches)
      all.push_back(
          {message("fetch {}", all.size()), {}, internal::port_of(fetch).node->marks.is_gradient});
    std::set<const internal::Node*> trained;
    for (const internal::OptimizerStep& step : state.optimizer_steps) {
      if (!needed[step.op->id] || step.op->frame != state.root()) continue;
      for (const auto& [variable, gradient] : step.gradients) {
        trained.insert(variable);
        fetches.push_back(value_of(state, gradient));
        all.push_back({message("the gradient of \"{}\"",
                               escaped(variable->get<internal::VariableInfo>().name)),
                       {},
                       true});
      }
    }
    Session session(graph(), options);
    for (std::size_t i = 0; const Tensor& tensor : session.run(fetches, run.feeds, run.targets))
      all[i++].tensor = tensor;
    for (const Variable& variable : run.targets.empty() ? Variables() : graph().variables()) {
      const internal::Node* node = internal::port_of(variable).node;
      const internal::Owner owner = node->get<internal::VariableInfo>().owner;
      if (!trained.contains(node) &&
          (owner == internal::Owner::model || owner == internal::Owner::metric))
        all.push_back(
            {message("the variable \"{}\"", escaped(variable.name())), session.get(variable)});
    }
    return all;
  }

  Observed intermediates() const {
    const Values values = values_behind(run);
    const std::vector<Tensor> tensors =
        Session(graph(), options).run(values, run.feeds, run.targets);
    Observed all;
    std::map<std::string, int> counts;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool is_gradient = internal::port_of(values[i]).node->marks.is_gradient;
      const std::string name = name_of(values[i]) + (is_gradient ? ", in the gradient" : "");
      const int count = ++counts[name];
      all.push_back({count > 1 ? message("{}, value {} of that name", name, count) : name,
                     tensors[i], is_gradient});
    }
    return all;
  }
};

/// The root of the mean square of `a - b`, or of `a` alone, where `a` is finite.
double rms(const std::vector<double>& a, const std::vector<double>& b = {}) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i)
    squares += std::isfinite(a[i]) ? std::pow(a[i] - (b.empty() ? 0 : b[i]), 2) : 0;
  return std::sqrt(squares / std::max(static_cast<double>(a.size()), 1.0));
}

/// In 16 bits single elements fall on the other side of a kink, so the error is taken over all.
Result check_on_average(const Tensor& actual, const Tensor& expected, double tolerance,
                        double scale) {
  if (actual.shape() != expected.shape()) return check_close(actual, expected, tolerance);
  const auto wanted = expected.to_vector<double>();
  const double error = rms(wanted, actual.to_vector<double>());
  const double allowed = tolerance * std::max(rms(wanted), scale);
  return {error <= allowed
              ? ""
              : message("its mean error is {}, which is more than {}", error, allowed)};
}

struct Judge {
  Result first_difference(const Observed& actual, const Observed& expected) const {
    std::map<std::string, Tensor> by_name;
    for (const Observation& each : actual) by_name[each.name] = each.tensor;
    // A gradient that cancels, as a bias's before a norm does, keeps the rounding of the others.
    double others = 0;
    for (const Observation& each : expected)
      others = std::max(others, each.is_gradient ? rms(each.tensor.to_vector<double>()) : 0);
    for (const auto& [name, wanted, is_gradient] : expected) {
      if (!by_name.contains(name)) continue;
      const Tensor& got = by_name.at(name);
      const double scale = is_gradient && !tolerance ? others / 10 : 0;
      const Result result =
          narrow ? check_on_average(
                       got, wanted,
                       tolerance.value_or(tolerance_of(*narrow) * (is_gradient ? 4 : 1)), scale)
                 : check_close(got, wanted, tolerance.value_or(tolerance_of(got.dtype())), scale);
      if (!result) return {message("{}: {}", name, result.failure)};
    }
    return {};
  }

  Result compare(const Side& actual, const Side& expected) const {
    internal::require(!expected.run.fetches.empty() || !expected.run.targets.empty(),
                      "there is nothing to check: the case has no fetches and no targets");
    const Observed wanted = expected.results();
    try {
      const Result result = first_difference(actual.results(), wanted);
      if (result) return {};
      // Mixed precision adds casts, and scales f16 gradients, so those are not the same values.
      Observed before = expected.intermediates();
      std::erase_if(before, [&](const Observation& each) {
        return narrow && (each.name.starts_with("cast ") || (each.is_gradient && narrow == f16) ||
                          !is_float(each.tensor.dtype()));
      });
      const Result first = first_difference(actual.intermediates(), before);
      return {message(
          "{}. {}", result.failure,
          first ? "No single node differs" : "The first node that differs is " + first.failure)};
    } catch (const Error& error) {
      return {message("only this run failed: {}", error.what())};
    }
  }

  Tolerance tolerance;
  /// The dtype of the policy that is on trial, if one is.
  std::optional<DType> narrow{};
};

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Result& result) {
  return stream << (result ? "passed" : result.failure);
}

Result check_close(const Tensor& actual, const Tensor& expected, double tolerance, double scale) {
  if (actual.shape() != expected.shape())
    return {message("its shape is {}, not {}", actual.shape(), expected.shape())};
  if (!is_float(actual.dtype())) {
    const auto got = actual.to_vector<std::int64_t>();
    const auto wanted = expected.to_vector<std::int64_t>();
    const auto [a, b] = std::ranges::mismatch(got, wanted);
    if (a != got.end()) return {message("element {} is {}, not {}", a - got.begin(), *a, *b)};
    tolerance = 0;
  }
  const auto got = actual.to_vector<double>();
  const auto wanted =
      (is_float(actual.dtype()) ? expected.to(actual.dtype()) : expected).to_vector<double>();
  for (const double value : wanted)
    scale = std::isfinite(value) ? std::max(scale, std::abs(value)) : scale;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || std::abs(got[i] - wanted[i]) <= tolerance * scale ||
        (std::isnan(got[i]) && std::isnan(wanted[i])))
      continue;
    return {message("element {} is {}, not {} +- {}", i, got[i], wanted[i], tolerance * scale)};
  }
  return {};
}

Result check_same(const Case& run, const SessionOptions& actual, const SessionOptions& expected,
                  Tolerance tolerance) {
  return Judge{tolerance}.compare({run, actual}, {run, expected});
}

Result check_everywhere(const Case& run, Tolerance tolerance) {
  std::vector<std::pair<const char*, SessionOptions>> settings{
      {"with the passes", {.device = "cpu", .threads = 1}},
      {"with composites decomposed", {.device = "cpu", .threads = 1, .decompose = true}},
      {"on four threads", {.device = "cpu", .threads = 4, .task_grain = {}}},
      {"on two replicas", {.strategy = mirrored({"cpu:0", "cpu:1"})}},
      {"on three replicas", {.strategy = mirrored({"cpu:0", "cpu:1", "cpu:2"})}}};
  if (gpu_count() > 0) settings.push_back({"on a GPU", {.device = "gpu"}});
  if (gpu_count() > 1) settings.push_back({"on all GPUs", {.strategy = mirrored()}});
  for (const auto& [name, options] : settings) {
    const Result result = check_same(
        run, options, {.device = "cpu", .threads = 1, .passes = Passes::none()}, tolerance);
    if (!result) return {message("{}, {}", name, result.failure)};
  }
  return {};
}

Result check_precision(const std::function<Case(Graph&)>& build, DType dtype, Tolerance tolerance,
                       const SessionOptions& options) {
  Graph wide;
  Graph narrow;
  // A scale that overflows at first would skip the step that is compared.
  const auto policy = mixed_precision(narrow, dtype, {.initial = 128});
  // A fused sweep skips roundings that another plan or device would make.
  SessionOptions rounding = options;
  rounding.passes.fuse = false;
  return Judge{tolerance, dtype}.compare({build(narrow), rounding}, {build(wide), options});
}

}  // namespace freshet::testing
