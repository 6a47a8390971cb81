// Inception-v3 (Szegedy et al., 2015), without the auxiliary head.
#include "examples/models/inception.h"
#include "examples/models/inception_layers.h"

namespace examples {

namespace fr = freshet;

namespace {

fr::Value pooled_branch(const InceptionLayers& conv, const fr::Value& x, int filters) {
  return conv(smoothing_pool(x, true), {{"branch_pool", filters, 1}});
}

fr::Value block_35(const InceptionLayers& conv, const char* name, const fr::Value& x, int pooled) {
  const auto scope = x.graph().scope(name);
  return join(
      {conv(x, {{"branch1x1", 64, 1}}), conv(x, {{"branch5x5_1", 48, 1}, {"branch5x5_2", 64, 5}}),
       conv(x, {{"branch3x3dbl_1", 64, 1}, {"branch3x3dbl_2", 96, 3}, {"branch3x3dbl_3", 96, 3}}),
       pooled_branch(conv, x, pooled)});
}

fr::Value reduce_to_17(const InceptionLayers& conv, const char* name, const fr::Value& x) {
  const auto scope = x.graph().scope(name);
  return join({conv(x, {{"branch3x3", 384, 3, Conv::halving}}),
               conv(x, {{"branch3x3dbl_1", 64, 1},
                        {"branch3x3dbl_2", 96, 3},
                        {"branch3x3dbl_3", 96, 3, Conv::halving}}),
               halving_pool(x)});
}

fr::Value block_17(const InceptionLayers& conv, const char* name, const fr::Value& x, int inner) {
  const auto scope = x.graph().scope(name);
  return join({conv(x, {{"branch1x1", 192, 1}}),
               conv(x, {{"branch7x7_1", inner, 1},
                        {"branch7x7_2", inner, {1, 7}},
                        {"branch7x7_3", 192, {7, 1}}}),
               conv(x, {{"branch7x7dbl_1", inner, 1},
                        {"branch7x7dbl_2", inner, {7, 1}},
                        {"branch7x7dbl_3", inner, {1, 7}},
                        {"branch7x7dbl_4", inner, {7, 1}},
                        {"branch7x7dbl_5", 192, {1, 7}}}),
               pooled_branch(conv, x, 192)});
}

fr::Value reduce_to_8(const InceptionLayers& conv, const char* name, const fr::Value& x) {
  const auto scope = x.graph().scope(name);
  return join({conv(x, {{"branch3x3_1", 192, 1}, {"branch3x3_2", 320, 3, Conv::halving}}),
               conv(x, {{"branch7x7x3_1", 192, 1},
                        {"branch7x7x3_2", 192, {1, 7}},
                        {"branch7x7x3_3", 192, {7, 1}},
                        {"branch7x7x3_4", 192, 3, Conv::halving}}),
               halving_pool(x)});
}

fr::Value block_8(const InceptionLayers& conv, const char* name, const fr::Value& x) {
  const auto scope = x.graph().scope(name);
  const fr::Value once = conv(x, {{"branch3x3_1", 384, 1}});
  const fr::Value twice = conv(x, {{"branch3x3dbl_1", 448, 1}, {"branch3x3dbl_2", 384, 3}});
  return join({conv(x, {{"branch1x1", 320, 1}}), conv(once, {{"branch3x3_2a", 384, {1, 3}}}),
               conv(once, {{"branch3x3_2b", 384, {3, 1}}}),
               conv(twice, {{"branch3x3dbl_3a", 384, {1, 3}}}),
               conv(twice, {{"branch3x3dbl_3b", 384, {3, 1}}}), pooled_branch(conv, x, 192)});
}

}  // namespace

fr::Value inception_v3(const fr::Value& images, std::int64_t classes,
                       const fr::nn::Training& training, double dropout) {
  const InceptionLayers conv{training};
  fr::Value x = conv(images, {{"Conv2d_1a_3x3", 32, 3, Conv::halving},
                              {"Conv2d_2a_3x3", 32, 3, Conv::valid},
                              {"Conv2d_2b_3x3", 64, 3}});
  x = conv(halving_pool(x), {{"Conv2d_3b_1x1", 80, 1}, {"Conv2d_4a_3x3", 192, 3, Conv::valid}});
  x = block_35(conv, "Mixed_5b", halving_pool(x), 32);
  x = block_35(conv, "Mixed_5c", x, 64);
  x = block_35(conv, "Mixed_5d", x, 64);
  x = reduce_to_17(conv, "Mixed_6a", x);
  x = block_17(conv, "Mixed_6b", x, 128);
  x = block_17(conv, "Mixed_6c", x, 160);
  x = block_17(conv, "Mixed_6d", x, 160);
  x = block_17(conv, "Mixed_6e", x, 192);
  x = reduce_to_8(conv, "Mixed_7a", x);
  x = block_8(conv, "Mixed_7b", x);
  x = block_8(conv, "Mixed_7c", x);
  return classify(x, classes, "fc", training, dropout);
}

}  // namespace examples
