// An LSTM that predicts the next token.
#pragma once

#include <freshet/freshet.h>

namespace examples {

struct LanguageModel {
  std::int64_t vocabulary;
  std::int64_t embedding = 64;
  std::int64_t hidden = 256;

  freshet::Values zero_state(freshet::Graph& graph, const freshet::Size& batch) const;
  /// From [time, batch] tokens to [time, batch, vocabulary] logits, and the state after them.
  /// Dropout is applied to the cell's outputs.
  freshet::nn::Recurrent predict(const freshet::Value& tokens, const freshet::Values& state,
                                 double dropout = 0) const;
  /// `length` tokens that follow `prompt`, a token or a vector of some, each drawn from the model's
  /// prediction.
  freshet::Value sample(const freshet::Value& prompt, const freshet::Size& length,
                        double temperature) const;
};

}  // namespace examples
