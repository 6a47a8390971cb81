// Recurrent cells, and the loop that runs one over a batch of sequences.
#include "ops/nn/layer.h"

namespace freshet::nn {

using namespace internal;

namespace {

/// The number of units, once the state is seen to be `count` values that go with `x`.
std::int64_t units_of(const Value& x, const Values& state, std::size_t count, const Check& check) {
  check(state.size() == count, "its state is {}: {} value(s), not {}",
        count == 1 ? "{h}" : "{h, c}", count, state.size());
  for (const Value& part : state) {
    check(part.rank() == x.rank() && compatible(part.shape(), state[0].shape()),
          "a state of {} does not go with the input {} and the state {}", part.shape(), x.shape(),
          state[0].shape());
  }
  return channels_of(state[0], check);
}

void note_cell(const Value& x, CellKind kind) {
  GraphState& graph = graph_of(x);
  const std::scoped_lock lock(graph.mutex);
  graph.cells[*graph.context.scope] = kind;
}

Initializer lstm_bias(double forget_bias) {
  return [forget_bias](Graph& graph, const Shape& shape, DType dtype) {
    const std::int64_t units = shape[0] / 4;
    return pad(full(graph, {units}, forget_bias, dtype), {{units, 2 * units}});
  };
}

Recurrent lstm_step(const Value& gates, const Value& memory) {
  const Values gate = split(gates, 4, -1);
  const Value kept = sigmoid(gate[1]) * memory;
  const Value next = kept + (sigmoid(gate[0]) * tanh(gate[2]));
  const Value output = sigmoid(gate[3]) * tanh(next);
  return {output, {output, next}};
}

/// `active`, one bool for each example, shaped to broadcast with `x`.
Value per_example(const Value& active, const Value& x) {
  Sizes sizes = dims(active);
  sizes.insert(sizes.end(), std::max(x.rank() - 1, 0), Size(1));
  return reshape(active, sizes);
}

}  // namespace

Recurrent lstm_cell(const Arg& x, const Values& state, const CellOptions& options) {
  const Check check(x, "lstm_cell");
  const auto scope = x.graph().layer_scope("lstm", options.name);
  note_cell(x, CellKind::lstm);
  const std::int64_t units = units_of(x, state, 2, check);
  const Value kernel =
      weight(x, "kernel", {channels_of(x, check) + units, 4 * units}, options.kernel_initializer);
  const Value bias = weight(x, "bias", {4 * units}, lstm_bias(options.forget_bias));
  return lstm_step(matmul(concat({x, state[0]}, -1), kernel) + bias, state[1]);
}

Recurrent conv_lstm_cell(const Arg& x, const Values& state, Size2 window,
                         const CellOptions& options) {
  const Check check(x, "conv_lstm_cell");
  const auto scope = x.graph().layer_scope("conv_lstm", options.name);
  const std::int64_t units = units_of(x, state, 2, check);
  const Value kernel =
      weight(x, "kernel", {window.height, window.width, channels_of(x, check) + units, 4 * units},
             options.kernel_initializer);
  const Value bias = weight(x, "bias", {4 * units}, lstm_bias(options.forget_bias));
  return lstm_step(freshet::conv2d(concat({x, state[0]}, -1), kernel) + bias, state[1]);
}

Recurrent gru_cell(const Arg& x, const Values& state, const CellOptions& options) {
  const Check check(x, "gru_cell");
  const auto scope = x.graph().layer_scope("gru", options.name);
  note_cell(x, CellKind::gru);
  const std::int64_t units = units_of(x, state, 1, check);
  const auto gates = [&](const Value& from, const char* name) {
    return split(
        dense(from, 3 * units, {.name = name, .kernel_initializer = options.kernel_initializer}), 3,
        -1);
  };
  const Values input = gates(x, "input");
  const Values hidden = gates(state[0], "hidden");
  const Value candidate = tanh(input[2] + (sigmoid(input[0] + hidden[0]) * hidden[2]));
  const Value output = candidate + (sigmoid(input[1] + hidden[1]) * (state[0] - candidate));
  return {output, {output}};
}

Recurrent dynamic_rnn(const Cell& cell, const Arg& inputs, const Values& initial_state,
                      const RnnOptions& options) {
  const Check check(inputs, "dynamic_rnn");
  check(inputs.rank() >= 2, "its inputs need a batch and a time axis, not the shape {}",
        inputs.shape());
  const auto in_order = [&](const Value& x) { return options.time_major ? x : swap_axes(x, 0, 1); };
  Values sequences{in_order(inputs)};
  const Value& lengths = options.lengths;
  if (lengths.defined()) {
    check(is_integer(lengths.dtype()) && compatible(lengths.shape(), {sequences[0].shape()[1]}),
          "lengths must be one integer for each example of {}, not {}", inputs.shape(),
          port_of(lengths).type());
    const Value time = range(inputs.graph(), dim(sequences[0], 0, i64), i64);
    sequences.push_back(expand_dims(time, 1) <
                        reshape(cast(lengths, i64), {dim(sequences[0], 1, i64)}));
  }
  const auto step = [&](const Values& state, const Values& rows) {
    const auto masked = [&](const Value& x, const Operand& otherwise) {
      return lengths.defined() ? select(per_example(rows[1], x), x, otherwise) : x;
    };
    // Padding is zeroed too: whatever it holds, even NaN, must not reach the weights' gradients.
    Recurrent next = cell(masked(rows[0], 0), state);
    check(next.state.size() == state.size(), "the cell returns a state of {} values, not {}",
          next.state.size(), state.size());
    for (std::size_t i = 0; i < state.size(); ++i) next.state[i] = masked(next.state[i], state[i]);
    return Scanned{next.state, {masked(next.output, 0)}};
  };
  const Scanned all = scan(step, sequences, initial_state,
                           {.reverse = options.reverse,
                            .parallel_iterations = options.parallel_iterations,
                            .recompute = options.recompute});
  return {in_order(all.outputs[0]), all.state};
}

}  // namespace freshet::nn
