// A small Inception-style network.
#include "examples/models/inception.h"

namespace examples {

namespace fr = freshet;

namespace {

/// The widths of a block's branches: 1x1 | 1x1, 3x3 | 1x1, 3x3, 3x3 | average pool, 1x1.
struct Widths {
  int single;
  std::pair<int, int> three;
  std::pair<int, int> twice_three;
  int pooled;
};

fr::Value conv(const fr::Value& x, int filters, int size, const char* name,
               const fr::nn::Training& training) {
  const auto scope = x.graph().scope(name);
  const fr::Value y = fr::nn::conv2d(x, filters, size, {.name = "conv", .bias = false});
  return fr::relu(fr::nn::batch_norm(y, training, {.name = "norm", .epsilon = 1e-5}));
}

fr::Value mixed(const fr::Value& x, const Widths& widths, const char* name,
                const fr::nn::Training& training) {
  const auto scope = x.graph().scope(name);
  const fr::Value a = conv(x, widths.single, 1, "a", training);
  fr::Value b = conv(x, widths.three.first, 1, "b1", training);
  b = conv(b, widths.three.second, 3, "b2", training);
  fr::Value c = conv(x, widths.twice_three.first, 1, "c1", training);
  c = conv(c, widths.twice_three.second, 3, "c2", training);
  c = conv(c, widths.twice_three.second, 3, "c3", training);
  const fr::Value d =
      conv(fr::avg_pool(x, 3, {.strides = 1, .padding = 1}), widths.pooled, 1, "d", training);
  return fr::concat({a, b, c, d}, -1);
}

fr::Value halve(const fr::Value& x) { return fr::max_pool(x, 3, {.strides = 2, .padding = 1}); }

}  // namespace

fr::Value inception_small(const fr::Value& images, std::int64_t classes,
                          const fr::nn::Training& training) {
  fr::Value x = halve(conv(images, 32, 3, "stem", training));
  x = mixed(x, {16, {24, 32}, {8, 16}, 16}, "mixed1", training);
  x = mixed(x, {32, {32, 48}, {16, 16}, 16}, "mixed2", training);
  x = mixed(halve(x), {48, {48, 64}, {16, 32}, 32}, "mixed3", training);
  return fr::nn::dense(fr::mean(x, {1, 2}), classes, {.name = "logits"});
}

}  // namespace examples
