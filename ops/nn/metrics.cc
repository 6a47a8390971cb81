// Metrics.
#include <freshet/metrics.h>
#include <freshet/random.h>

#include "ops/internal.h"

namespace freshet::metrics {

using namespace internal;

namespace {

bool has_columns(const Value& x) { return x.rank() >= 2 && x.shape()[-1] != 1; }

/// [batch] or [batch, 1] as [batch].
Value as_vector(const Value& x, const Check& check) {
  check(x.rank() == 1 || (x.rank() == 2 && compatible(x.shape()[1], 1)),
        "it takes one number for each example, not the shape {}", x.shape());
  return x.rank() == 1 ? x : squeeze(x, 1);
}

Value classes_of(const Value& labels, const Check& check) {
  const Value vector = as_vector(labels, check);
  Value classes = cast(vector, i64);
  if (!is_float(labels.dtype())) return classes;
  return with_dependencies({assert_that(floor(vector) == vector, "a label is not a whole number")},
                           classes);
}

/// The classes, one for each example or each step of it.
struct Outcome {
  Value actual;
  Value guessed;
  /// Never where a score is NaN.
  Value right;
};

/// `classes` is empty if any number will do.
Outcome outcome_of(Value labels, Value predictions, const Value& classes, double threshold,
                   const Check& check) {
  if (predictions.rank() > 2) {
    labels = flatten(labels, 0);
    predictions =
        reshape(predictions, {count_along(predictions, axis_range(0, predictions.rank() - 1), i64),
                              dim(predictions, -1, i64)});
  }
  const Value actual = classes_of(labels, check);
  const Value scores =
      has_columns(predictions) ? max(predictions, 1) : as_vector(predictions, check);
  Value guessed =
      has_columns(predictions)
          ? argmax(predictions)
          : cast(is_float(scores.dtype()) ? cast(scores, f64) > threshold : scores, i64);
  check(compatible(guessed.shape(), actual.shape()), "there are {} labels but {} predictions",
        actual.shape()[0], guessed.shape()[0]);
  guessed = reshape_to(guessed, shape_of(actual));  // one of them must not be broadcast
  Op checked;
  if (classes.defined()) {
    checked = assert_that(minimum(actual, guessed) >= 0 && maximum(actual, guessed) < classes,
                          "a metric's label or prediction is not one of its classes, whose number "
                          "is that of the score "
                          "columns, or the `classes` option, or else 2");
  }
  const auto after = labels.graph().control_dependencies({checked});
  return {identity(actual), identity(guessed), actual == guessed && abs(cast(scores, f64)) >= 0};
}

Value ratio(const Value& a, const Value& b) { return divide_no_nan(cast(a, f64), cast(b, f64)); }

/// The totals of each class: correct predictions, all predictions, and labels.
using Figure = Value (*)(const Value& correct, const Value& predictions, const Value& labels);

Value averaged(Figure figure, const Values& totals, Average average) {
  if (average == Average::micro) return figure(sum(totals[0]), sum(totals[1]), sum(totals[2]));
  Value each = figure(totals[0], totals[1], totals[2]);
  if (average == Average::per_class) return each;
  if (average == Average::binary) return gather(each, 1);
  const Value weights =
      cast(average == Average::weighted ? totals[2] : Value(totals[1] + totals[2] > 0), f64);
  return ratio(sum(each * weights), sum(weights));
}

Metric by_class(const char* kind, Figure figure, const Value& labels, const Value& predictions,
                const ClassOptions& options) {
  const Check check(labels, kind);
  std::int64_t classes = has_columns(predictions) ? predictions.shape()[-1] : 2;
  if (options.classes != 0) classes = options.classes;
  check(classes > 0, "the number of classes must be known and positive; give the `classes` option");
  check(options.average != Average::binary || classes == 2,
        "there are {} classes, so choose an average other than binary", classes);
  const auto [actual, guessed, right] =
      outcome_of(labels, predictions, labels.graph().constant(classes), options.threshold, check);
  const Value none = zeros(labels.graph(), {classes}, i64);
  return from_totals(
      options.name.empty() ? kind : options.name,
      {scatter_add(none, actual, cast(right, i64)), scatter_add(none, guessed, 1),
       scatter_add(none, actual, 1)},
      [&](const Values& totals) { return averaged(figure, totals, options.average); });
}

}  // namespace

Metric from_totals(const std::string& name, const Values& amounts,
                   const std::function<Value(const Values&)>& finish, Site /*site*/) {
  Graph& graph = first_graph(amounts, "a metric");
  GraphState& state = graph_of(graph);
  const auto fresh = graph.scope("", Reuse::no);
  const auto scope = graph.layer_scope("metric", "");
  Variables totals;
  Ops updates;
  for (const Value& amount : amounts) {
    const DType dtype = is_float(amount.dtype()) ? f64 : i64;
    totals.push_back(graph.variable(message("total_{}", totals.size()), amount.shape(),
                                    init::zeros(),
                                    {.dtype = dtype, .holding = Holding::sync_on_read}));
    updates.emplace_back(totals.back().assign_add(cast(amount, dtype)));
  }
  const Op update = group(updates);
  // In a loop or branch, these could not be fetched, and the reset would run unasked.
  const ContextGuard outside(state, state.root());
  const Value result = finish(Values(totals.begin(), totals.end()));
  Ops resets;
  for (const Variable& total : totals)
    resets.emplace_back(total.assign(zeros(graph, total.shape(), total.dtype())));
  return {name, update, result, group(resets)};
}

Metric mean(const Arg& values, const std::string& name) {
  const Value total = sum(cast(values, is_float(values.dtype()) ? f64 : i64));
  return from_totals(name, {total, count_along(values, axis_range(0, values.rank()), i64)},
                     [](const Values& totals) { return ratio(totals[0], totals[1]); });
}

Metric accuracy(const Arg& labels, const Arg& predictions, const std::string& name) {
  const Check check(labels, "accuracy");
  Value classes =
      is_float(predictions.dtype()) ? labels.graph().constant(std::int64_t{2}) : Value();
  if (has_columns(predictions)) classes = dim(predictions, -1, i64);
  return mean(outcome_of(labels, predictions, classes, ClassOptions().threshold, check).right,
              name);
}

Metric top_k(const Arg& labels, const Arg& scores, std::int64_t k, const std::string& name) {
  const Check check(labels, "top_k");
  check(scores.rank() == 2 && k > 0,
        "it takes scores of [batch, classes] and a positive k, not {} and {}", scores.shape(), k);
  const Value actual = reshape(classes_of(labels, check), {dim(scores, 0, i64), 1});
  const Value each = range(labels.graph(), dim(scores, 1, i64), i64);
  const Value valid =
      assert_that(actual >= 0 && actual < dim(scores, 1, i64), "a label is not one of the classes");
  const Value own = sum(select(each == actual && valid, scores, 0), 1, true);
  const Value ahead = sum(!(scores <= own) || (scores == own && each > actual), 1);
  return mean(ahead < k, name.empty() ? message("top_{}", k) : name);
}

Metric precision(const Arg& labels, const Arg& predictions, const ClassOptions& options) {
  const Figure figure = [](const Value& correct, const Value& all, const Value&) {
    return ratio(correct, all);
  };
  return by_class("precision", figure, labels, predictions, options);
}

Metric recall(const Arg& labels, const Arg& predictions, const ClassOptions& options) {
  const Figure figure = [](const Value& correct, const Value&, const Value& all) {
    return ratio(correct, all);
  };
  return by_class("recall", figure, labels, predictions, options);
}

Metric f1(const Arg& labels, const Arg& predictions, const ClassOptions& options) {
  const Figure figure = [](const Value& correct, const Value& guessed, const Value& actual) {
    return ratio(correct * 2, guessed + actual);
  };
  return by_class("f1", figure, labels, predictions, options);
}

}  // namespace freshet::metrics
