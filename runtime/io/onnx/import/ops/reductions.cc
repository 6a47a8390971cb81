// Reductions, softmax and losses.
#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;
using Reducer = Value (*)(const Arg&, const Axes&, KeepDims);

Value largest(const Arg& x, const Axes& axes, KeepDims keep) {
  return (x.dtype() == boolean ? any : max)(x, axes, keep);
}
Value smallest(const Arg& x, const Axes& axes, KeepDims keep) {
  return (x.dtype() == boolean ? all : min)(x, axes, keep);
}
Value sum_of_sizes(const Arg& x, const Axes& axes, KeepDims keep) {
  return sum(abs(x), axes, keep);
}
Value sum_of_squares(const Arg& x, const Axes& axes, KeepDims keep) {
  return sum(x * x, axes, keep);
}
Value length(const Arg& x, const Axes& axes, KeepDims keep) { return sqrt(sum(x * x, axes, keep)); }
Value log_of_sum(const Arg& x, const Axes& axes, KeepDims keep) { return log(sum(x, axes, keep)); }

template <Reducer Reduce, bool TakesFloats = false>
Terms reduced(C c) {
  const Term& x = c[0];
  const Ints axes = c.numbers(1, "axes").value_or(Ints());
  std::vector<int> places;
  for (const std::int64_t axis : axes) places.push_back(x.place(axis));
  if (axes.empty() && !c.flag("noop_with_empty_axes")) places = plain_layout(x.rank());
  const bool keeps = c.flag("keepdims", true);
  const Value wide =
      TakesFloats && !is_float(x.dtype()) ? cast(x.stored, f64) : in_f32_if_half(x.stored);
  const Value y = cast(Reduce(wide, places, keeps), x.dtype());
  return keeps ? x.with(y) : x.without(y, places);
}

template <Value (*Find)(const Arg&, int)>
Terms position(C c) {
  const Term& x = c[0];
  const int place = x.place(c.integer("axis", 0));
  const Value y = c.flag("select_last_index")
                      ? dim(x.stored, place, i64) - 1 - Find(reverse(x.stored, place), place)
                      : Find(x.stored, place);
  return c.flag("keepdims", true) ? x.with(expand_dims(y, place)) : x.without(y, {place});
}

template <Value (*Run)(const Arg&, int), int First>
Terms running(C c) {
  const Ints axis = c.numbers(1).value_or(Ints());
  require(axis.size() == 1, "it needs one axis");
  const int place = c[0].place(axis[0]);
  const auto turned = [&](const Value& x) { return c.flag("reverse") ? reverse(x, place) : x; };
  Value x = turned(c[0].stored);
  if (c.flag("exclusive")) {
    Widths widths(x.rank(), {0, 0});
    widths[place].first = 1;
    x = slice(pad(x, widths, First), place, {0, -1});
  }
  return c[0].with(cast(turned(Run(x, place)), c[0].dtype()));
}

Value hardmax(const Arg& x, int axis) {
  return one_hot(argmax(x, axis), dim(x, axis, i64), x.dtype());
}

/// A likely class's logarithm is found from the others' chances, which keeps its digits.
Value precise_log_softmax(const Arg& x, int axis) {
  const Value logs = log_softmax(in_f32_if_half(x), axis);
  const Value is_likely = logs > -0.5;
  const Value others = minimum(sum(select(is_likely, 0, exp(logs)), axis, true), 0.5);
  return cast(select(is_likely, log1p(-others), logs), widened(x).dtype());
}

/// Before opset 13 these take all the axes from one on together.
template <Value (*Function)(const Arg&, int)>
Terms over_rows(C c) {
  const int axis = c[0].axis(c.integer("axis", c.opset < 13 ? 1 : -1));
  if (c.opset < 13 && axis < c[0].rank() - 1)
    return reshape(Function(flatten(c.plain(0), axis), -1), c[0].dims());
  const Layout layout = with_last(c[0].layout, axis);
  return Term(Function(c[0].in(layout), -1), layout);
}

/// `logs` has the classes last.
Value likelihood_loss(C c, const Value& logs) {
  Value labels = cast(c.plain(1), i64);
  Value weights = ones(c.graph(), dims(labels), logs.dtype());
  if (const auto* ignored = c.find<std::int64_t>("ignore_index")) {
    weights = cast(labels != *ignored, logs.dtype());
    labels = select(labels == *ignored, 0, labels);
  }
  if (c.has(2)) weights *= gather(c.setting(2), labels);
  const Value chosen = squeeze(take_along_axis(logs, expand_dims(labels, -1)), -1);
  const Value losses = select(weights == 0, 0, -chosen * weights);
  const std::string_view how = c.choice("reduction", {"mean", "sum", "none"});
  return how == "none" ? losses : how == "sum" ? sum(losses) : sum(losses) / sum(weights);
}

Terms cross_entropy(C c) {
  const Layout layout = channels_last(c[0].rank());
  const Value logs = precise_log_softmax(c[0].in(layout), -1);
  return {likelihood_loss(c, logs), Term(logs, layout)};
}

constexpr std::string_view kReducing = "axes keepdims noop_with_empty_axes";

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"ArgMax", "axis keepdims select_last_index", position<argmax>},
    {"ArgMin", "axis keepdims select_last_index", position<argmin>},
    {"CumProd", "exclusive reverse", running<cumprod, 1>},
    {"CumSum", "exclusive reverse", running<cumsum, 0>},
    {"Hardmax", "axis", over_rows<hardmax>},
    {"LogSoftmax", "axis", over_rows<precise_log_softmax>},
    {"NegativeLogLikelihoodLoss", "ignore_index reduction", [](C c) -> Terms { return likelihood_loss(c, c[0].in(channels_last(c[0].rank()))); }},
    {"ReduceL1", kReducing, reduced<sum_of_sizes>},
    {"ReduceL2", kReducing, reduced<length, true>},
    {"ReduceLogSum", kReducing, reduced<log_of_sum, true>},
    {"ReduceLogSumExp", kReducing, reduced<logsumexp, true>},
    {"ReduceMax", kReducing, reduced<largest>},
    {"ReduceMean", kReducing, reduced<mean, true>},
    {"ReduceMin", kReducing, reduced<smallest>},
    {"ReduceProd", kReducing, reduced<prod>},
    {"ReduceSum", kReducing, reduced<sum>},
    {"ReduceSumSquare", kReducing, reduced<sum_of_squares>},
    {"Softmax", "axis", over_rows<softmax>},
    {"SoftmaxCrossEntropyLoss", "ignore_index reduction", cross_entropy},
});
// clang-format on

}  // namespace

Term softmax_along(const Term& x, int axis, bool logarithm) {
  const Layout layout = with_last(x.layout, axis);
  return {(logarithm ? precise_log_softmax : softmax)(x.in(layout), -1), layout};
}

Translators reduction_ops() { return kOps; }

}  // namespace freshet::internal::onnx
