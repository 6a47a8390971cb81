// One of the Inception networks, chosen by flags, over grey u8 images.
#pragma once

#include "examples/models/inception.h"
#include "examples/support/flags.h"
#include "examples/support/image_data.h"

namespace examples {

struct ImageModel {
  std::string name;
  /// What v3 and v4 resize their images to.
  std::int64_t image_size;

  /// `--model` and `--image-size`, which set the fields.
  std::vector<ExtraFlag> flags();
  /// From [batch, height, width] images like those of `data`.
  freshet::Value logits(const freshet::Value& images, const ImageData& data,
                        const freshet::nn::Training& training, double dropout) const;
};

}  // namespace examples
