// The pieces that the Inception networks are made of.
#include "examples/models/inception_layers.h"

#include <cmath>

namespace examples {

namespace fr = freshet;

namespace {

/// Uniform within 1 / sqrt(fan in). A norm undoes the weights' scale, so small ones only learn
/// faster.
fr::Value small_weights(fr::Graph& graph, const fr::Shape& shape, fr::DType dtype) {
  const double limit = 1 / std::sqrt(static_cast<double>(shape.axes(0, 3).elements()));
  return fr::init::uniform(-limit, limit)(graph, shape, dtype);
}

}  // namespace

fr::Value InceptionLayers::operator()(fr::Value x, std::initializer_list<Conv> convolutions) const {
  for (const Conv& conv : convolutions) {
    const auto scope = x.graph().scope(conv.name);
    x = fr::nn::conv2d(x, conv.filters, conv.window,
                       {.name = "conv",
                        .strides = conv.kind == Conv::halving ? 2 : 1,
                        .padding = conv.kind == Conv::same ? fr::Padding::same : fr::Padding::valid,
                        .bias = false,
                        .kernel_initializer = small_weights});
    x = fr::relu(fr::nn::batch_norm(x, training, {.name = "bn", .epsilon = epsilon}));
  }
  return x;
}

fr::Value halving_pool(const fr::Value& x) { return fr::max_pool(x, 3, {.strides = 2}); }

fr::Value smoothing_pool(const fr::Value& x, bool count_padding) {
  return fr::avg_pool(x, 3, {.strides = 1, .padding = 1, .count_padding = count_padding});
}

fr::Value join(const fr::Values& branches) { return fr::concat(branches, -1); }

fr::Value classify(const fr::Value& x, std::int64_t classes, const std::string& name,
                   const fr::nn::Training& training, double dropout) {
  return fr::nn::dense(fr::nn::dropout(fr::mean(x, {1, 2}), dropout, training), classes,
                       {.name = name});
}

}  // namespace examples
