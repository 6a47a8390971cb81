// Ops that mix the elements along some axes: reductions, sorting, norms and matrix products.
#include "ops/defs/reduce/reductions.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "ops/defs/array/layout.h"
#include "ops/defs/products/products.h"
#include "ops/defs/reduce/order.h"
#include "runtime/io/onnx/export/rules.h"

namespace freshet::internal::onnx::exporting {
namespace {

Name widened(const Use& u, const Name& x) {
  return u.b.cast(x, stored(u[0].dtype), computable(u[0].dtype));
}

Name narrowed(const Use& u, const Name& y) {
  return u.b.cast(y, computable(u[0].dtype), stored(u[0].dtype));
}

/// 1 for each NaN. In Freshet those win, but runtimes may pass over them.
Name nans(Builder& b, const Name& x) { return b.cast(b.op("IsNaN", {x}), boolean, u8); }

Terms reduce(const Use& u) {
  const auto& [fold, axes, keep_dims] = u.get<Reduce>();
  if (axes.empty()) return {u[0]};
  Term y = u[0];
  Ints positions;
  for (const int axis : std::views::reverse(axes)) {
    positions.insert(positions.begin(), u[0].position(axis));
    y.sizes[axis] = 1;
    if (!keep_dims) y = y.without(axis);
  }
  const auto apply = [&](const char* op, const Name& x) {
    return u.b.op(op, {x, u.b.constant(positions)}, {{"keepdims", keep_dims ? 1 : 0}});
  };
  const Name x = u.b.as_is(u[0]);
  if (fold == Fold::sum) return u.result(narrowed(u, apply("ReduceSum", widened(u, x))), y);
  const Name extreme = apply(fold == Fold::max ? "ReduceMax" : "ReduceMin", x);
  if (!is_float(y.dtype)) return u.result(extreme, y);
  const Name has_nan = u.b.cast(apply("ReduceMax", nans(u.b, x)), u8, boolean);
  return u.result(u.b.op("Where", {has_nan, u.b.number(std::nan(""), y.dtype), extreme}), y);
}

Terms sum_to(const Use& u) {
  Builder& b = u.b;
  const Term& x = u[0];
  if (x.sizes == u[1].sizes) return {x};
  const int added = x.rank() - u[1].rank();
  // An axis that a run may or may not sum becomes two: [n, 1], or else [1, n].
  Ints parts;
  Ints summed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const std::int64_t kept = axis < added ? 1 : u[1].sizes[axis - added];
    if (kept == 1 || (is_symbol(kept) && kept != x.sizes[axis])) {
      summed.push_back(std::ssize(parts));
      parts.push_back(b.size("Div", x.sizes[axis], b.size("Add", b.size("Sub", kept, 1), 1)));
    }
    if (kept != 1) parts.push_back(kept);
  }
  Name y = parts == x.sizes ? b.plain(x) : b.reshape(b.plain(x), parts);
  if (!summed.empty()) y = narrowed(u, b.op("ReduceSum", {widened(u, y), b.constant(summed)}));
  return u.result(b.reshape(y, u[1].sizes), u[1].sizes);
}

Terms argmax(const Use& u) {
  const int axis = u.get<Along>().axis;
  Builder& b = u.b;
  const AttributeMap along{{"axis", u[0].position(axis)}, {"keepdims", 0}};
  const Name x = widened(u, b.as_is(u[0]));
  Name y = b.op("ArgMax", {x}, along);
  if (is_float(u[0].dtype)) {
    const Name has_nan =
        b.op("ReduceMax", {nans(b, x), b.vector({u[0].position(axis)})}, {{"keepdims", 0}});
    y = b.op("Where", {b.cast(has_nan, u8, boolean), b.op("ArgMax", {nans(b, x)}, along), y});
  }
  return u.result(y, u[0].without(axis));
}

/// TopK puts equal elements in the order of their positions too.
Terms argsort(const Use& u) {
  const auto& [descending, count] = u.get<Ranking>();
  Term y = u[0];
  y.sizes.back() = count.value_or(y.sizes.back());
  if (y.sizes.back() == 0) return u.result(u.b.full(y.sizes, 0, i64), y.sizes);
  return u.result(
      u.b.emit("TopK", {widened(u, u.b.as_is(u[0])), u.b.vector({y.sizes.back()})}, 2,
               {{"axis", y.position(y.rank() - 1)}, {"largest", descending ? 1 : 0}})[1],
      y);
}

Terms recurrence(const Use& u) {
  if (u.inputs.size() > 1) return {};
  const auto [axis, reverse] = u.get<Recurrence>();
  return u.result(u.b.op("CumSum", {u.b.as_is(u[0]), u.b.scalar(u[0].position(axis))},
                         {{"reverse", reverse ? 1 : 0}}),
                  u[0]);
}

Terms softmax(const Use& u) {
  return u.result(u.b.op(u.get<Softmax>().logarithm ? "LogSoftmax" : "Softmax", {u.b.as_is(u[0])},
                         {{"axis", u[0].position(u[0].rank() - 1)}}),
                  u[0]);
}

Terms row_norm(const Use& u) {
  const auto [epsilon, centers] = u.get<RowNorm>();
  if (!centers || u[0].dtype == f64) return {};
  return u.result(u.b.op("LayerNormalization", {u.b.plain(u[0]), u.b.plain(u[1]), u.b.plain(u[2])},
                         {{"epsilon", epsilon}}),
                  u[0].sizes);
}

Term flipped(const Term& x, bool flips) {
  Layout order = plain_layout(x.rank());
  if (flips) std::swap(order.back(), order[x.rank() - 2]);
  return x.transposed(order);
}

Terms matmul(const Use& u) {
  Builder& b = u.b;
  const auto [flip_a, flip_b, gradient] = u.get<Matmul>();
  const Term left = flipped(u[0], flip_a);
  const Term right = flipped(u[1], flip_b);
  Ints sizes = broadcast_sizes({left.sizes.begin(), left.sizes.end() - 2},
                               {right.sizes.begin(), right.sizes.end() - 2});
  sizes.insert(sizes.end(), {left.sizes[left.rank() - 2], right.sizes.back()});
  const auto is_turned = [](const Term& x) { return x.layout[0] == 1 ? 1 : 0; };
  if (sizes.size() == 2 && is_float(left.dtype) && gradient == GradientIn::neither &&
      is_turned(left) + is_turned(right) > 0) {
    return u.result(b.op("Gemm", {b.as_is(left), b.as_is(right)},
                         {{"transA", is_turned(left)}, {"transB", is_turned(right)}}),
                    sizes);
  }
  Names factors{widened(u, b.plain(left)), widened(u, b.plain(right))};
  if (gradient != GradientIn::neither) {
    // What meets only zeros, such as attention's padding, may hold anything.
    const std::size_t mask = gradient == GradientIn::first ? 0 : 1;
    const Name zero = b.number(0, left.dtype);
    const Name totals =
        b.op("ReduceL1", {factors[mask], b.constant(Ints{mask == 0 ? -2 : -1})}, {{"keepdims", 0}});
    const Name is_unused =
        b.op("Equal", {b.op("Unsqueeze", {totals, b.constant(Ints{mask == 0 ? -1 : -2})}), zero});
    factors[1 - mask] = b.op("Where", {is_unused, zero, factors[1 - mask]});
  }
  return u.result(narrowed(u, b.op("MatMul", factors)), sizes);
}

}  // namespace

Rules reduction_rules() {
  return {{"reduce", reduce},         {"sum_to", sum_to},   {"argmax", argmax},
          {"argsort", argsort},       {"softmax", softmax}, {"row_norm", row_norm},
          {"recurrence", recurrence}, {"matmul", matmul}};
}

}  // namespace freshet::internal::onnx::exporting
