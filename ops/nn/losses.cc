// Losses, and their weighted means.
#include "core/tensor/elements.h"
#include "ops/defs/elementwise/elementwise.h"
#include "ops/defs/registry.h"
#include "ops/nn/layer.h"
#include "ops/nn/weights.h"

namespace freshet::nn {

using namespace internal;

namespace {

/// `labels`, checked once a run knows them. A NaN passes, since it may be masked out later.
Value probabilities(const Value& labels, const Value& logits) {
  const double rounding = is_half(labels.dtype()) ? 0x1p-7 : 1e-5;
  Value fitting = expect_shape(labels, shape_of(logits), "the labels, like the logits,");
  if (labels.dtype() == boolean) return fitting;
  const Value wide = cast(fitting, labels.dtype() == f64 ? f64 : f32);
  const Value valid = assert_that(!(wide < -rounding || wide > 1 + rounding),
                                  "a label is not a probability, from 0 to 1; give classes as "
                                  "integers, and leave padding out with the option `ignore`");
  return with_dependencies({valid}, fitting);
}

/// Of logits and probabilities.
const Primitive& soft_cross_entropy_record() {
  static const Primitive record{
      .name = "soft_cross_entropy", .decompose = [](const Forward& f) {
        // A masked class has a logit of -inf and a label of 0, whose product must be 0.
        const Value logs = log_softmax(f.inputs[0]);
        const Value& chances = f.inputs[1];
        return Values{-sum(chances * select(chances == 0 && !is_finite(logs), 0, logs), -1)};
      }};
  return record;
}

const Primitive& sigmoid_cross_entropy_record() {
  static const Primitive record{.name = "sigmoid_cross_entropy", .decompose = [](const Forward& f) {
                                  const Value& x = f.inputs[0];
                                  const Value& targets = f.inputs[1];
                                  // Both pieces of the softplus switch at one test, so that the
                                  // gradient is right at 0 too.
                                  const Value positive = x >= 0;
                                  return Values{chain(select(positive, 1 - targets, -targets), x) +
                                                log1p(exp(select(positive, -x, x)))};
                                }};
  return record;
}

DType dtype_for_means(const Value& values) { return values.dtype() == f64 ? f64 : f32; }

double smoothing_of(const LossOptions& options, const Check& check) {
  check(options.label_smoothing >= 0 && options.label_smoothing <= 1,
        "label_smoothing must be from 0 to 1, not {}", options.label_smoothing);
  return options.label_smoothing;
}

Value mean_by(const Value& values, const Value& weights) {
  if (!weights.defined()) return mean(values);
  return divide_no_nan(weighted_sum(values, weights), sum(weights));
}

}  // namespace

Value softmax_cross_entropy(const Arg& logits, const Arg& labels) {
  if (is_integer(labels.dtype())) return sparse_cross_entropy(logits, labels);
  Check(logits, "softmax_cross_entropy")(
      reconciled(labels, logits.dtype()).dtype() == logits.dtype() &&
          compatible(logits.shape(), labels.shape()),
      "labels for the logits {} must be integer classes or probabilities of that type, not {}",
      port_of(logits).type(), port_of(labels).type());
  Check(logits, "softmax_cross_entropy")(
      logits.rank() == 0 || logits.shape()[-1] != 1,
      "the softmax of a single score is always 1; use sigmoid_cross_entropy");
  return apply_one(soft_cross_entropy_record(), {widened(logits), probabilities(labels, logits)});
}

Value sigmoid_cross_entropy(const Arg& logits, const Operand& labels) {
  const Check check(logits, "sigmoid_cross_entropy");
  const Value x = widened(logits);
  Value targets = labels.to_value(x.graph(), x.dtype());
  if (labels.is_number()) {
    const auto label = port_of(targets).node->get<Tensor>().item<double>();
    check(label >= 0 && label <= 1, "the label must be from 0 to 1, not {}", label);
  } else {
    check(compatible(x.shape(), targets.shape()),
          "the logits {} and the labels {} must have one shape", x.shape(), targets.shape());
    targets = cast(probabilities(targets, x), x.dtype());
  }
  return apply_one(sigmoid_cross_entropy_record(), {x, targets});
}

Value weighted_mean(const Arg& values, const Arg& weights) {
  const Check check(values, "weighted_mean");
  check.floats(values);
  return mean_by(values, weights_for(values, weights, dtype_for_means(values), check));
}

Value mean_softmax_cross_entropy(const Arg& logits, const Arg& labels, const LossOptions& options) {
  const Check check(logits, "mean_softmax_cross_entropy");
  const double smoothing = smoothing_of(options, check);
  const auto losses = [&](const Value& targets) {
    Value sharp = softmax_cross_entropy(logits, targets);
    if (smoothing == 0) return sharp;
    return (sharp * (1 - smoothing)) - (mean(log_softmax(logits), -1) * smoothing);
  };
  if (!is_integer(labels.dtype())) {
    check(!options.ignore, "only integer classes can be ignored; give probabilities weights");
    if (!options.weights.defined()) return mean(losses(labels));
    const Value weights =
        weights_for(sum(logits, -1), options.weights, dtype_for_means(logits), check);
    return mean_by(losses(select(expand_dims(weights > 0, -1), labels, zeros_like(labels))),
                   weights);
  }
  const Weighted kept =
      weighted(labels, options.weights, options.ignore, dtype_for_means(logits), check);
  return mean_by(losses(kept.labels), kept.weights);
}

Value mean_sigmoid_cross_entropy(const Arg& logits, const Arg& labels, const LossOptions& options) {
  const Check check(logits, "mean_sigmoid_cross_entropy");
  const double smoothing = smoothing_of(options, check);
  const Weighted kept =
      weighted(labels, options.weights, options.ignore, dtype_for_means(logits), check);
  Value losses = sigmoid_cross_entropy(logits, kept.labels);
  if (smoothing > 0)
    losses = (losses * (1 - smoothing)) + (sigmoid_cross_entropy(logits, 0.5) * smoothing);
  return mean_by(losses, kept.weights);
}

}  // namespace freshet::nn

freshet::internal::Records freshet::internal::loss_records() {
  return {&nn::soft_cross_entropy_record(), &nn::sigmoid_cross_entropy_record()};
}
