// Layers without state of their own beyond weights, and losses.
#include "core/elements.h"
#include "ops/nn/layer.h"

namespace freshet {
namespace internal {

std::int64_t channels_of(const Value& x, const Check& check) {
  check(is_float(x.dtype()), "it takes floats, not {}; cast first", x.dtype());
  check(x.rank() > 0 && x.shape()[-1] >= 0,
        "the last size of its input {} must be known, to size its variables", x.shape());
  return x.shape()[-1];
}

DType state_dtype(DType dtype) { return is_half(dtype) ? f32 : dtype; }

Value weight(const Value& x, std::string_view name, const Shape& shape,
             const Initializer& initializer) {
  return narrowed(cast(
      x.graph().variable(name, shape, initializer, {.dtype = state_dtype(x.dtype())}), x.dtype()));
}

Value by_mode(const nn::Training& training, const std::function<Value()>& if_training,
              const std::function<Value()>& otherwise) {
  if (training.is_value) return freshet::cond(training.value, if_training, otherwise);
  return training.always ? if_training() : otherwise();
}

}  // namespace internal

namespace nn {

using namespace internal;

namespace {

/// `labels`, checked to have the shape of `logits` once a run knows both; they must not broadcast.
Value matching(const Value& labels, const Value& logits) {
  return reshape_to(broadcast_to_shape(labels, shape_of(logits)), shape_of(labels));
}

Value convolution(const Value& x, std::int64_t filters, Size2 window, const Conv2dOptions& options,
                  bool transposed) {
  const std::string_view kind = transposed ? "conv2d_transpose" : "conv2d";
  const Check check(x, kind);
  const auto scope = x.graph().layer_scope(kind, options.name);
  const std::int64_t channels = channels_of(x, check);
  const std::int64_t groups = options.groups;
  check(filters > 0 && window.height > 0 && window.width > 0,
        "the filters ({}) and the window ({}x{}) must be positive", filters, window.height,
        window.width);
  check(groups > 0 && channels % groups == 0 && filters % groups == 0,
        "{} channels and {} filters do not divide into {} groups", channels, filters, groups);
  const Shape shape{window.height, window.width, (transposed ? filters : channels) / groups,
                    transposed ? channels : filters};
  const Value kernel = weight(x, "kernel", shape, options.kernel_initializer);
  const ConvOptions how{options.strides, options.padding, options.dilations, groups};
  const Value y =
      transposed ? freshet::conv2d_transpose(x, kernel, how) : freshet::conv2d(x, kernel, how);
  return options.bias ? y + weight(x, "bias", {filters}, options.bias_initializer) : y;
}

}  // namespace

Value dense(const Arg& x, std::int64_t units, const DenseOptions& options) {
  const Check check(x, "dense");
  const auto scope = x.graph().layer_scope("dense", options.name);
  check(units > 0, "the number of units must be positive, not {}", units);
  const Value y =
      matmul(x, weight(x, "kernel", {channels_of(x, check), units}, options.kernel_initializer));
  return options.bias ? y + weight(x, "bias", {units}, options.bias_initializer) : y;
}

Value conv2d(const Arg& x, std::int64_t filters, Size2 window, const Conv2dOptions& options) {
  return convolution(x, filters, window, options, false);
}

Value conv2d_transpose(const Arg& x, std::int64_t filters, Size2 window,
                       const Conv2dOptions& options) {
  return convolution(x, filters, window, options, true);
}

Value embedding(const Arg& ids, std::int64_t count, std::int64_t width,
                const EmbeddingOptions& options) {
  Graph& graph = ids.graph();
  const auto scope = graph.layer_scope("embedding", options.name);
  Check(ids, "embedding")(count > 0 && width > 0,
                          "the table's sizes must be positive, not {} by {}", count, width);
  const Variable table = graph.variable("table", {count, width}, options.initializer,
                                        {.dtype = state_dtype(options.dtype)});
  return cast(gather(table, ids), options.dtype);
}

Value dropout(const Arg& x, double rate, const Training& training) {
  const Check check(x, "dropout");
  check(is_float(x.dtype()), "it takes floats, not {}; cast first", x.dtype());
  check(rate >= 0 && rate < 1, "the rate must be at least 0 and below 1, not {}", rate);
  if (rate == 0) return identity(x);
  const auto drop = [&] {
    return select(random_uniform(x.graph(), dims(x)) < rate, 0, x * (1 / (1 - rate)));
  };
  return by_mode(training, drop, [&] { return identity(x); });
}

Value softmax_cross_entropy(const Arg& logits, const Arg& labels) {
  if (is_integer(labels.dtype())) return sparse_cross_entropy(logits, labels);
  Check(logits, "softmax_cross_entropy")(
      reconciled(labels, logits.dtype()).dtype() == logits.dtype() &&
          compatible(logits.shape(), labels.shape()),
      "labels for the logits {} must be integer classes or probabilities of that type, not {}",
      port_of(logits).type(), port_of(labels).type());
  // A masked class has a logit of -inf and a label of 0, whose product must be 0.
  const Value logs = log_softmax(logits);
  return -sum(matching(labels, logits) * select(labels == 0 && !is_finite(logs), 0, logs), -1);
}

Value sigmoid_cross_entropy(const Arg& logits, const Arg& labels) {
  Check(logits, "sigmoid_cross_entropy")(compatible(logits.shape(), labels.shape()),
                                         "the logits {} and the labels {} must have one shape",
                                         logits.shape(), labels.shape());
  // Both pieces of the softplus switch at one test, so that the gradient is right at 0 too.
  const Value x = widened(logits);
  const Value positive = x >= 0;
  return select(positive, x, 0) - (x * cast(matching(labels, x), x.dtype())) +
         log1p(exp(select(positive, -x, x)));
}

}  // namespace nn
}  // namespace freshet
