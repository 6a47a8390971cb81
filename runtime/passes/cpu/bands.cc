// Joins a depthwise convolution with those before and after it, if nothing else uses what lies
// between.
//
//   %1 = conv2d(%0, ...) : f32[n0, 56, 56, 144]
//   %2 = conv2d(%1, ...) : f32[n0, 56, 56, 144]    =>    %3 = banded(%0, ...) : f32[n0, 56, 56, 24]
//   %3 = conv2d(%2, ...) : f32[n0, 56, 56, 24]
#include "runtime/passes/cpu/products.h"

namespace freshet::internal {
namespace {

struct Banded {
  std::vector<cpu::Layer> layers;
};

std::string to_string(const Banded& banded) {
  std::string text;
  for (const cpu::Layer& layer : banded.layers)
    text +=
        message("{}{} with {} of {} to {}", text.empty() ? "" : ", then ", layer.convolving.text(),
                Attributes(layer.extras).text(), Attributes(layer.inputs).text(), layer.dtype);
  return text;
}

std::vector<Window> windows_of(const Signature& s) {
  return cpu::windows_of(s.get<Banded>().layers, s);
}

const Primitive& banded_record() {
  static const Primitive record{
      .name = "banded",
      .infer =
          [](const Signature& s) {
            return Types{{s.get<Banded>().layers.back().dtype, windows_of(s).back().output()}};
          },
      .cpu = [](const Signature& s) { return cpu::banded(s.get<Banded>().layers, s); },
      .cost =
          [](const Signature& s) {
            double cost = 0;
            for (const Window& window : windows_of(s)) cost += cpu::convolution_cost(window);
            return cost;
          },
      .traits = {.pure = true}};
  return record;
}

/// If the node can be a layer of that kind. A window must not lie wholly in the padding.
std::optional<Product> layer_of(const Editor& editor, const Node* node, bool is_depthwise) {
  std::optional<Product> p =
      node != nullptr && node->controls.empty() ? Product::of(editor, *node) : std::nullopt;
  if (!p || p->pass != ConvPass::forward || p->is_winograd ||
      p->gradient() != GradientIn::neither || p->inputs[0].type().shape.elements() == 0)
    return {};
  const ConvOptions& options = p->attributes.get<Convolving>().options;
  const Shape& filter = p->inputs[1].type().shape;
  const bool is_of_kind =
      is_depthwise ? filter[2] == 1 && filter[3] == options.groups : p->extras.packed > 0;
  return is_of_kind &&
                 std::max(options.padding.before.height, options.padding.after.height) <
                     filter[0] &&
                 options.dilations.height == 1
             ? p
             : std::nullopt;
}

bool leads_only_to(const Editor& editor, const Node& node, const Node& next) {
  return editor.users(node).size() == 1 && next.inputs[0].node == &node &&
         next.frame == node.frame && next.device == node.device &&
         Product::of(editor, node).value().extras.residual == 0;
}

Port joined(Editor& editor, const std::vector<const Node*>& chain) {
  Banded banded;
  Ports inputs{chain.front()->inputs[0]};
  for (const Node* node : chain) {
    const Product p = Product::of(editor, *node).value();
    cpu::Layer& layer = banded.layers.emplace_back(cpu::Layer{p.attributes, {}, p.extras, p.dtype});
    for (const Port input : std::span(p.inputs).subspan(1)) {
      layer.inputs.push_back(inputs.size());
      inputs.push_back(input);
    }
  }
  return port_of(apply_one(banded_record(), values_of(editor.graph(), inputs), banded));
}

}  // namespace

void join_bands(Editor& editor) {
  std::map<const Node*, std::vector<const Node*>> chains;  // by their last nodes
  std::set<const Node*> taken;
  for (const Frame& frame : editor.graph().frames) {
    for (const Node* node : frame.nodes) {
      if (taken.contains(node) || !layer_of(editor, node, true)) continue;
      std::vector chain{node};
      const Node* before = node->inputs[0].node;
      const Node* after = editor.users(*node).front();
      if (!taken.contains(before) && layer_of(editor, before, false) &&
          leads_only_to(editor, *before, *node))
        chain.insert(chain.begin(), before);
      if (layer_of(editor, after, false) && leads_only_to(editor, *node, *after))
        chain.push_back(after);
      taken.insert(chain.begin(), chain.end());
      if (chain.size() > 1) chains[chain.back()] = chain;
    }
  }
  if (chains.empty()) return;
  editor.rebuild_all(*editor.graph().root(), [&](Node& last) {
    if (!chains.contains(&last)) return;
    const Port result = joined(editor, chains.at(&last));
    editor.replace({&last}, result);
    editor.supersede(last, *result.node);
  });
}

}  // namespace freshet::internal
