// time_import RESNET50.onnx: times training steps of torchvision's ResNet-50, exported with its
// norms, in turn with those of the same network written in the API.
#include <freshet/freshet.h>
#include <freshet/onnx.h>

#include <algorithm>
#include <cmath>
#include <iostream>

namespace fr = freshet;

namespace {

constexpr std::int64_t kBatch = 8;
constexpr int kRounds = 21;

fr::Value resnet50(const fr::Value& images, const fr::Value& training) {
  const auto layer = [&](const fr::Value& x, int filters, int window, int stride) {
    return fr::nn::batch_norm(
        fr::nn::conv2d(x, filters, window,
                       {.strides = stride, .padding = window / 2, .bias = false}),
        training);
  };
  fr::Value x = fr::max_pool(fr::relu(layer(images, 64, 7, 2)), 3, {.strides = 2, .padding = 1});
  for (int width = 64; const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      const int stride = block == 0 && width > 64 ? 2 : 1;
      const fr::Value inner = fr::relu(layer(fr::relu(layer(x, width, 1, 1)), width, 3, stride));
      const fr::Value change = layer(inner, 4 * width, 1, 1);
      x = fr::relu(change + (block == 0 ? layer(x, 4 * width, 1, stride) : x));
    }
    width *= 2;
  }
  return fr::nn::dense(fr::mean(x, {1, 2}), 1000);
}

struct Contender {
  Contender(const fr::Shape& shape,
            const std::function<fr::Value(const fr::Value&, const fr::Value&)>& build) {
    const fr::Value images = graph.input("images", fr::f32, shape.with(0, -1));
    const fr::Value labels = graph.input("labels", fr::i32, {-1});
    const fr::Value training = graph.input("training", fr::boolean, {});
    const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(build(images, training), labels));
    for (const fr::Variable& variable : graph.trainable_variables())
      weights += variable.shape().elements();
    step = session.prepare({loss}, {images, labels, training},
                           {fr::Sgd({.learning_rate = 1e-3, .momentum = 0.9}).minimize(loss)});
    feeds = {session.run({fr::random_normal(graph, shape)})[0], fr::Tensor(fr::i32, {kBatch}),
             true};
    seconds();
  }

  double seconds() {
    const auto start = std::chrono::steady_clock::now();
    step(feeds);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  fr::Graph graph;
  fr::Session session{graph};
  fr::Step step;
  std::vector<fr::Tensor> feeds;
  std::int64_t weights = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw fr::Error("give a model");
  Contender written({kBatch, 224, 224, 3}, resnet50);
  Contender imported(
      {kBatch, 3, 224, 224}, [&](const fr::Value& images, const fr::Value& training) {
        return fr::import_onnx(images.graph(), argv[1],
                               {.inputs = {{"images", images}}, .training = training})
            .outputs[0]
            .second;
      });
  if (written.weights != imported.weights) throw fr::Error("the two have other numbers of weights");
  std::vector<double> ratios;
  double best = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    const double own = written.seconds();
    best = std::min(best, own);
    ratios.push_back(imported.seconds() / own);
  }
  std::ranges::sort(ratios);
  std::cout << "an imported ResNet-50's step takes " << ratios[kRounds / 2]
            << " times as long (quartiles " << ratios[kRounds / 4] << " to "
            << ratios[3 * kRounds / 4] << "); the written one's best is " << best << " s\n";
  return ratios[kRounds / 2] > 1.05 ? 1 : 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
