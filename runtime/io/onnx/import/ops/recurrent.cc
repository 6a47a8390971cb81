// RNN, GRU and LSTM, as loops.
#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

/// One direction's weights and activations.
struct Direction {
  Value activate(int which, const Value& x) const {
    const double limit = call.real("clip", 0);
    const Value y = limit > 0 ? clip(x, -limit, limit) : x;
    return unclipped(which, y);
  }
  Value unclipped(int which, const Value& x) const {
    const std::string& name = activations[first + which];
    if (name == "HardSigmoid") {
      // Each that has parameters takes the next of both lists.
      const auto before = static_cast<std::size_t>(
          std::count(activations.begin(), activations.begin() + first + which, name));
      const auto parameter = [&](std::string_view list, double otherwise) {
        const auto* all = call.find<std::vector<double>>(list);
        return all != nullptr && before < all->size() ? (*all)[before] : otherwise;
      };
      return clip((x * parameter("activation_alpha", 0.2)) + parameter("activation_beta", 0.5), 0,
                  1);
    }
    require(name == "Sigmoid" || name == "Tanh" || name == "Relu" || name == "Softsign",
            "it has an activation that is not supported");
    return name == "Sigmoid" ? sigmoid(x)
           : name == "Tanh"  ? tanh(x)
           : name == "Relu"  ? relu(x)
                             : x / (1 + abs(x));
  }

  C call;
  /// Those of all directions, and where this one's start.
  std::span<const std::string> activations;
  int first;
  /// [units, gates · units], and the bias that goes with that.
  Value kernel;
  Value bias;
  Value peepholes;
};

/// From the input's share of the gates and the state to the next state.
using Step = Values (*)(const Direction&, const Value&, const Values&);

Values rnn_step(const Direction& d, const Value& x, const Values& state) {
  return {d.activate(0, x + matmul(state[0], d.kernel) + d.bias)};
}

Values gru_step(const Direction& d, const Value& x, const Values& state) {
  const Value& h = state[0];
  const Values input = split(x, 3, -1);
  const Values hidden = split(matmul(h, d.kernel) + d.bias, 3, -1);
  const Value reset = d.activate(0, input[1] + hidden[1]);
  const Value kept = d.call.flag("linear_before_reset")
                         ? reset * hidden[2]
                         : matmul(reset * h, split(d.kernel, 3, -1)[2]) + split(d.bias, 3, -1)[2];
  const Value candidate = d.activate(1, input[2] + kept);
  return {candidate + (d.activate(0, input[0] + hidden[0]) * (h - candidate))};
}

/// The gates are in the order input, output, forget, cell.
Values lstm_step(const Direction& d, const Value& x, const Values& state) {
  const Values gates = split(x + matmul(state[0], d.kernel) + d.bias, 4, -1);
  const auto gate = [&](std::size_t i, const Value& memory) {
    return d.activate(
        0, d.peepholes.defined() ? gates[i] + (split(d.peepholes, 3, 0)[i] * memory) : gates[i]);
  };
  const Value input = gate(0, state[1]);
  const Value kept = (d.call.flag("input_forget") ? 1 - input : gate(2, state[1])) * state[1];
  const Value memory = kept + (input * d.activate(1, gates[3]));
  return {gate(1, memory) * d.unclipped(2, memory), memory};
}

Values initial_state(C c, std::size_t direction, std::size_t count, const Value& otherwise) {
  Values state;
  for (std::size_t input = 5; input < 5 + count; ++input)
    state.push_back(c.has(input) ? gather(c.plain(input), direction, c.flag("layout") ? 1 : 0)
                                 : otherwise);
  return state;
}

Terms recurrence(C c, Step step, std::vector<std::string> activations, std::size_t states) {
  const std::string_view way = c.choice("direction", {"forward", "reverse", "bidirectional"});
  const std::size_t directions = way == "bidirectional" ? 2 : 1;
  const std::size_t each = activations.size();
  for (std::size_t i = 0; i < each; ++i) activations.push_back(activations[i]);
  activations = c.get<std::vector<std::string>>("activations", activations);
  require(activations.size() >= each * directions, "it has too few activations");
  const bool batch_first = c.flag("layout");
  const Value x = c[0].in(batch_first ? Layout{1, 0, 2} : Layout{0, 1, 2});
  std::vector<Values> results(1 + states);
  for (std::size_t i = 0; i < directions; ++i) {
    const auto own = [&](std::size_t input) {
      return c.has(input) ? gather(c.plain(input), i) : Value();
    };
    const Value kernel = transpose(gather(c.plain(2), i));
    const Values biases = c.has(3) ? split(own(3), 2, 0)
                                   : Values(2, zeros(c.graph(), {dim(kernel, 1, i64)}, x.dtype()));
    const Direction d{c, activations, static_cast<int>(i * each), kernel, biases[1], own(7)};
    const Values initial = initial_state(
        c, i, states, zeros(c.graph(), {dim(x, 1, i64), dim(kernel, 0, i64)}, x.dtype()));
    const auto cell = [&](const Value& row, const Values& state) {
      const Values next = step(d, row, state);
      return nn::Recurrent{next[0], next};
    };
    const nn::Recurrent all = nn::dynamic_rnn(
        cell, matmul(x, gather(c.plain(1), i), {.transpose_b = true}) + biases[0], initial,
        {.lengths = c.has(4) ? c.plain(4) : Value(),
         .time_major = true,
         .reverse = way == "reverse" || i == 1});
    results[0].push_back(all.output);
    // An empty sequence leaves zeros, as in ONNX Runtime.
    for (std::size_t j = 0; j < states; ++j)
      results[1 + j].push_back(c.has(4) ? select(expand_dims(c.plain(4), 1) > 0, all.state[j], 0)
                                        : all.state[j]);
  }
  // It is stored as [time, batch, direction, units], which is what exporters make of it next.
  Terms terms = Term(stack(results[0], 2), batch_first ? Layout{1, 0, 2, 3} : Layout{0, 2, 1, 3});
  for (const Values& state : std::span(results).subspan(1))
    terms.emplace_back(stack(state, batch_first ? 1 : 0));
  return terms;
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"GRU", "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset", [](C c) { return recurrence(c, gru_step, {"Sigmoid", "Tanh"}, 1); }},
    {"LSTM", "activation_alpha activation_beta activations clip direction hidden_size input_forget layout", [](C c) { return recurrence(c, lstm_step, {"Sigmoid", "Tanh", "Tanh"}, 2); }},
    {"RNN", "activation_alpha activation_beta activations clip direction hidden_size layout", [](C c) { return recurrence(c, rnn_step, {"Tanh"}, 1); }},
});
// clang-format on

}  // namespace

Translators recurrent_ops() { return kOps; }

}  // namespace freshet::internal::onnx
