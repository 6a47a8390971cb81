// ResNet-18 (He et al., 2015).
#include "examples/models/inception.h"
#include "examples/models/inception_layers.h"

namespace examples {

namespace fr = freshet;

fr::Value resnet18(const fr::Value& images, std::int64_t classes, const fr::nn::Training& training,
                   double dropout) {
  const auto layer = [&](const fr::Value& x, const char* conv, const char* norm, int filters,
                         int window, int stride) {
    return fr::nn::batch_norm(
        fr::nn::conv2d(x, filters, window,
                       {.name = conv, .strides = stride, .padding = window / 2, .bias = false}),
        training, {.name = norm, .epsilon = 1e-5});
  };
  fr::Value x = fr::max_pool(fr::relu(layer(images, "conv1", "bn1", 64, 7, 2)), 3,
                             {.strides = 2, .padding = 1});
  for (int block = 0; block < 8; ++block) {
    const auto scope = x.graph().scope("layer" + std::to_string(1 + (block / 2)) + "/" +
                                       std::to_string(block % 2));
    const int filters = 64 << (block / 2);
    const int stride = block > 0 && block % 2 == 0 ? 2 : 1;
    const fr::Value inner = fr::relu(layer(x, "conv1", "bn1", filters, 3, stride));
    const fr::Value change = layer(inner, "conv2", "bn2", filters, 3, 1);
    x = fr::relu(change +
                 (stride == 1 ? x : layer(x, "downsample/0", "downsample/1", filters, 1, 2)));
  }
  return classify(x, classes, "fc", training, dropout);
}

}  // namespace examples
