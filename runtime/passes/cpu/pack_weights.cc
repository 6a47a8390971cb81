// Packs the matrix that a loop multiplies by in every iteration once, before the loop.
//
//   %4 = loop                                   %5 = pack_matrix(%1)
//     %3 = matmul(%2, %1)                 =>    %4 = loop
//   end                                           %6 = packed_matmul(%2, %1, %5)
//                                               end
#include <freshet/math.h>

#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

const Primitive& pack_record() {
  static const Primitive record{
      .name = "pack_matrix",
      .infer = [](const Signature& s) { return Types{{f32, {cpu::packed_size(s)}}}; },
      .cpu = cpu::pack_matrix};
  return record;
}

/// A product's inputs, and then the second one packed.
const Primitive& packed_matmul_record() {
  static const Primitive record{
      .name = "packed_matmul",
      .infer = matmul_record().infer,
      .cpu = cpu::packed_matmul,
      .cost = [](const Signature& s) {
        return cpu::kNanosecondsPerMultiply *
               static_cast<double>(s.shape(0).elements() * s.outputs[0].shape[1]);
      }};
  return record;
}

}  // namespace

void pack_weights(Editor& editor) {
  GraphState& graph = editor.graph();
  std::map<std::tuple<Port, bool, const Frame*, const std::string*>, Value> packed;
  editor.rebuild_all(*graph.root(), [&](Node& node) {
    if (!editor.is(node, matmul_record())) return;
    const auto options = node.get<Matmul>();
    const Type& type = node.types[0];
    Frame* home = outermost_home(
        node.frame, [&](const Frame& frame) { return !is_outside(node.inputs[1], frame); });
    if (home == node.frame || type.dtype != f32 || type.shape.rank() != 2 || options.transpose_a ||
        node.inputs[1].type().shape.elements() == 0)
      return;
    if (editor.symbols.decide(
            [attributes = node.attributes, inputs = signature_of(node).inputs](const Binding& b) {
              return cpu::is_thin({attributes, b(inputs)});
            }))
      return;
    Value& panels = packed[{node.inputs[1], options.transpose_b, home, node.device}];
    if (!panels.defined()) {
      const ContextGuard before(graph, home);
      panels = apply_one(pack_record(), {editor.value(node.inputs[1])}, options);
    }
    const Port product = port_of(
        apply_one(packed_matmul_record(),
                  {editor.value(node.inputs[0]), editor.value(node.inputs[1]), panels}, options));
    product.node->controls = node.controls;
    editor.replace({&node}, product);
    editor.supersede(node, *product.node);
  });
}

}  // namespace freshet::internal
