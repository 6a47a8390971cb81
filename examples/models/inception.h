// Inception networks. Each takes NHWC images and gives logits, with dropout before them.
#pragma once

#include <freshet/freshet.h>

namespace examples {

using Classifier = freshet::Value(const freshet::Value& images, std::int64_t classes,
                                  const freshet::nn::Training& training, double dropout);

/// Three mixed blocks, for images of about 28x28: 99,402 parameters for 1 channel and 10 classes.
Classifier inception_small;

/// Both have the layers, and the scope names, of the timm models of the same names. They were
/// designed for 299x299 images, and take any from `kSmallestImage` up.
Classifier inception_v3;
Classifier inception_v4;
constexpr std::int64_t kSmallestImage = 75;
/// For comparison, and likewise with timm's scope names.
Classifier resnet18;

}  // namespace examples
