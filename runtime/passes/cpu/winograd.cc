// Gives the convolutions that it speeds up Winograd's algorithm.
//
//   %2 = conv2d(%0, %1) : f32[n0, 28, 28, 64]    =>    %2 = conv2d_winograd(%0, %1)
#include "ops/defs/records.h"
#include "runtime/passes/cpu/products.h"

namespace freshet::internal {

int winograd_tile(Editor& editor, ConvPass pass, const Node& node, bool is_packed) {
  return editor.symbols.decide([pass, is_packed, attributes = node.attributes,
                                inputs = signature_of(node).inputs](const Binding& b) {
    return cpu::winograd_tile(convolution_window(pass, {attributes, b(inputs)}), inputs[0].dtype,
                              is_packed);
  });
}

void choose_winograd(Editor& editor) {
  for (Node& node : editor.graph().nodes) {
    for (const ConvPass pass : {ConvPass::forward, ConvPass::image, ConvPass::filter}) {
      if (editor.is(node, convolution_record(pass)) && winograd_tile(editor, pass, node, false) > 0)
        node.primitive = &winograd_record(pass);
    }
  }
}

}  // namespace freshet::internal
