// Classifies the rows of a made-up table in f16 and reports F1, on every GPU or on the devices
// named. Usage: tabular [DEVICE...]
#include <freshet/freshet.h>

#include <iostream>
#include <random>

namespace fr = freshet;

int main(int argc, char** argv) try {
  const auto row = [](std::int64_t i) {
    std::mt19937_64 random(i);
    std::vector<float> features(8);
    for (float& feature : features) feature = std::normal_distribution<float>()(random);
    const float label = features[0] + (features[1] * features[2]) > 0.5F ? 1 : 0;
    return fr::data::Element{features, std::vector{label}};
  };
  const auto [train, validation] = fr::data::Dataset::generate(row, 2000).split(0.1);

  fr::Graph g;
  const auto precision = fr::mixed_precision(g, fr::f16);
  const fr::Value x = g.input("x", fr::f32, {-1, 8});
  const fr::Value y = g.input("y", fr::f32, {-1, 1});
  const fr::Value logit = fr::nn::dense(fr::relu(fr::nn::dense(x, 64)), 1);
  const fr::Value loss = fr::mean(fr::nn::sigmoid_cross_entropy(logit, y));
  const fr::Op step = fr::Adam({.learning_rate = 0.01}).minimize(loss);
  const fr::Metric f1 = fr::metrics::f1(y, fr::sigmoid(logit));

  fr::Session session(g, {.strategy = fr::mirrored({argv + 1, argv + argc})});
  fr::Trainer trainer(session, {.inputs = {x, y}, .loss = loss, .train = step, .metrics = {f1}});
  trainer.fit(train.shuffle(1).batch(32),
              {.epochs = 20,
               .validation = validation.batch(200),
               .callbacks = {fr::progress_bar(), fr::early_stopping({.patience = 3})}});
  const double score = trainer.evaluate(validation.batch(200)).at("f1");
  if (fr::process_rank() == 0) std::cout << "validation F1: " << score << "\n";
} catch (const std::exception& error) {
  std::cerr << "tabular: " << error.what() << "\n";
  return 1;
}
