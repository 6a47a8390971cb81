// Brings each filter into cuDNN's layout once a step, for all the convolutions that use it. Fusion
// then does that with the cast, and reads the filter's gradient where cuDNN has left it.
//
//   %2 = cast(%w)                               %4 = cast(transpose(%w))
//   %3 = conv2d(%x, %2)                   =>    %5 = conv2d(%x, %4)
//   %8 = conv2d_filter_gradient(%x, %g)         %9 = transpose(conv2d_filter_gradient(%x, %g))
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

Signature unpacked(ConvPass pass, Signature s) {
  const Shape& ohwi = s.shape(1);
  if (pass != ConvPass::filter) s.inputs[1].shape = {ohwi[1], ohwi[2], ohwi[3], ohwi[0]};
  return s;
}

Primitive make_record(ConvPass pass) {
  const Primitive& plain = convolution_record(pass);
  return {.name = plain.name,
          .infer =
              [pass, &plain](const Signature& s) {
                Types types = plain.infer(unpacked(pass, s));
                Shape& hwio = types[0].shape;
                if (pass == ConvPass::filter) hwio = {hwio[3], hwio[0], hwio[1], hwio[2]};
                return types;
              },
          .cuda = FRESHET_IF_CUDA([pass](const Signature& s) {
            return cuda::convolution(pass, convolution_window(pass, unpacked(pass, s)), s.dtype(0),
                                     s.get<Convolving>().gradient, true);
          }),
          .cost = [pass, &plain](const Signature& s) { return plain.cost(unpacked(pass, s)); },
          .traits = {.pure = true}};
}

const Primitive& packed_record(ConvPass pass) {
  static const std::array records{make_record(ConvPass::forward), make_record(ConvPass::image),
                                  make_record(ConvPass::filter)};
  return records.at(static_cast<std::size_t>(pass));
}

/// It is made in the filter's own frame, and so once for a loop that uses it.
Value packed(const Editor& editor, Port filter) {
  const Node& source = *filter.node;
  const ContextGuard there(editor.graph(), source.frame);
  const bool is_cast = editor.is(source, cast_record()) && source.controls.empty();
  const Value moved = transpose(editor.value(is_cast ? source.inputs[0] : filter), {3, 0, 1, 2});
  return is_cast ? apply_one(cast_record(), {moved}, source.attributes) : moved;
}

}  // namespace

void pack_filters(Editor& editor) {
  std::map<std::pair<Port, const std::string*>, Port> filters;
  editor.rebuild_all(*editor.graph().root(), [&](Node& node) {
    for (const ConvPass pass : {ConvPass::forward, ConvPass::image, ConvPass::filter}) {
      if (!editor.is(node, convolution_record(pass)) || !node.controls.empty()) continue;
      Ports inputs = node.inputs;
      if (pass != ConvPass::filter) {
        const auto [known, is_new] = filters.try_emplace({inputs[1], node.device});
        if (is_new) known->second = port_of(packed(editor, inputs[1]));
        inputs[1] = known->second;
      }
      Node& made = *copy_node(editor.graph(), node, inputs);
      made.primitive = &packed_record(pass);
      made.types = made.primitive->infer(signature_of(made));
      const Value result = editor.value({&made});
      editor.replace({&node},
                     port_of(pass == ConvPass::filter ? transpose(result, {1, 2, 3, 0}) : result));
      editor.supersede(node, made);
    }
  });
}

}  // namespace freshet::internal
