// BERT (Devlin et al., 2019).
#include "examples/models/transformer_layers.h"

namespace examples {

namespace fr = freshet;

Encoded bert(const Config& config, const fr::Value& ids, const TransformerOptions& options) {
  fr::Graph& g = ids.graph();
  const Layers layers(g, config, options, {"bert"});
  config.require(config.text("position_embedding_type", "absolute") == "absolute" &&
                     !config.flag("is_decoder", false),
                 "only an encoder with absolute positions is supported");
  const std::int64_t width = layers.width;
  const auto drop = [&](const fr::Value& x) { return layers.drop(x, "hidden_dropout_prob", 0.1); };
  const auto table = [&](const std::string& name, const char* key) {
    return layers.weight("bert/embeddings/" + name + "_embeddings/weight",
                         {config.size(key), width});
  };
  const fr::Variable words = table("word", "vocab_size");
  fr::Value x = fr::gather(words, ids);
  x += fr::gather(table("token_type", "type_vocab_size"),
                  options.segments.defined() ? options.segments : g.constant(0));
  x += fr::gather(table("position", "max_position_embeddings"), fr::range(g, fr::dim(ids, 1)));
  x = drop(layers.norm(x, "bert/embeddings/LayerNorm"));
  for (std::int64_t i = 0; i < config.size("num_hidden_layers", {}, kMostLayers); ++i) {
    const auto block = g.scope("bert/encoder/layer/" + std::to_string(i));
    const fr::Value q = layers.linear(x, "attention/self/query", width);
    const fr::Value k = layers.linear(x, "attention/self/key", width);
    const fr::Value v = layers.linear(x, "attention/self/value", width);
    const fr::Value attended = fr::nn::attend_heads(
        q, k, v, layers.heads_of(i, false, layers.rate("attention_probs_dropout_prob", 0.1)));
    x = layers.norm(x + drop(layers.linear(attended, "attention/output/dense", width)),
                    "attention/output/LayerNorm");
    const fr::Value inner =
        layers.activate(layers.linear(x, "intermediate/dense", config.size("intermediate_size")));
    x = layers.norm(x + drop(layers.linear(inner, "output/dense", width)), "output/LayerNorm");
  }
  if (layers.is_for("ForTokenClassification"))
    return {x, layers.head(drop(x), "classifier", layers.classes())};
  if (layers.is_for("ForSequenceClassification")) {
    const fr::Value pooled = fr::tanh(layers.head(fr::gather(x, 0, 1), "bert/pooler/dense", width));
    return {x, layers.head(drop(pooled), "classifier", layers.classes())};
  }
  if (!layers.is_for("ForMaskedLM") && !layers.is_for("ForPreTraining")) return {x};
  const auto head = g.scope("cls/predictions");
  const fr::Value h =
      layers.norm(layers.activate(layers.head(x, "transform/dense", width)), "transform/LayerNorm");
  const fr::Value scores = layers.unembed(h, words, "decoder", true);
  return {x, scores + g.variable(config.flag("tie_word_embeddings", true) ? "bias" : "decoder/bias",
                                 {words.shape()[0]}, 0)};
}

}  // namespace examples
