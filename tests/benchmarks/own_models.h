// Models as a user would write them from ops.
#pragma once

#include <freshet/freshet.h>

namespace own {

namespace fr = freshet;

/// The states of a GRU over [time, batch, features], with the reset gate before the product.
inline fr::Value gru(const fr::Value& sequence, std::int64_t units, bool reverse = false) {
  fr::Graph& g = sequence.graph();
  const auto weight = [&](const char* name, std::int64_t columns) {
    return g.variable(name, {sequence.shape()[2] + units, columns}, fr::init::uniform(-0.2, 0.2),
                      {.dtype = sequence.dtype()});
  };
  const fr::Variable for_gates = weight("gates", 2 * units);
  const fr::Variable for_candidate = weight("candidate", units);
  const auto cell = [&](const fr::Value& h, const fr::Value& x) {
    const fr::Value gates = fr::sigmoid(fr::matmul(fr::concat({x, h}, 1), for_gates));
    const fr::Value reset = fr::slice(gates, 1, {0, units});
    const fr::Value keep = fr::slice(gates, 1, {units, 2 * units});
    const fr::Value candidate = fr::tanh(fr::matmul(fr::concat({x, reset * h}, 1), for_candidate));
    return (keep * h) + ((1 - keep) * candidate);
  };
  return fr::scan(cell, sequence, fr::zeros(g, {fr::dim(sequence, 1), units}, sequence.dtype()),
                  {.reverse = reverse});
}

/// The logits of a residual network whose blocks double the channels and halve the image in turn.
inline fr::Value resnet(const fr::Value& images, std::int64_t width, int blocks,
                        std::int64_t classes, const fr::nn::Training& training = true) {
  const auto layer = [&](const fr::Value& x, std::int64_t filters, std::int64_t window,
                         std::int64_t stride) {
    return fr::nn::batch_norm(
        fr::nn::conv2d(x, filters, window,
                       {.strides = stride, .padding = fr::Padding::same, .bias = false}),
        training);
  };
  fr::Value x = fr::relu(layer(images, width, 3, 1));
  for (int block = 0; block < blocks; ++block, width *= 2) {
    const fr::Value shortcut = block == 0 ? x : layer(x, width, 1, 2);
    x = fr::relu(layer(fr::relu(layer(x, width, 3, block == 0 ? 1 : 2)), width, 3, 1) + shortcut);
  }
  return fr::nn::dense(fr::mean(x, {1, 2}), classes);
}

}  // namespace own
