// Gives the convolutions that it speeds up Winograd's algorithm.
//
//   %2 = conv2d(%0, %1) : f32[n0, 28, 28, 64]    =>    %2 = conv2d_winograd(%0, %1)
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

Primitive make_record(ConvPass pass) {
  Primitive record = convolution_record(pass);
  record.name += "_winograd";
  record.cpu = cpu::in_f32([pass](const Signature& s) {
    const GradientIn gradient = s.get<Convolving>().gradient;
    return cpu::winograd(pass, convolution_window(pass, s), gradient, s);
  });
  return record;
}

}  // namespace

void choose_winograd(Editor& editor) {
  static const std::array records{make_record(ConvPass::forward), make_record(ConvPass::image),
                                  make_record(ConvPass::filter)};
  for (Node& node : editor.graph().nodes) {
    for (const ConvPass pass : {ConvPass::forward, ConvPass::image, ConvPass::filter}) {
      if (editor.is(node, convolution_record(pass)) && node.types[0].dtype != f64 &&
          editor.symbols.decide([pass, attributes = node.attributes,
                                 inputs = signature_of(node).inputs](const Binding& b) {
            return cpu::winograd_pays(convolution_window(pass, {attributes, b(inputs)}));
          }))
        node.primitive = &records.at(static_cast<std::size_t>(pass));
    }
  }
}

}  // namespace freshet::internal
