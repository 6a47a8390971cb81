// Trains or fine-tunes an image classifier and prints its accuracy, or classifies images with one.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <sstream>

#include "examples/support/image_sets.h"
#include "examples/support/report.h"

namespace fr = freshet;

namespace {

struct Own {
  examples::ImageModel model{"small"};
  std::int64_t test_images = 1'000'000;
  std::string pretrained;
  std::string onnx;
  std::string pixels = "imagenet";
  std::vector<std::string> frozen;
  std::string exported;
  std::vector<std::string> to_predict;
  std::string labels;
};

fr::Value input_for(fr::Graph& g, const examples::ImageModel& model) {
  fr::Shape shape{-1};
  shape.append(model.image);
  return g.input("images", fr::u8, shape);
}

/// All but the last layer must be there. That one is taken too if it has as many classes.
void start_from_pretrained(fr::Session& session, const Own& own) {
  fr::import_weights(session, own.pretrained, {.exclude = {own.model.head()}});
  examples::report("pretrained weights: " +
                   fr::import_weights(session, own.pretrained, {.strict = false}).text());
}

/// A bad path should not wait for the end of training.
void require_writable(const std::string& path) {
  if (fr::process_rank() > 0) return;
  if (std::filesystem::is_directory(path))
    throw fr::Error(fmt::format("cannot write \"{}\": it is a folder", path));
  const std::string trial = path + ".trial";
  fr::write_safetensors(trial, {});
  std::filesystem::remove(trial);
}

/// Layers that have been trained take smaller steps than a new one.
fr::AdamOptions adam_options(const examples::Flags& flags, const Own& own, std::int64_t steps) {
  constexpr double kGentler = 0.03;
  fr::AdamOptions options{.learning_rate = fr::schedule::cosine(flags.learning_rate, steps)};
  if (own.model.imported)
    options.groups = {{[](const fr::Variable&) { return true; }, kGentler},
                      {fr::in_scope(own.model.head()), 1 / kGentler}};
  return options;
}

void train(const examples::Flags& flags, Own& own) {
  const bool exports_onnx = examples::names_onnx_file(own.exported);
  if (!own.onnx.empty() && !own.exported.empty() && !exports_onnx)
    throw fr::Error("with --onnx, the file to --export must end in .onnx");
  if (!own.onnx.empty()) own.model.open_onnx(own.onnx, own.pixels);
  if (!own.exported.empty()) require_writable(own.exported);
  const examples::ImageSets sets =
      examples::read_image_sets(flags, own.test_images, !own.pretrained.empty(), own.model);
  const auto steps_per_epoch = static_cast<double>(*sets.train.size());
  const std::int64_t steps = flags.total_steps(steps_per_epoch);

  fr::Graph g;
  const auto precision = fr::mixed_precision(g, flags.precision);
  for (const std::string& scope : own.frozen) g.freeze(scope);
  const fr::Value images = input_for(g, own.model);
  const fr::Value labels = g.input("labels", fr::i32, {-1});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value logits = own.model.logits(images, training, flags.dropout);
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(logits, labels));
  flags.show(loss);
  const fr::Op update = fr::Adam(adam_options(flags, own, steps)).minimize(loss);
  const fr::Model network{
      {images, labels}, training, loss, update, {fr::metrics::accuracy(labels, logits)}};

  fr::Session session(g, flags.session_options());
  std::int64_t parameters = 0;
  for (const fr::Variable& variable : g.trainable_variables())
    parameters += variable.shape().elements();
  examples::report(fmt::format("{} parameters, {} training images in {} classes, {}", parameters,
                               sets.train_images, own.model.classes.size(),
                               examples::describe(session)));
  if (!own.pretrained.empty()) start_from_pretrained(session, own);
  examples::report_traffic(session, network, sets.train);

  fr::Trainer trainer(session, network);
  fr::FitOptions options = flags.fit_options(
      steps_per_epoch, {.unit = "images", .shows_epochs = false}, own.model.metadata());
  if (!flags.log_dir.empty()) options.validation = sets.test;
  trainer.fit(sets.train, options);
  if (exports_onnx) own.model.export_onnx(session, g, own.exported);
  if (!exports_onnx && !own.exported.empty()) fr::export_weights(session, own.exported);
  examples::report(fmt::format("testing on {} images", sets.test_images));
  examples::report(
      fmt::format("test accuracy: {:.4f}", trainer.evaluate(sets.test).at("accuracy")));
}

