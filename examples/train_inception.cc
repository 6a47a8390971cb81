// Trains an Inception-style network on Fashion-MNIST, and prints its accuracy on the test images.
#include <fmt/format.h>

#include "examples/models/image_model.h"
#include "examples/support/report.h"

namespace fr = freshet;

namespace {

void train(const examples::Flags& flags, const examples::ImageModel& model,
           std::int64_t test_images) {
  const examples::ImageData data = examples::read_image_data(flags.data.front());
  const fr::data::Dataset batches =
      fr::data::Dataset::from_tensors({data.train.images, data.train.labels})
          .shuffle(flags.seed)
          .batch(flags.batch_size)
          .prefetch();
  const fr::data::Dataset tests =
      fr::data::Dataset::from_tensors({data.test.images, data.test.labels}).take(test_images);
  const std::int64_t steps = flags.total_steps(static_cast<double>(*batches.size()));

  fr::Graph g;
  const auto precision = fr::mixed_precision(g, flags.precision);
  const fr::Value images = g.input("images", fr::u8, data.train.images.shape().with(0, -1));
  const fr::Value labels = g.input("labels", fr::u8, {-1});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value logits = model.logits(images, data, training, flags.dropout);
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(logits, labels));
  const fr::Op update =
      fr::Adam({.learning_rate = fr::schedule::cosine(flags.learning_rate, steps)}).minimize(loss);

  fr::Session session(g, flags.session_options());
  std::int64_t parameters = 0;
  for (const fr::Variable& variable : g.trainable_variables())
    parameters += variable.shape().elements();
  examples::report(fmt::format("{} parameters, {} training images in {} classes, {}", parameters,
                               data.train.labels.size(), data.classes,
                               examples::describe(session)));

  const fr::Model network{
      {images, labels}, training, loss, update, {fr::metrics::accuracy(labels, logits)}};
  if (const auto first = batches.iterate()()) examples::report_traffic(session, network, *first);
  fr::Trainer trainer(session, network);
  trainer.fit(
      batches,
      {.steps = steps, .callbacks = {fr::progress_bar({.unit = "images", .shows_epochs = false})}});
  examples::report(fmt::format("testing on {} images", *tests.size()));
  examples::report(
      fmt::format("test accuracy: {:.4f}",
                  trainer.evaluate(tests.batch(flags.batch_size).prefetch()).at("accuracy")));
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
