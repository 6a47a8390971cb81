// Packs a product's weights outside it: once for all runs if the step does not write them, or else
// once for a loop.
//
//   %4 = loop                                   %5 = pack(%1, %s)
//     %3 = matmul(%2, %1)                 =>    %4 = loop
//   end                                           %6 = matmul(%2, %s, %5)
//                                               end
#include "core/tensor/storage.h"
#include "ops/defs/records.h"
#include "runtime/passes/cpu/products.h"
#include "runtime/passes/cpu/settled.h"

namespace freshet::internal {
namespace {

/// Packed weights that can give their variable back take its place. Other copies may add up to this
/// share of the weights.
constexpr double kRoomForCopies = 0.45;

bool has_panels(const Product& p) {
  if (p.sums_rows()) return false;
  return p.pass ? p.attributes.get<Convolving>().options.groups == 1
                : p.inputs[0].type().shape.rank() == 2 && p.inputs[1].type().shape.rank() == 2;
}

class Packer {
 public:
  explicit Packer(Editor& editor)
      : editor_(editor),
        settled_(editor),
        room_(kRoomForCopies * static_cast<double>(settled_.bytes())) {}

  void visit(Node& node) {
    std::optional<Product> p = Product::of(editor_, node);
    if (!p || !has_panels(*p)) return;
    cpu::Packing how{p->inputs[0].type().dtype,
                     p->pass ? p->pass == ConvPass::image : p->attributes.get<Matmul>().transpose_b,
                     p->is_winograd ? winograd_tile(editor_, *p->pass, node, false) : 0};
    Port source = p->inputs[1];
    while (passes_on(*source.node)) source = source.node->inputs[0];
    Value packed = for_all_runs(node, *p, source, how);
    if (!packed.defined()) packed = for_a_loop(node, *p, source, how);
    if (!packed.defined()) return;
    p->is_winograd = how.winograd_tile > 0;
    p->extras.winograd_tile = how.winograd_tile;
    p->inputs[1] = p->is_winograd || p->gradient() != GradientIn::neither
                       ? before_narrowing(editor_, p->inputs[1])
                       : shape_of_weights(*p);
    p->extras.packed = p->add_input(packed);
    const Port product = port_of(p->build(editor_, node));
    editor_.replace({&node}, product);
    editor_.supersede(node, *product.node);
  }

 private:
  /// Whether packing can read the node's input in its place.
  bool passes_on(Node& node) const {
    return (editor_.is(node, reshape_record()) && node.controls.empty()) ||
           before_narrowing(editor_, {&node}).node != &node;
  }

  Port shape_of_weights(const Product& p) const {
    return add_constant(editor_.graph(), bare_shape(p.inputs[1].type().shape));
  }

  bool is_only_multiplied(const Node& node) const {
    return std::ranges::all_of(editor_.users(node), [&](Node* user) {
      if (user == nullptr) return false;
      const std::optional<Product> p = Product::of(editor_, *user);
      if (!p) return passes_on(*user) && is_only_multiplied(*user);
      return has_panels(*p) && !p->is_winograd && p->gradient() == GradientIn::neither &&
             p->inputs[0].node != &node;
    });
  }

  Value for_all_runs(const Node& node, const Product& p, Port source, cpu::Packing& how) {
    constexpr std::int64_t kFewestColumns = 8;
    const Shape& shape = p.inputs[1].type().shape;
    if (!settled_.has(*p.inputs[1].node) || p.gradient() != GradientIn::neither ||
        shape[how.transposed ? -2 : -1] < kFewestColumns)
      return {};
    const auto fits = [&](const cpu::Packing& form) {
      if (form.winograd_tile == 0 && source.node->role == Role::read &&
          is_only_multiplied(*source.node))
        return true;
      const Type type = cpu::packed_type({form, {source.type(), {DType::none, shape}}});
      // In bf16 they are what casting would have made anyway.
      const auto bytes =
          type.dtype == bf16 ? 0 : static_cast<double>(byte_size(type.dtype, type.shape));
      const std::pair key(source, Attributes(form).text());
      if (bytes > room_ && !copies_.contains(key)) return false;
      if (copies_.insert(key).second) room_ -= bytes;
      return true;
    };
    const int tile = p.pass && editor_.planning.passes.winograd
                         ? winograd_tile(editor_, *p.pass, node, true)
                         : 0;
    if (tile > 0 && fits({how.dtype, how.transposed, tile})) {
      how.winograd_tile = tile;
    } else if (how.winograd_tile > 0 || !fits(how)) {
      return {};
    }
    return apply_one(pack_record(true), {editor_.value(source), editor_.value(shape_of_weights(p))},
                     how);
  }

  Value for_a_loop(const Node& node, const Product& p, Port source, const cpu::Packing& how) {
    Frame* home = outermost_home(
        node.frame, [&](const Frame& frame) { return !is_outside(p.inputs[1], frame); });
    const auto is_thin = [attributes = node.attributes, inputs = signature_of(node).inputs](
                             const Binding& b) { return cpu::is_thin({attributes, b(inputs)}); };
    if (home == node.frame || (!p.pass && editor_.symbols.decide(is_thin))) return {};
    Value& packed = hoisted_[{p.inputs[1], Attributes(how).text(), home, node.device}];
    const ContextGuard before(editor_.graph(), home);
    if (!packed.defined())
      packed = apply_one(pack_record(false),
                         {editor_.value(source), editor_.value(shape_of_weights(p))}, how);
    return packed;
  }

  Editor& editor_;
  Settled settled_;
  double room_;
  std::set<std::pair<Port, std::string>> copies_;
  std::map<std::tuple<Port, std::string, const Frame*, const std::string*>, Value> hoisted_;
};

}  // namespace

void pack_weights(Editor& editor) {
  Packer packer(editor);
  editor.rebuild_all(*editor.graph().root(), [&](Node& node) { packer.visit(node); });
}

}  // namespace freshet::internal
