// Matrix products and convolutions, as the CPU's passes extend them.
#pragma once

#include "ops/cpu/kernels.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {

/// A product's node, taken apart.
struct Product {
  /// If it is one that the passes may change, in f32 or bf16.
  static std::optional<Product> of(const Editor& editor, const Node& node);

  GradientIn gradient() const;
  /// Whether it sums over the rows of both operands, as the gradient of weights does.
  bool sums_rows() const;
  /// Gives the number by which `extras` knows it.
  int add_input(const Value& value);
  /// Builds it, to wait for what `original` does.
  Value build(const Editor& editor, const Node& original) const;

  /// None for a matrix product.
  std::optional<ConvPass> pass;
  bool is_winograd;
  /// Those of the plain product.
  Attributes attributes;
  std::size_t operands;
  Ports inputs;
  cpu::Extras extras;
  /// The result's.
  DType dtype;
};

const Primitive& winograd_record(ConvPass pass);
/// For a plain convolution.
int winograd_tile(Editor& editor, ConvPass pass, const Node& node, bool is_packed);
/// Only one that the session is to keep is pure, and so counts as settled.
const Primitive& pack_record(bool is_kept);
/// The f32 value that this was cast from, if it is in bf16; else itself.
Port before_narrowing(const Editor& editor, Port port);

}  // namespace freshet::internal