std::vector<std::string> lines_of(const std::string& path) {
  std::istringstream text(fr::data::to_utf8(fr::data::read_text(path)));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  while (!lines.empty() && lines.back().empty()) lines.pop_back();
  return lines;
}

/// The model that the checkpoint or the pretrained weights are of.
void choose_model(const examples::Flags& flags, Own& own) {
  if (!flags.checkpoint_dir.empty()) {
    own.model = examples::ImageModel::from(flags.newest_checkpoint().metadata);
  } else if (own.pretrained.empty()) {
    throw fr::Error("--predict needs weights: give --checkpoint-dir or --pretrained");
  } else if (const fr::TensorFile file = fr::read_safetensors(own.pretrained);
             file.metadata.contains("image_model")) {
    own.model = examples::ImageModel::from(file.metadata);
  } else {
    const auto bias = file.tensors.find(own.model.head() + ".bias");
    if (bias == file.tensors.end())
      throw fr::Error(fmt::format("\"{}\" has no {}.bias, so it is not of --model {}",
                                  own.pretrained, own.model.head(), own.model.name));
    own.model.fit_to_photos(examples::numbered(bias->second.size()));
  }
  if ((own.model.name == "onnx") == own.onnx.empty())
    throw fr::Error("--predict takes --onnx if, and only if, the checkpoint was trained with it");
  if (!own.onnx.empty())
    own.model.imported = examples::OnnxClassifier::read(
        own.onnx, own.model.image[0] == own.model.image[1] ? own.model.image_size : 0);
  if (own.labels.empty()) return;
  const std::size_t count = std::exchange(own.model.classes, lines_of(own.labels)).size();
  if (own.model.classes.size() != count)
    throw fr::Error(fmt::format("\"{}\" has {} lines, but the model has {} classes", own.labels,
                                own.model.classes.size(), count));
}

void predict(const examples::Flags& flags, Own& own) {
  constexpr std::size_t kShown = 5;
  choose_model(flags, own);
  fr::Graph g;
  const auto precision = fr::mixed_precision(g, flags.precision);
  const fr::Value images = input_for(g, own.model);
  const fr::Value chances = fr::softmax(own.model.logits(images, false, 0));
  fr::Session session(g, flags.session_options());
  if (flags.checkpoint_dir.empty()) {
    fr::import_weights(session, own.pretrained);
  } else {
    fr::Checkpoints(flags.checkpoint_dir).restore(session);
  }
  for (const std::string& path : own.to_predict) {
    const fr::Tensor image = own.model.load(path).reshaped(images.shape().with(0, 1));
    const std::vector<float> each = session.run({chances}, {{images, image}})[0].to_vector<float>();
    std::vector<std::size_t> order(each.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return each[i]; });
    examples::report(fr::escaped(path));
    for (const std::size_t i : std::span(order).first(std::min(kShown, order.size())))
      examples::report(fmt::format("  {:.4f}  {}", each[i], fr::escaped(own.model.classes[i])));
  }
}

}  // namespace

int main(int argc, char** argv) {
  Own own;
  std::vector<examples::ExtraFlag> extra = own.model.flags();
  extra.insert(
      extra.end(),
      {{"--test-images", "The most test images to use", &own.test_images},
       {"--pretrained", "Start from these weights: a safetensors file of timm's, or a checkpoint",
        &own.pretrained},
       {"--freeze", "Scopes to leave as they are, such as features or 'Mixed_5*'", &own.frozen},
       {"--onnx", "Fine-tune the image classifier in this file, with a new last layer", &own.onnx},
       {"--pixels",
        "How that wants them: by ImageNet's mean and deviation, from -1 to 1, to 1, or to 255",
        &own.pixels,
        {"imagenet", "centered", "unit", "raw"}},
       {"--export", "Write the result: as ONNX if it ends in .onnx, else as weights for PyTorch",
        &own.exported},
       {"--predict", "Do not train: classify these images, by --checkpoint-dir or --pretrained",
        &own.to_predict},
       {"--labels", "For --predict: a file with each class's name on a line", &own.labels}});
  return examples::run_program(
      {.name = "train_inception",
       .description = "Trains an Inception-style network on Fashion-MNIST, or on your photos.",
       .data_help = "A folder with a folder of JPEG and PNG files for each class, or with MNIST's "
                    "four IDX files",
       .defaults = examples::Flags{.data = {examples::kFashionMnist},
                                   .epochs = 1,
                                   .batch_size = 64,
                                   .learning_rate = 3e-3},
       .extra = extra},
      argc, argv, [&](const examples::Flags& flags) {
        (own.to_predict.empty() ? train : predict)(flags, own);
      });
}
