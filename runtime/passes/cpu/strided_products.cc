// Lets a batch of products read and write its matrices where they lie, so that moving an axis of
// heads copies nothing.
//
//   %2 = transpose(%0) {order=[0, 2, 1, 3]}
//   %3 = matmul(%1, %2)                         =>    %5 = strided_matmul(%1, %0)
//   %4 = transpose(%3) {order=[0, 2, 1, 3]}
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

/// The operands as a plain product would get them.
Types operands_of(const Signature& s) {
  const auto& how = s.get<StridedMatmul>();
  return {{s.dtype(0), how.permuted(0, s.shape(0))}, {s.dtype(1), how.permuted(1, s.shape(1))}};
}

Types infer_strided(const Signature& s) {
  const auto& how = s.get<StridedMatmul>();
  const Type plain = matmul_record().infer({how.product, operands_of(s)})[0];
  return {{plain.dtype, how.permuted(2, plain.shape)}};
}

double strided_cost(const Signature& s) {
  return matmul_record().cost({s.get<StridedMatmul>().product, operands_of(s), s.outputs});
}

const Primitive& strided_record() {
  static const Primitive record{.name = "strided_matmul",
                                .infer = infer_strided,
                                .cpu = cpu::in_f32(cpu::strided_matmul),
                                .cost = strided_cost,
                                .traits = {.pure = true}};
  return record;
}

/// Empty unless it is a transpose that `product` can do the work of.
std::vector<int> order_of(const Editor& editor, const Node* node, const Node& product) {
  const bool fits = node != nullptr && node->role == Role::kernel && editor.is_pure(*node) &&
                    node->controls.empty() && node->frame == product.frame &&
                    node->device == product.device;
  return fits ? transposed_axes(*node) : std::vector<int>();
}

void fold_transposes(Editor& editor, Node& node) {
  if (!editor.is(node, matmul_record()) || !node.controls.empty()) return;
  const int rank = node.types[0].shape.rank();
  if (rank < 3 || node.inputs[0].type().shape.rank() != node.inputs[1].type().shape.rank()) return;
  const std::vector<int> plain = axis_range(0, rank);
  StridedMatmul how{node.get<Matmul>(), {plain, plain, plain}};
  Ports inputs = node.inputs;
  for (const std::size_t i : {0, 1}) {
    std::vector<int> order = order_of(editor, inputs[i].node, node);
    if (order.empty() || std::max(order[rank - 2], order[rank - 1]) != rank - 1) continue;
    if (order.back() != rank - 1) {
      std::swap(order[rank - 2], order[rank - 1]);
      bool& flips = i == 0 ? how.product.transpose_a : how.product.transpose_b;
      flips = !flips;
    }
    how.orders.at(i) = order;
    inputs[i] = inputs[i].node->inputs[0];
  }
  Node* replaced = &node;
  if (const auto users = editor.users(node); users.size() == 1) {
    if (const std::vector<int> order = order_of(editor, users[0], node);
        !order.empty() && order.back() == rank - 1) {
      how.orders[2] = order;
      replaced = users[0];
    }
  }
  if (inputs == node.inputs && replaced == &node) return;
  const Port product = port_of(apply_one(strided_record(), values_of(editor.graph(), inputs), how));
  editor.replace({replaced}, product);
  editor.supersede(*replaced, *product.node);
}

}  // namespace

void strided_products(Editor& editor) {
  editor.rebuild_all(*editor.graph().root(), [&](Node& node) { fold_transposes(editor, node); });
}

}  // namespace freshet::internal
