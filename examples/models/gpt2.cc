// GPT-2 (Radford et al., 2019).
#include "examples/models/transformer_layers.h"

namespace examples {

namespace fr = freshet;

fr::Value gpt2(const Config& config, const fr::Value& ids, const TransformerOptions& options) {
  fr::Graph& g = ids.graph();
  const Layers layers(
      g, config, options,
      {"gpt2", "n_embd", "n_head", "layer_norm_epsilon", 1e-5, "activation_function", "gelu_new"});
  config.require(config.flag("scale_attn_weights", true) &&
                     !config.flag("scale_attn_by_inverse_layer_idx", false),
                 "only the usual scale of attention is supported");
  const std::int64_t width = layers.width;
  const fr::Variable words =
      layers.weight("transformer/wte/weight", {config.size("vocab_size"), width});
  const fr::Variable places =
      layers.weight("transformer/wpe/weight", {config.size("n_positions"), width});
  fr::Value x = layers.drop(fr::gather(words, ids) + fr::gather(places, layers.positions(ids)),
                            "embd_pdrop", 0.1);
  for (std::int64_t i = 0; i < config.size("n_layer", {}, kMostLayers); ++i) {
    const auto block = g.scope("transformer/h/" + std::to_string(i));
    const fr::Values parts =
        fr::split(layers.linear(layers.norm(x, "ln_1"), "attn/c_attn", 3 * width), 3, -1);
    const fr::Value attended = fr::nn::attend_heads(
        parts[0], parts[1], parts[2], layers.heads_of(i, true, layers.rate("attn_pdrop", 0.1)));
    x += layers.drop(layers.linear(attended, "attn/c_proj", width), "resid_pdrop", 0.1);
    const fr::Value inner =
        layers.linear(layers.norm(x, "ln_2"), "mlp/c_fc", config.size("n_inner", 4 * width));
    x +=
        layers.drop(layers.linear(layers.activate(inner), "mlp/c_proj", width), "resid_pdrop", 0.1);
  }
  return layers.unembed(layers.norm(x, "transformer/ln_f"), words, "lm_head", true);
}

}  // namespace examples
