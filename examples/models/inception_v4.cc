// Inception-v4 (Szegedy et al., 2016).
#include "examples/models/inception.h"
#include "examples/models/inception_layers.h"

namespace examples {

namespace fr = freshet;

namespace {

fr::Value pooled_branch(const InceptionLayers& conv, const fr::Value& x, int filters) {
  return conv(smoothing_pool(x, false), {{"branch3/1", filters, 1}});
}

fr::Value reduce_to_73(const InceptionLayers& conv, const fr::Value& x) {
  return join({halving_pool(x), conv(x, {{"conv", 96, 3, Conv::halving}})});
}

fr::Value reduce_to_71(const InceptionLayers& conv, const fr::Value& x) {
  return join({conv(x, {{"branch0/0", 64, 1}, {"branch0/1", 96, 3, Conv::valid}}),
               conv(x, {{"branch1/0", 64, 1},
                        {"branch1/1", 64, {1, 7}},
                        {"branch1/2", 64, {7, 1}},
                        {"branch1/3", 96, 3, Conv::valid}})});
}

fr::Value reduce_to_35(const InceptionLayers& conv, const fr::Value& x) {
  return join({conv(x, {{"conv", 192, 3, Conv::halving}}), halving_pool(x)});
}

fr::Value block_35(const InceptionLayers& conv, const fr::Value& x) {
  return join({conv(x, {{"branch0", 96, 1}}), conv(x, {{"branch1/0", 64, 1}, {"branch1/1", 96, 3}}),
               conv(x, {{"branch2/0", 64, 1}, {"branch2/1", 96, 3}, {"branch2/2", 96, 3}}),
               pooled_branch(conv, x, 96)});
}

fr::Value reduce_to_17(const InceptionLayers& conv, const fr::Value& x) {
  return join(
      {conv(x, {{"branch0", 384, 3, Conv::halving}}),
       conv(x,
            {{"branch1/0", 192, 1}, {"branch1/1", 224, 3}, {"branch1/2", 256, 3, Conv::halving}}),
       halving_pool(x)});
}

fr::Value block_17(const InceptionLayers& conv, const fr::Value& x) {
  return join(
      {conv(x, {{"branch0", 384, 1}}),
       conv(x, {{"branch1/0", 192, 1}, {"branch1/1", 224, {1, 7}}, {"branch1/2", 256, {7, 1}}}),
       conv(x, {{"branch2/0", 192, 1},
                {"branch2/1", 192, {7, 1}},
                {"branch2/2", 224, {1, 7}},
                {"branch2/3", 224, {7, 1}},
                {"branch2/4", 256, {1, 7}}}),
       pooled_branch(conv, x, 128)});
}

fr::Value reduce_to_8(const InceptionLayers& conv, const fr::Value& x) {
  return join({conv(x, {{"branch0/0", 192, 1}, {"branch0/1", 192, 3, Conv::halving}}),
               conv(x, {{"branch1/0", 256, 1},
                        {"branch1/1", 256, {1, 7}},
                        {"branch1/2", 320, {7, 1}},
                        {"branch1/3", 320, 3, Conv::halving}}),
               halving_pool(x)});
}

fr::Value block_8(const InceptionLayers& conv, const fr::Value& x) {
  const fr::Value shallow = conv(x, {{"branch1_0", 384, 1}});
  const fr::Value deep =
      conv(x, {{"branch2_0", 384, 1}, {"branch2_1", 448, {3, 1}}, {"branch2_2", 512, {1, 3}}});
  return join({conv(x, {{"branch0", 256, 1}}), conv(shallow, {{"branch1_1a", 256, {1, 3}}}),
               conv(shallow, {{"branch1_1b", 256, {3, 1}}}),
               conv(deep, {{"branch2_3a", 256, {1, 3}}}), conv(deep, {{"branch2_3b", 256, {3, 1}}}),
               pooled_branch(conv, x, 256)});
}

}  // namespace

fr::Value inception_v4(const fr::Value& images, std::int64_t classes,
                       const fr::nn::Training& training, double dropout) {
  const InceptionLayers conv{training};
  fr::Value x = conv(images, {{"features/0", 32, 3, Conv::halving},
                              {"features/1", 32, 3, Conv::valid},
                              {"features/2", 64, 3}});
  int index = 3;
  for (const auto& [block, count] : {std::pair{&reduce_to_73, 1},
                                     {reduce_to_71, 1},
                                     {reduce_to_35, 1},
                                     {block_35, 4},
                                     {reduce_to_17, 1},
                                     {block_17, 7},
                                     {reduce_to_8, 1},
                                     {block_8, 3}}) {
    for (int i = 0; i < count; ++i) {
      const auto scope = x.graph().scope("features/" + std::to_string(index++));
      x = block(conv, x);
    }
  }
  return classify(x, classes, "last_linear", training, dropout);
}

}  // namespace examples
