// Labelled images in the four IDX files of MNIST and Fashion-MNIST.
#pragma once

#include <freshet/tensor.h>

#include <string>

namespace examples {

inline constexpr const char* kFashionMnist = "/usr/share/datasets/fashion-mnist";
inline constexpr const char* kImageDataHelp =
    "A folder with the four IDX files, named as in MNIST, gzipped or not";

struct LabelledImages {
  freshet::Tensor images;  ///< u8 [count, height, width]
  freshet::Tensor labels;  ///< u8 [count]
};

struct ImageData {
  LabelledImages train;
  LabelledImages test;
  std::int64_t classes = 0;
  /// Of the training pixels.
  double mean = 0;
  double deviation = 1;
};

/// Reads `train-*` and `t10k-*` from a folder, with or without ".gz".
ImageData read_image_data(const std::string& folder);

}  // namespace examples
