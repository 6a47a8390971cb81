// A small Inception-style network.
#include "examples/models/inception.h"
#include "examples/models/inception_layers.h"

namespace examples {

namespace fr = freshet;

namespace {

/// The widths of a block's branches: 1x1 | 1x1, 3x3 | 1x1, 3x3, 3x3 | average pool, 1x1.
struct Widths {
  int a;
  std::pair<int, int> b;
  std::pair<int, int> c;
  int d;
};

fr::Value mixed(const InceptionLayers& conv, const char* name, const fr::Value& x,
                const Widths& w) {
  const auto scope = x.graph().scope(name);
  return join({conv(x, {{"a", w.a, 1}}), conv(x, {{"b1", w.b.first, 1}, {"b2", w.b.second, 3}}),
               conv(x, {{"c1", w.c.first, 1}, {"c2", w.c.second, 3}, {"c3", w.c.second, 3}}),
               conv(smoothing_pool(x, false), {{"d", w.d, 1}})});
}

fr::Value halve(const fr::Value& x) { return fr::max_pool(x, 3, {.strides = 2, .padding = 1}); }

}  // namespace

fr::Value inception_small(const fr::Value& images, std::int64_t classes,
                          const fr::nn::Training& training, double dropout) {
  const InceptionLayers conv{training, 1e-5};
  fr::Value x = halve(conv(images, {{"stem", 32, 3}}));
  x = mixed(conv, "mixed1", x, {16, {24, 32}, {8, 16}, 16});
  x = mixed(conv, "mixed2", x, {32, {32, 48}, {16, 16}, 16});
  x = mixed(conv, "mixed3", halve(x), {48, {48, 64}, {16, 32}, 32});
  return classify(x, classes, "logits", training, dropout);
}

}  // namespace examples
