// Llama (Touvron et al., 2023), and the decoders that have its layout, such as SmolLM.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "examples/models/transformer_layers.h"

namespace examples {

namespace fr = freshet;

namespace {

/// Of the rotary angles. A model for long texts slows all or, as Llama 3 does, the slow ones.
std::vector<double> frequencies(const Config& config, std::int64_t head_width) {
  const std::string rope =
      config.keys_in("rope_scaling").empty() ? "rope_parameters/" : "rope_scaling/";
  const std::string kind = config.text(rope + "rope_type", config.text(rope + "type", "default"));
  const double base = config.number(rope + "rope_theta", config.number("rope_theta", 10000));
  const double factor = kind == "default" ? 1 : config.number(rope + "factor");
  config.require(kind == "default" || kind == "linear" || kind == "llama3",
                 "its rope_type \"" + kind + "\" is not supported");
  config.require(
      config.number(rope + "partial_rotary_factor", config.number("partial_rotary_factor", 1)) == 1,
      "partial_rotary_factor is not supported");
  config.require(head_width % 2 == 0 && base > 0 && factor > 0,
                 "its heads' width must be even, and its rope_theta and factor positive");
  std::vector<double> all;
  for (std::int64_t i = 0; i < head_width; i += 2) {
    const double plain = std::pow(base, -static_cast<double>(i) / static_cast<double>(head_width));
    double kept = 0;
    if (kind == "llama3") {
      const double turns =
          config.number(rope + "original_max_position_embeddings") * plain / (2 * std::numbers::pi);
      const double low = config.number(rope + "low_freq_factor");
      kept = std::clamp((turns - low) / (config.number(rope + "high_freq_factor") - low), 0.0, 1.0);
    }
    all.push_back(plain * (kept + ((1 - kept) / factor)));
  }
  return all;
}

}  // namespace

fr::Value llama(const Config& config, const fr::Value& ids, const TransformerOptions& options) {
  fr::Graph& g = ids.graph();
  const Layers layers(g, config, options,
                      {.model_type = "llama",
                       .epsilon = "rms_norm_eps",
                       .usual_epsilon = 1e-6,
                       .usual_activation = "silu"});
  const std::int64_t key_heads = config.size("num_key_value_heads", layers.heads);
  const std::int64_t head_width = config.size("head_dim", layers.width / layers.heads);
  const std::int64_t inner = config.size("intermediate_size");
  const bool attention_bias = config.flag("attention_bias", false);
  const bool mlp_bias = config.flag("mlp_bias", false);
  config.require(layers.heads % key_heads == 0,
                 "its num_attention_heads is no multiple of its num_key_value_heads");
  const fr::Value angles = fr::expand_dims(fr::cast(layers.positions(ids), fr::f64), -1) *
                           g.constant(frequencies(config, head_width));
  const fr::Variable words =
      layers.weight("model/embed_tokens/weight", {config.size("vocab_size"), layers.width});
  fr::Value x = fr::gather(words, ids);
  for (std::int64_t i = 0; i < config.size("num_hidden_layers", {}, kMostLayers); ++i) {
    const auto block = g.scope("model/layers/" + std::to_string(i));
    fr::nn::HeadOptions heads = layers.heads_of(i, true, layers.rate("attention_dropout", 0));
    heads.key_heads = key_heads;
    heads.angles = angles;
    fr::Value h = fr::nn::rms_norm(x, {"input_layernorm", layers.epsilon});
    const fr::Value q =
        layers.linear(h, "self_attn/q_proj", layers.heads * head_width, attention_bias);
    const fr::Value k =
        layers.linear(h, "self_attn/k_proj", key_heads * head_width, attention_bias);
    const fr::Value v =
        layers.linear(h, "self_attn/v_proj", key_heads * head_width, attention_bias);
    x += layers.linear(fr::nn::attend_heads(q, k, v, heads), "self_attn/o_proj", layers.width,
                       attention_bias);
    h = fr::nn::rms_norm(x, {"post_attention_layernorm", layers.epsilon});
    const fr::Value gate = layers.activate(layers.linear(h, "mlp/gate_proj", inner, mlp_bias));
    x += layers.linear(gate * layers.linear(h, "mlp/up_proj", inner, mlp_bias), "mlp/down_proj",
                       layers.width, mlp_bias);
  }
  return layers.unembed(fr::nn::rms_norm(x, {"model/norm", layers.epsilon}), words, "lm_head",
                        false);
}

}  // namespace examples
