// Trains an Inception-style network on Fashion-MNIST, and prints its accuracy on the test images.
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "examples/models/image_model.h"
#include "examples/support/progress.h"

namespace fr = freshet;

namespace {

void train(const examples::Flags& flags, const examples::ImageModel& model,
           std::int64_t test_images) {
  const examples::ImageData data = examples::read_image_data(flags.data.front());
  fr::data::Batches batches({data.train.images, data.train.labels},
                            {.size = flags.batch_size, .shuffle = true, .seed = flags.seed});
  const std::int64_t steps = flags.total_steps(static_cast<double>(batches.count()));

  fr::Graph g;
  const fr::Value images = g.input("images", fr::u8, data.train.images.shape().with(0, -1));
  const fr::Value labels = g.input("labels", fr::u8, {-1});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value logits = model.logits(images, data, training);
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(logits, labels));
  const fr::Value correct =
      fr::sum(fr::cast(fr::argmax(logits) == fr::cast(labels, fr::i64), fr::i64));
  const fr::Op update =
      fr::Adam({.learning_rate = fr::schedule::cosine(flags.learning_rate, steps)}).minimize(loss);

  fr::Session session(g, flags.session_options());
  std::int64_t parameters = 0;
  for (const fr::Variable& variable : g.trainable_variables())
    parameters += variable.shape().elements();
  fmt::print("{} parameters, {} training images in {} classes, {}, {} threads\n", parameters,
             data.train.labels.size(), data.classes, session.device(), session.threads());

  const fr::Step train_step = session.prepare({loss}, {images, labels, training}, {update});
  examples::Progress progress(steps, "images");
  const auto stage = [&] {
    const std::vector<fr::Tensor> batch = batches.next();
    return std::pair{train_step.stage({batch[0], batch[1], true}), batch[1].size()};
  };
  auto next = stage();
  for (std::int64_t step = 0; step < steps; ++step) {
    const auto [run, size] = std::exchange(next, stage());
    progress.step(run()[0].item<double>(), size);
  }

  const fr::Step test_step = session.prepare({correct}, {images, labels, training});
  const std::int64_t count = std::min(test_images, data.test.labels.size());
  fmt::print("testing on {} images\n", count);
  std::fflush(stdout);
  fr::data::Batches tests({data.test.images.rows(0, count), data.test.labels.rows(0, count)},
                          {.size = flags.batch_size});
  double right = 0;
  for (std::int64_t i = 0; i < tests.count(); ++i) {
    const std::vector<fr::Tensor> batch = tests.next();
    right += test_step({batch[0], batch[1], false})[0].item<double>();
  }
  fmt::print("test accuracy: {:.4f}\n", right / static_cast<double>(count));
}

}  // namespace

int main(int argc, char** argv) {
  examples::ImageModel model{"small", examples::kSmallestImage};
  std::int64_t test_images = 1'000'000;
  std::vector<examples::ExtraFlag> extra = model.flags();
  extra.push_back({"--test-images", "The most test images to use", &test_images});
  return examples::run_program(
      {.name = "train_inception",
       .description = "Trains an Inception-style network on Fashion-MNIST.",
       .data_help = examples::kImageDataHelp,
       .defaults = examples::Flags{.data = {examples::kFashionMnist},
                                   .epochs = 1,
                                   .batch_size = 64,
                                   .learning_rate = 3e-3},
       .extra = extra},
      argc, argv, [&](const examples::Flags& flags) { train(flags, model, test_images); });
}
