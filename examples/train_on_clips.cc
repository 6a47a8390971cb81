// Trains Inception over the frames of clips inside a loop, and prints its peak memory.
// A clip shows a Fashion-MNIST image scrolling past, and is classified by its frames' mean logits.
#include <fmt/format.h>
#include <sys/resource.h>

#include "examples/support/image_model.h"
#include "examples/support/report.h"

namespace fr = freshet;

namespace {

struct ClipFlags {
  examples::ImageModel model{"v3", 299};
  std::int64_t frames = 8;
  bool keep_activations = false;
  bool inference = false;
};

/// [frames, batch, height, width]: each frame is shifted one more pixel.
fr::Tensor scrolling(const fr::Tensor& images, std::int64_t frames) {
  fr::Shape shape{frames};
  shape.append(images.shape());
  fr::Tensor clips(fr::u8, shape);
  const std::span<const std::uint8_t> pixels = images.data<std::uint8_t>();
  std::int64_t i = 0;
  for (std::uint8_t& pixel : clips.mutable_data<std::uint8_t>()) {
    const std::int64_t column = i % shape[3];
    pixel = pixels[(i % images.size()) - column + ((column + (i / images.size())) % shape[3])];
    ++i;
  }
  return clips;
}

void run(const examples::Flags& flags, ClipFlags& clip) {
  const examples::ImageData data = examples::read_image_data(flags.data.front());
  clip.model.fit_to(data, false);
  const auto to_clips = [&](fr::data::Element batch) {
    return fr::data::Element{scrolling(batch[0], clip.frames), batch[1]};
  };
  const fr::data::Dataset batches =
      fr::data::Dataset::from_tensors({data.train.images, data.train.labels})
          .shuffle(flags.seed)
          .batch(flags.batch_size)
          .map(to_clips);
  const auto steps_per_epoch = static_cast<double>(*batches.size());
  const std::int64_t steps = flags.total_steps(steps_per_epoch);

  fr::Graph g;
  const auto precision = fr::mixed_precision(g, flags.precision);
  const fr::Shape& size = data.train.images.shape();
  const fr::Value frames = g.input("frames", fr::u8, {-1, -1, size[1], size[2]}, {.split_axis = 1});
  const fr::Value labels = g.input("labels", fr::u8, {-1});
  const fr::Value logits = fr::map_fn(
      [&](const fr::Value& frame) {
        return clip.model.logits(frame, !clip.inference, flags.dropout);
      },
      frames, {.recompute = !clip.keep_activations});
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(fr::mean(logits, 0), labels));
  flags.show(loss);
  fr::Op update = loss;
  if (!clip.inference)
    update = fr::Adam({.learning_rate = fr::schedule::cosine(flags.learning_rate, steps)})
                 .minimize(loss);

  fr::Session session(g, flags.session_options());
  fr::Trainer(session, {.inputs = {frames, labels}, .loss = loss, .train = update})
      .fit(batches, flags.fit_options(steps_per_epoch, {"frames", clip.frames, false},
                                      clip.model.metadata()));
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  examples::report(fmt::format("peak memory: {:.1f} MiB of tensors, {} MiB for the process",
                               static_cast<double>(session.memory().peak) / (1 << 20),
                               usage.ru_maxrss / 1024));
}

}  // namespace

int main(int argc, char** argv) {
  ClipFlags clip;
  std::vector<examples::ExtraFlag> extra = clip.model.flags();
  extra.push_back({"--frames", "Frames in a clip", &clip.frames});
  extra.push_back({"--keep-activations",
                   "Keep every frame's activations instead of recomputing them",
                   &clip.keep_activations});
  extra.push_back({"--inference", "Only compute the loss", &clip.inference});
  return examples::run_program(
      {.name = "train_on_clips",
       .description =
           "Trains Inception over the frames of clips inside a loop, and prints its peak memory.",
       .data_help = examples::kImageDataHelp,
       .defaults = examples::Flags{.data = {examples::kFashionMnist},
                                   .steps = 2,
                                   .batch_size = 1,
                                   .learning_rate = 1e-4},
       .extra = extra},
      argc, argv, [&](const examples::Flags& flags) { run(flags, clip); });
}
