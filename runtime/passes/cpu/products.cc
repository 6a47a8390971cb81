// The records of products that have extras. They keep the plain ones' names.
#include "runtime/passes/cpu/products.h"

#include "ops/defs/records.h"

namespace freshet::internal {
namespace {

struct Extended {
  Attributes plain;
  std::size_t operands;
  cpu::Extras extras;
  DType dtype;
};

std::string to_string(const Extended& product) {
  return message("{} with {} after {} to {}", product.plain.text(),
                 Attributes(product.extras).text(), product.operands, product.dtype);
}

Signature plain_signature(const Signature& s) {
  const auto& product = s.get<Extended>();
  Signature plain{product.plain, s.inputs, s.outputs, s.threads};
  plain.inputs.resize(product.operands);
  plain.inputs[1].dtype = s.dtype(0);
  return plain;
}

struct Variant {
  Variant(std::optional<ConvPass> which, bool has_winograd)
      : pass(which),
        is_winograd(has_winograd),
        plain(!pass         ? &matmul_record()
              : is_winograd ? &winograd_record(*pass)
                            : &convolution_record(*pass)) {
    extended.name = plain->name;
    extended.infer = [base = plain](const Signature& s) {
      return Types{{s.get<Extended>().dtype, base->infer(plain_signature(s))[0].shape}};
    };
    extended.cpu = [which, has_winograd](const Signature& s) {
      const Signature own = plain_signature(s);
      const cpu::Extras& extras = s.get<Extended>().extras;
      if (!which) return cpu::matmul(own, extras);
      return (has_winograd ? cpu::winograd : cpu::convolution)(
          *which, convolution_window(*which, own), own, extras);
    };
    extended.cost = [base = plain](const Signature& s) { return base->cost(plain_signature(s)); };
    extended.traits.pure = true;
  }

  std::optional<ConvPass> pass;
  bool is_winograd;
  const Primitive* plain;
  Primitive extended;
};

const std::vector<Variant>& variants() {
  static const auto all = [] {
    std::vector<Variant> made{{{}, false}};
    for (const ConvPass pass : {ConvPass::forward, ConvPass::image, ConvPass::filter})
      made.insert(made.end(), {{pass, false}, {pass, true}});
    return made;
  }();
  return all;
}

}  // namespace

std::optional<Product> Product::of(const Editor& editor, const Node& node) {
  const auto variant = std::ranges::find_if(variants(), [&](const Variant& each) {
    return node.primitive == each.plain || node.primitive == &each.extended;
  });
  if (variant == variants().end() || !editor.is_pure(node)) return {};
  const Type& type = node.types[0];
  if ((type.dtype != f32 && type.dtype != bf16) || type.shape.elements() == 0 ||
      node.inputs[1].type().shape.elements() == 0)
    return {};
  const Extended own = node.primitive == variant->plain
                           ? Extended{node.attributes, node.inputs.size(), {}, type.dtype}
                           : node.get<Extended>();
  return Product{variant->pass, variant->is_winograd, own.plain, own.operands,
                 node.inputs,   own.extras,           own.dtype};
}

GradientIn Product::gradient() const {
  return pass ? attributes.get<Convolving>().gradient : attributes.get<Matmul>().gradient;
}

bool Product::sums_rows() const {
  return pass ? pass == ConvPass::filter : attributes.get<Matmul>().transpose_a;
}

int Product::add_input(const Value& value) {
  inputs.push_back(port_of(value));
  return static_cast<int>(inputs.size()) - 1;
}

Value Product::build(const Editor& editor, const Node& original) const {
  const auto variant = std::ranges::find_if(variants(), [&](const Variant& each) {
    return each.pass == pass && each.is_winograd == is_winograd;
  });
  Value result = apply_one(variant->extended, values_of(editor.graph(), inputs),
                           Extended{attributes, operands, extras, dtype});
  port_of(result).node->controls = original.controls;
  return result;
}

const Primitive& winograd_record(ConvPass pass) {
  const auto make = [](ConvPass own) {
    Primitive record = convolution_record(own);
    record.name += "_winograd";
    record.cpu = [own](const Signature& s) {
      return cpu::winograd(own, convolution_window(own, s), s);
    };
    return record;
  };
  static const std::array records{make(ConvPass::forward), make(ConvPass::image),
                                  make(ConvPass::filter)};
  return records.at(static_cast<std::size_t>(pass));
}

const Primitive& pack_record(bool is_kept) {
  const auto make = [](bool pure) {
    return Primitive{.name = "pack",
                     .infer = [](const Signature& s) { return Types{cpu::packed_type(s)}; },
                     .cpu = cpu::pack,
                     .traits = {.pure = pure}};
  };
  static const std::array records{make(false), make(true)};
  return records[is_kept ? 1 : 0];
}

Port before_narrowing(const Editor& editor, Port port) {
  const Node& node = *port.node;
  const bool narrows = editor.is(node, cast_record()) && node.controls.empty() &&
                       port.type().dtype == bf16 && node.inputs[0].type().dtype == f32;
  return narrows ? node.inputs[0] : port;
}

}  // namespace freshet::internal
