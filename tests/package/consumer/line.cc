// Fits a line, saves it, and predicts with it in another session.
#include <freshet/freshet.h>
#include <freshet/onnx.h>
#include <freshet/testing.h>

#include <cmath>
#include <cstdio>

#include "examples/models/inception.h"

namespace fr = freshet;

int main() try {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 1});
  const fr::Value y = fr::nn::dense(x, 1);
  const fr::Op train =
      fr::Sgd({.learning_rate = 0.1}).minimize(fr::mean(fr::square(y - (3 * x) - 1)));
  fr::Session session(g, {.strategy = fr::mirrored()});
  for (int step = 0; step < 300; ++step)
    session.run({}, {{x, fr::Tensor({-1.0F, 0.0F, 2.0F}, {3, 1})}}, {train});
  fr::save_checkpoint(session, "line.safetensors");
  const fr::Interface model{.inputs = {{"x", x}}, .outputs = {{"y", y}}};
  fr::save_graph(session, "line.freshet", model);
#ifdef WITH_ONNX
  fr::export_onnx(session, "line.onnx", model);
#endif

  fr::Session later(g);
  fr::load_checkpoint(later, "line.safetensors");
  const auto value = later.run({y}, {{x, fr::Tensor({10.0F}, {1, 1})}})[0].item<float>();
  const fr::Value logits = examples::inception_small(fr::zeros(g, {1, 8, 8, 1}), 4, false, 0);
  if (const auto result = fr::testing::check_gradients({{y}, {{x, fr::Tensor({2.0F}, {1, 1})}}});
      !result)
    throw fr::Error(result.failure);
  std::printf("the line at 10 is %.3f\n", value);
  return std::abs(value - 31) < 1e-3 && later.run({logits})[0].size() == 4 ? 0 : 1;
} catch (const fr::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
