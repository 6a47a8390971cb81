// A small training step that has a bit of everything.
#include "tests/reliability/model.h"

namespace {

constexpr std::int64_t kWidth = 4;
constexpr int kClasses = 3;

}  // namespace

LoopyModel::LoopyModel()
    : inputs{g.input("x", fr::f32, {-1, -1, kWidth}), g.input("labels", fr::i32, {-1}),
             g.input("count", fr::i32, {})} {
  const auto cell = [](const fr::Value& x, const fr::Values& state) -> fr::nn::Recurrent {
    const fr::Value mixed = fr::nn::dense(x + state[0], kWidth, {.name = "cell", .bias = false});
    const fr::Value h = fr::tanh(fr::nn::batch_norm(mixed, true, {.name = "cell_norm"}));
    return {h, {h}};
  };
  fr::Value h =
      fr::nn::dynamic_rnn(cell, inputs[0], {fr::zeros(g, {fr::dim(inputs[0], 0), kWidth})})
          .state[0];
  h = repeat(inputs[2], h, [](const fr::Value& x) {
    return fr::nn::dropout(fr::nn::batch_norm(x, true, {.name = "loop_norm"}), 0.25);
  });
  h = fr::cond(inputs[2] > 1, [&] { return fr::relu(h); }, [&] { return -h; });
  loss = fr::mean(fr::nn::softmax_cross_entropy(fr::nn::dense(h, kClasses), inputs[1]));
  train = fr::Adam({.clip_norm = 1}).minimize(loss);
}

std::vector<fr::Tensor> LoopyModel::batch(unsigned seed, std::int64_t rows, std::int64_t steps) {
  std::vector<int> labels(rows);
  for (int& label : labels) label = static_cast<int>(seed++ % kClasses);
  return {noise({rows, steps, kWidth}, fr::f32, seed), labels, 2};
}

std::string LoopyModel::state(fr::Session& session) const {
  std::string bytes;
  for (const fr::Variable& variable : g.variables()) {
    for (int replica = 0; replica < session.replicas(); ++replica) {
      const fr::Tensor held = session.get(variable, replica);
      bytes.append(reinterpret_cast<const char*>(held.bytes().data()), held.bytes().size());
    }
  }
  return bytes;
}
