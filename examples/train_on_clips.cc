// Trains Inception over the frames of clips inside a loop, and prints its peak memory.
// A clip shows a Fashion-MNIST image scrolling past, and is classified by its frames' mean logits.
#include <fmt/format.h>
#include <sys/resource.h>

#include "examples/models/image_model.h"
#include "examples/support/progress.h"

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

void run(const examples::Flags& flags, const ClipFlags& clip) {
  const examples::ImageData data = examples::read_image_data(flags.data.front());
  fr::data::Batches batches({data.train.images, data.train.labels},
                            {.size = flags.batch_size, .shuffle = true, .seed = flags.seed});
  const std::int64_t steps = flags.total_steps(static_cast<double>(batches.count()));

  fr::Graph g;
  const fr::Shape& size = data.train.images.shape();
  const fr::Value frames = g.input("frames", fr::u8, {-1, -1, size[1], size[2]});
  const fr::Value labels = g.input("labels", fr::u8, {-1});
  const fr::Value logits = fr::map_fn(
      [&](const fr::Value& frame) { return clip.model.logits(frame, data, !clip.inference); },
      frames, {.recompute = !clip.keep_activations});
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(fr::mean(logits, 0), labels));
  fr::Op update;
  if (!clip.inference)
    update = fr::Adam({.learning_rate = fr::schedule::cosine(flags.learning_rate, steps)})
                 .minimize(loss);

  fr::Session session(g, flags.session_options());
  const fr::Step step = session.prepare({loss}, {frames, labels}, {update});
  examples::Progress progress(steps, "frames");
  for (std::int64_t i = 0; i < steps; ++i) {
    const std::vector<fr::Tensor> batch = batches.next();
    progress.step(step({scrolling(batch[0], clip.frames), batch[1]})[0].item<double>(),
                  clip.frames * batch[1].size());
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  fmt::print("peak memory: {:.1f} MiB of tensors, {} MiB for the process\n",
             static_cast<double>(session.memory().peak) / (1 << 20), usage.ru_maxrss / 1024);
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
