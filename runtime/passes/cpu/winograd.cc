// Gives the convolutions that it speeds up Winograd's algorithm.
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
      if (editor.is(node, convolution_record(pass)) && editor.is_on_cpu(node) &&
          node.types[0].dtype != f64 &&
          cpu::winograd_pays(convolution_window(pass, signature_of(node))))
        node.primitive = &records.at(static_cast<std::size_t>(pass));
    }
  }
}

}  // namespace freshet::internal
