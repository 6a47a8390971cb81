// One of the Inception networks, chosen by flags.
#include "examples/models/image_model.h"

#include <fmt/format.h>

namespace examples {

namespace fr = freshet;

std::vector<ExtraFlag> ImageModel::flags() {
  return {
      {"--model", "The network", &name, {"small", "v3", "v4"}},
      {"--image-size", fmt::format("What v3 and v4 resize images to, {} or more", kSmallestImage),
       &image_size}};
}

fr::Value ImageModel::logits(const fr::Value& images, const ImageData& data,
                             const fr::nn::Training& training, double dropout) const {
  const fr::Value grey =
      (fr::expand_dims(fr::cast(images, fr::f32), -1) - data.mean) / data.deviation;
  if (name == "small") return inception_small(grey, data.classes, training, dropout);
  if (image_size < kSmallestImage) {
    throw fr::Error(
        fmt::format("--image-size must be at least {}, not {}", kSmallestImage, image_size));
  }
  const fr::Value resized = fr::resize(grey, image_size);
  return (name == "v3" ? inception_v3 : inception_v4)(fr::concat({resized, resized, resized}, -1),
                                                      data.classes, training, dropout);
}

}  // namespace examples
