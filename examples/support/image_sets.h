// The batches to train and test an image model on, from IDX files or from folders of photos.
#pragma once

#include "examples/support/image_model.h"

namespace examples {

struct ImageSets {
  freshet::data::Dataset train;
  freshet::data::Dataset test;
  std::int64_t train_images;
  std::int64_t test_images;
};

/// Reads `--data`, and fits the model to it.
ImageSets read_image_sets(const Flags& flags, std::int64_t most_tests, bool pretrained,
                          ImageModel& model);

}  // namespace examples
