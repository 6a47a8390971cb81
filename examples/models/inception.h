// Inception networks. Each takes NHWC images and gives logits.
#pragma once

#include <freshet/freshet.h>

namespace examples {

/// Three mixed blocks, for images of about 28x28. It has 99,402 parameters for 1 channel and 10
/// classes.
freshet::Value inception_small(const freshet::Value& images, std::int64_t classes,
                               const freshet::nn::Training& training);

}  // namespace examples
