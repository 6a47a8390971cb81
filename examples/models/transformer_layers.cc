// The layers that the transformers share, and their low-rank adapters.
#include "examples/models/transformer_layers.h"

#include <cmath>

namespace examples {

namespace fr = freshet;

namespace {

const Config& of_type(const Config& config, const std::string& type) {
  config.require(config.text("model_type", type) == type,
                 "its model_type is \"" + config.text("model_type", "") + "\", not " + type);
  return config;
}

}  // namespace

Layers::Layers(fr::Graph& graph, const Config& config, const TransformerOptions& options,
               const Dialect& dialect)
    : width(of_type(config, dialect.model_type).size(dialect.width)),
      heads(config.size(dialect.heads)),
      epsilon(config.number(dialect.epsilon, dialect.usual_epsilon)),
      graph_(graph),
      config_(config),
      options_(options),
      dialect_(dialect) {
  config.require(width % heads == 0 || config.has("head_dim"),
                 std::string("its ") + dialect.width + " is no multiple of its " + dialect.heads);
  config.require(epsilon >= 0, std::string("its ") + dialect.epsilon + " is negative");
  config.require(!config.flag("add_cross_attention", false),
                 "add_cross_attention is not supported");
  config.require(config.text("quantization_config/quant_method", "").empty(),
                 "quantized models are not supported");
}

fr::Variable Layers::weight(const std::string& name, const fr::Shape& shape) const {
  return graph_.variable(name, shape, fr::init::normal(config_.number("initializer_range", 0.02)));
}

fr::Value Layers::project(const fr::Value& x, const std::string& name, std::int64_t units,
                          bool bias, bool is_in_block) const {
  const auto scope = graph_.scope(name);
  const std::int64_t inputs = x.shape()[-1];
  const bool inputs_first = is_in_block && dialect_.model_type == std::string_view("gpt2");
  const auto shape = [&](std::int64_t from, std::int64_t to) {
    return inputs_first ? fr::Shape{from, to} : fr::Shape{to, from};
  };
  const fr::MatmulOptions how{.transpose_b = !inputs_first};
  const fr::Variable matrix = weight("weight", shape(inputs, units));
  fr::Value y = fr::matmul(x, matrix, how);
  if (bias) y += fr::cast(graph_.variable("bias", {units}, 0), y.dtype());
  const auto [rank, alpha] = options_.lora;
  if (rank == 0 || !is_in_block) return y;
  // Both lie as the matrix does. The one that comes last starts at zero.
  const auto adapters = graph_.scope("/lora/" + matrix.name(), fr::Reuse::automatic);
  const double limit = 1 / std::sqrt(static_cast<double>(inputs));
  const fr::Value down = graph_.variable(inputs_first ? "down" : "A", shape(inputs, rank),
                                         fr::init::uniform(-limit, limit));
  const fr::Value up = graph_.variable(inputs_first ? "up" : "B", shape(rank, units), 0);
  return y + fr::matmul(fr::matmul(x, down, how) * (alpha / static_cast<double>(rank)), up, how);
}

fr::Op Lora::merge(fr::Graph& graph) const {
  std::map<std::string, fr::Variable> named;
  for (const fr::Variable& variable : graph.variables()) named[variable.name()] = variable;
  const auto exact = fr::mixed_precision(graph, fr::f32);
  fr::Ops writes;
  for (const auto& [name, matrix] : named) {
    const std::string scope = "lora/" + name + "/";
    const bool inputs_first = named.contains(scope + "up");
    if (!inputs_first && !named.contains(scope + "B")) continue;
    const fr::Variable& down = named.at(scope + (inputs_first ? "down" : "A"));
    const fr::Variable& up = named.at(scope + (inputs_first ? "up" : "B"));
    const fr::Value change = inputs_first ? fr::matmul(down, up) : fr::matmul(up, down);
    writes.emplace_back(matrix.assign_add(change * (alpha / static_cast<double>(rank))));
    writes.emplace_back(up.assign(fr::zeros_like(up)));
  }
  return fr::group(writes);
}

fr::Value Layers::linear(const fr::Value& x, const std::string& name, std::int64_t units,
                         bool bias) const {
  return project(x, name, units, bias, true);
}

fr::Value Layers::head(const fr::Value& x, const std::string& name, std::int64_t units,
                       bool bias) const {
  return project(x, name, units, bias, false);
}

fr::Value Layers::unembed(const fr::Value& x, const fr::Variable& table, const std::string& name,
                          bool usually_tied) const {
  const fr::Value rows = options_.last_only ? fr::slice(x, 1, {-1}) : x;
  if (config_.flag("tie_word_embeddings", usually_tied))
    return fr::matmul(rows, table, {.transpose_b = true});
  return head(rows, name, table.shape()[0], false);
}

fr::Value Layers::norm(const fr::Value& x, const std::string& name) const {
  return fr::nn::layer_norm(x, {name, epsilon});
}

fr::Value Layers::activate(const fr::Value& x) const {
  const std::string name = config_.text(dialect_.activation, dialect_.usual_activation);
  if (name == "gelu") return fr::gelu(x);
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return fr::gelu(x, fr::Gelu::tanh);
  if (name == "silu" || name == "swish") return fr::silu(x);
  config_.require(name == "relu", "its activation \"" + name + "\" is not supported");
  return fr::relu(x);
}

double Layers::rate(const char* key, double usual) const {
  const double given = config_.number(key, usual);
  config_.require(given >= 0 && given < 1,
                  std::string("its ") + key + " must be at least 0 and below 1");
  return options_.dropout.value_or(given);
}

fr::Value Layers::drop(const fr::Value& x, const char* key, double usual) const {
  return fr::nn::dropout(x, rate(key, usual), options_.training);
}

fr::nn::HeadOptions Layers::heads_of(std::int64_t layer, bool causal, double dropout) const {
  if (!options_.caches.empty() &&
      (layer >= std::ssize(options_.caches) || !options_.positions.defined()))
    throw fr::Error(
        "a transformer with caches needs one for each layer, and the tokens' positions");
  config_.require(config_.flag("is_causal", causal) == causal, "its is_causal is not supported");
  return {.heads = heads,
          .present = options_.present,
          .cache = options_.caches.empty() ? nullptr : &options_.caches[layer],
          .attention = {.causal = causal, .dropout = dropout, .training = options_.training}};
}

fr::Value Layers::positions(const fr::Value& ids) const {
  if (options_.positions.defined()) return options_.positions;
  if (options_.present.defined()) return fr::maximum(fr::cumsum(options_.present, 1) - 1, 0);
  return fr::expand_dims(fr::range(graph_, fr::dim(ids, 1)), 0);
}

bool Layers::is_for(std::string_view task) const {
  return config_.text("architectures/0", "").ends_with(task);
}

std::int64_t Layers::classes() const {
  const auto named = std::ssize(config_.texts_in("id2label"));
  return config_.size("num_labels", named > 0 ? named : 2);
}

}  // namespace examples
