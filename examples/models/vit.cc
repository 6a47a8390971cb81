// The vision transformer (Dosovitskiy et al., 2021).
#include "examples/models/transformer_layers.h"

namespace examples {

namespace fr = freshet;

Encoded vit(const Config& config, const fr::Value& images, const TransformerOptions& options) {
  fr::Graph& g = images.graph();
  const Layers layers(g, config, options, {"vit"});
  const std::int64_t width = layers.width;
  const std::int64_t patch = config.size("patch_size");
  const std::int64_t side = config.size("image_size");
  const bool bias = config.flag("qkv_bias", true);
  config.require(
      images.rank() == 4 &&
          images.shape().with(0, 1) == fr::Shape{1, side, side, config.size("num_channels", 3)},
      "its image_size and num_channels do not fit NHWC images of " + to_string(images.shape()));
  const auto drop = [&](const fr::Value& x) { return layers.drop(x, "hidden_dropout_prob", 0); };
  const fr::Size batch = fr::dim(images, 0);
  const std::int64_t count = (side / patch) * (side / patch);
  const fr::Value patches = fr::nn::conv2d(
      images, width, patch,
      {.name = "vit/embeddings/patch_embeddings/projection", .strides = patch, .padding = 0});
  const fr::Value first =
      fr::broadcast_to(layers.weight("vit/embeddings/cls_token", {1, 1, width}), {batch, 1, width});
  fr::Value x = fr::concat({first, fr::reshape(patches, {batch, count, width})}, 1);
  x = drop(x + layers.weight("vit/embeddings/position_embeddings", {1, count + 1, width}));
  for (std::int64_t i = 0; i < config.size("num_hidden_layers", {}, kMostLayers); ++i) {
    const auto block = g.scope("vit/encoder/layer/" + std::to_string(i));
    fr::Value h = layers.norm(x, "layernorm_before");
    const fr::Value q = layers.linear(h, "attention/attention/query", width, bias);
    const fr::Value k = layers.linear(h, "attention/attention/key", width, bias);
    const fr::Value v = layers.linear(h, "attention/attention/value", width, bias);
    h = fr::nn::attend_heads(
        q, k, v, layers.heads_of(i, false, layers.rate("attention_probs_dropout_prob", 0)));
    x += drop(layers.linear(h, "attention/output/dense", width));
    h = layers.linear(layers.norm(x, "layernorm_after"), "intermediate/dense",
                      config.size("intermediate_size"));
    x += drop(layers.linear(layers.activate(h), "output/dense", width));
  }
  x = layers.norm(x, "vit/layernorm");
  if (!layers.is_for("ForImageClassification")) return {x};
  return {x, layers.head(fr::gather(x, 0, 1), "classifier", layers.classes())};
}

}  // namespace examples
