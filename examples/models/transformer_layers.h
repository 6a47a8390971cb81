// The layers that the transformers share.
#pragma once

#include "examples/models/transformers.h"

namespace examples {

/// The keys of a config that a family has for the same things.
struct Dialect {
  const char* model_type;
  const char* width = "hidden_size";
  const char* heads = "num_attention_heads";
  const char* epsilon = "layer_norm_eps";
  double usual_epsilon = 1e-12;
  const char* activation = "hidden_act";
  const char* usual_activation = "gelu";
};

constexpr std::int64_t kMostLayers = 1024;

/// Matrices are called "weight" and lie as the files have them, so loading moves nothing.
class Layers {
 public:
  Layers(freshet::Graph& graph, const Config& config, const TransformerOptions& options,
         const Dialect& dialect);

  freshet::Variable weight(const std::string& name, const freshet::Shape& shape) const;
  /// Its matrix is [outputs, inputs]; GPT-2's are the other way round.
  freshet::Value linear(const freshet::Value& x, const std::string& name, std::int64_t units,
                        bool bias = true) const;
  /// The same, but never with an adapter.
  freshet::Value head(const freshet::Value& x, const std::string& name, std::int64_t units,
                      bool bias = true) const;
  /// To the vocabulary, through `table` if the config ties them.
  freshet::Value unembed(const freshet::Value& x, const freshet::Variable& table,
                         const std::string& name, bool usually_tied) const;
  freshet::Value norm(const freshet::Value& x, const std::string& name) const;
  freshet::Value activate(const freshet::Value& x) const;
  /// At the rate that the config has under that key.
  freshet::Value drop(const freshet::Value& x, const char* key, double usual) const;
  double rate(const char* key, double usual) const;
  /// For that layer's attention.
  freshet::nn::HeadOptions heads_of(std::int64_t layer, bool causal, double dropout) const;
  freshet::Value positions(const freshet::Value& ids) const;
  /// Whether the config's architecture ends so, and how many classes it has.
  bool is_for(std::string_view task) const;
  std::int64_t classes() const;

  const std::int64_t width;
  const std::int64_t heads;
  const double epsilon;

 private:
  freshet::Value project(const freshet::Value& x, const std::string& name, std::int64_t units,
                         bool bias, bool is_in_block) const;

  freshet::Graph& graph_;
  const Config& config_;
  const TransformerOptions& options_;
  Dialect dialect_;
};

}  // namespace examples
