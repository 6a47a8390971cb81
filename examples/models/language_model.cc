// An LSTM that predicts the next token: a cell in a loop.
#include "examples/models/language_model.h"

namespace examples {

namespace fr = freshet;

namespace {

fr::Value embed(const LanguageModel& model, const fr::Value& tokens) {
  return fr::nn::embedding(tokens, model.vocabulary, model.embedding, {.name = "embedding"});
}

fr::nn::Recurrent cell(const fr::Value& x, const fr::Values& state) {
  return fr::nn::lstm_cell(x, state, {.name = "lstm", .forget_bias = 0});
}

fr::Value logits(const LanguageModel& model, const fr::Value& hidden) {
  return fr::nn::dense(hidden, model.vocabulary, {.name = "logits"});
}

}  // namespace

fr::Values LanguageModel::zero_state(fr::Graph& graph, const fr::Size& batch) const {
  return fr::Values(2, fr::zeros(graph, {batch, hidden}));
}

fr::nn::Recurrent LanguageModel::predict(const fr::Value& tokens, const fr::Values& state,
                                         double dropout) const {
  const auto shared = tokens.graph().scope("model", fr::Reuse::automatic);
  const auto step = [dropout](const fr::Value& x, const fr::Values& before) {
    fr::nn::Recurrent next = cell(x, before);
    next.output = fr::nn::dropout(next.output, dropout);
    return next;
  };
  const fr::nn::Recurrent all =
      fr::nn::dynamic_rnn(step, embed(*this, tokens), state, {.time_major = true});
  return {logits(*this, all.output), all.state};
}

fr::Value LanguageModel::sample(const fr::Value& prompt, const fr::Size& length,
                                double temperature) const {
  const fr::Value tokens = fr::reshape(fr::cast(prompt, fr::i64), {-1, 1});
  fr::Values initial =
      predict(fr::slice(tokens, 0, {.end = -1}), zero_state(prompt.graph(), 1)).state;
  initial.push_back(fr::reshape(fr::slice(tokens, 0, {.begin = -1}), {1}));
  const auto shared = prompt.graph().scope("model", fr::Reuse::automatic);
  const auto draw = [&](const fr::Values& state, const fr::Values& /*rows*/) {
    const fr::nn::Recurrent next = cell(embed(*this, state[2]), {state[0], state[1]});
    const fr::Value token = fr::random_categorical(logits(*this, next.output) / temperature);
    return fr::Scanned{{next.state[0], next.state[1], token}, {token}};
  };
  return fr::squeeze(fr::scan(draw, {}, initial, {.length = length}).outputs[0], 1);
}

}  // namespace examples
