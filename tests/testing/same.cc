// Comparing runs of one model.
#include <algorithm>
#include <cmath>
#include <map>
#include <ostream>

#include "core/build/builder.h"
#include "tests/testing/values.h"

namespace freshet::testing {
namespace {

using internal::message;
/// Tensors in the order in which they are computed, under names that two graphs of a model share.
using Observed = std::vector<std::pair<std::string, Tensor>>;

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

  Observed results() const {
    Session session(graph(), options);
    Observed all;
    for (const Tensor& fetch : session.run(run.fetches, run.feeds, run.targets))
      all.emplace_back(message("fetch {}", all.size()), fetch);
    for (const Variable& variable : run.targets.empty() ? Variables() : graph().variables())
      all.emplace_back(message("the variable \"{}\"", escaped(variable.name())),
                       session.get(variable));
    return all;
  }

  Observed intermediates() const {
    const Values values = values_behind(run);
    const std::vector<Tensor> tensors =
        Session(graph(), options).run(values, run.feeds, run.targets);
    Observed all;
    std::map<std::string, int> counts;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::string name = name_of(values[i]);
      const int count = ++counts[name];
      all.emplace_back(count > 1 ? message("{}, value {} of that name", name, count) : name,
                       tensors[i]);
    }
    return all;
  }
};

Result first_difference(const Observed& actual, const Observed& expected, Tolerance tolerance) {
  const std::map<std::string, Tensor> by_name(actual.begin(), actual.end());
  for (const auto& [name, wanted] : expected) {
    const auto found = by_name.find(name);
    if (found == by_name.end()) continue;
    const Result result =
        check_close(found->second, wanted, tolerance.value_or(tolerance_of(found->second.dtype())));
    if (!result) return {message("{}: {}", name, result.failure)};
  }
  return {};
}

Result compare(const Side& actual, const Side& expected, Tolerance tolerance) {
  internal::require(!expected.run.fetches.empty() || !expected.run.targets.empty(),
                    "there is nothing to check: the case has no fetches and no targets");
  const Observed wanted = expected.results();
  try {
    const Result result = first_difference(actual.results(), wanted, tolerance);
    if (result) return {};
    Observed before = expected.intermediates();
    // Mixed precision adds casts, so those of one name are not the same ones.
    if (&actual.graph() != &expected.graph())
      std::erase_if(before, [](const auto& each) { return each.first.starts_with("cast "); });
    const Result first = first_difference(actual.intermediates(), before, tolerance);
    if (first)
      return {
          result.failure +
          ". No node differs when all are fetched, so look at plan_text for what the passes do"};
    return {message("{}. The first node that differs is {}", result.failure, first.failure)};
  } catch (const Error& error) {
    return {message("only this run failed: {}", error.what())};
  }
}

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
  return compare({run, actual}, {run, expected}, tolerance);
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
  return compare({build(narrow), options}, {build(wide), options},
                 tolerance.value_or(tolerance_of(dtype)));
}

}  // namespace freshet::testing
