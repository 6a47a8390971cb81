// Fits sin x with a small network that has a batch norm, on every GPU or on the devices named.
// Usage: sine [DEVICE...]
#include <freshet/freshet.h>

#include <cmath>
#include <iostream>
#include <numbers>
#include <random>

namespace fr = freshet;

int main(int argc, char** argv) try {
  std::mt19937 random(1);
  std::vector<float> angles(1100);
  for (float& angle : angles)
    angle = std::uniform_real_distribution<float>(0, 2 * std::numbers::pi_v<float>)(random);
  const auto with_sine = [](fr::data::Element x) {
    return fr::data::Element{x[0], fr::Tensor({std::sin(x[0].item<float>())}, {1})};
  };
  const auto [train, test] =
      fr::data::Dataset::from_tensors({fr::Tensor(angles, {1100, 1})}).map(with_sine).split(0.1);

  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 1});
  const fr::Value y = g.input("y", fr::f32, {-1, 1});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value h = fr::nn::batch_norm(fr::tanh(fr::nn::dense(x, 20)), training);
  const fr::Value loss = fr::mean(fr::square(fr::nn::dense(fr::tanh(fr::nn::dense(h, 20)), 1) - y));
  const fr::Op step = fr::Sgd({.learning_rate = 0.1}).minimize(loss);

  fr::Session session(g, {.strategy = fr::mirrored({argv + 1, argv + argc})});
  fr::Trainer trainer(session, {{x, y}, training, loss, step});
  trainer.fit(train.repeat().batch(10), {.steps = 1000, .callbacks = {fr::progress_bar()}});
  const double error = trainer.evaluate(test.batch(100)).at("loss");
  if (fr::process_rank() == 0) std::cout << "held-out squared error: " << error << "\n";
} catch (const std::exception& error) {
  std::cerr << "sine: " << error.what() << "\n";
  return 1;
}
