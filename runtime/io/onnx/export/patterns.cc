// Layers that Freshet composes, and that ONNX has one operation for.
#include "ops/defs/records.h"
#include "runtime/io/onnx/export/rules.h"

namespace freshet::internal::onnx::exporting {
namespace {

/// The inputs of the op that gives `port`, if it is that op; or else `count` empty ports.
Ports operands(Port port, Elementwise op, std::size_t count = 2) {
  const bool is_op = port.node != nullptr && table_op(port.node->primitive) == op;
  return is_op ? port.node->inputs : Ports(count);
}

bool is_per_channel(const Term& parameter, const Term& x) {
  return parameter.sizes == Ints{x.sizes.back()};
}

Terms biased_convolution(Builder& b, const Node& sum, const std::map<Port, Term>& values) {
  const Node& node = *sum.inputs[0].node;
  if (node.primitive != &convolution_record(ConvPass::forward) || node.frame != sum.frame)
    return {};
  const Use use{
      b, node, {values.at(node.inputs[0]), values.at(node.inputs[1]), values.at(sum.inputs[1])}};
  return is_per_channel(use[2], use[1]) ? convolution(use) : Terms();
}

/// (x - mean) * (gamma / sqrt(variance + epsilon)) + beta.
Terms batch_norm(Builder& b, const Node& sum, const std::map<Port, Term>& values) {
  using enum Elementwise;
  const Ports product = operands(sum.inputs[0], multiply);
  const Ports centered = operands(product[0], subtract);
  const Ports scale = operands(product[1], divide);
  const Ports spread = operands(operands(scale[1], sqrt, 1)[0], add);
  if (centered[0].node == nullptr || spread[0].node == nullptr) return {};
  const Term& x = values.at(centered[0]);
  const Term& epsilon = values.at(spread[1]);
  if (x.dtype != f32 || x.rank() < 2 || x.position(x.rank() - 1) != 1 || epsilon.rank() > 0 ||
      !epsilon.tensor || !epsilon.variable.empty())
    return {};
  Names inputs{b.as_is(x)};
  for (const Port port : {scale[0], sum.inputs[1], centered[1], spread[0]}) {
    if (!is_per_channel(values.at(port), x)) return {};
    inputs.push_back(b.plain(values.at(port)));
  }
  return {b.term(b.op("BatchNormalization", inputs, {{"epsilon", epsilon.tensor->item<double>()}}),
                 f32, x.sizes, x.layout)};
}

}  // namespace

Terms recognized(Builder& b, const Node& sum, const std::map<Port, Term>& values) {
  if (table_op(sum.primitive) != Elementwise::add) return {};
  const Terms terms = biased_convolution(b, sum, values);
  return terms.empty() ? batch_norm(b, sum, values) : terms;
}

}  // namespace freshet::internal::onnx::exporting
