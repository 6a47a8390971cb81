// Ops that move elements by index: gather and scatter.
#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "ops/defs/registry.h"

FRESHET_KERNELS(gather)
FRESHET_KERNELS(scatter)

namespace freshet {
namespace internal {
namespace {

Shape gathered(const Signature& s, int axis) {
  require(is_integer(s.dtype(1)), "indices must be integers, not {}", s.inputs[1]);
  require_axis(s, axis);
  Shape shape = s.shape(0).axes(0, axis);
  if (s.get<Indexing>().batched) {
    require(s.shape(0).rank() == axis + 1 && s.shape(1).rank() == axis + 1,
            "each line's own indices go along the last axis");
    require(compatible(shape, s.shape(1).axes(0, axis)),
            "the indices {} and the array {} differ along another axis", s.shape(1), s.shape(0));
    return s.shape(1);
  }
  shape.append(s.shape(1));
  shape.append(s.shape(0).axes(axis + 1, s.shape(0).rank()));
  return shape;
}

/// The axis of the gathered array that the split axis of the array (0) or the indices (1) becomes.
int gathered_axis(const Splits& s, std::size_t input, int axis) {
  const int split = s.sharding().axis;
  if (input == 1) return axis + split;
  return split < axis ? split : split + s.shape(1).rank() - 1;
}

MaybeSharding shard_gather(const Splits& s) {
  const int axis = s.get<Indexing>().axis;
  const int split = s.sharding().axis;
  if (split == kPartial || (s.kept == 0 && split == axis)) return {};
  return s.along({s.kept == 0 ? split : kWhole, s.kept == 1 ? split : kWhole},
                 {gathered_axis(s, s.kept, axis)});
}

/// Each replica adds its own updates into a partial sum, or has its own part of the array.
MaybeSharding shard_scatter(const Splits& s) {
  const auto [axis, adds, positions, batched] = s.get<Indexing>();
  const int split = s.sharding().axis;
  if (split == kPartial) return s.along({kPartial, kWhole, kPartial}, {kPartial});
  if (s.kept == 0)
    return split == axis ? MaybeSharding()
                         : s.along({split, kWhole, gathered_axis(s, 0, axis)}, {split});
  const int indices = s.shape(1).rank();
  const int updates = s.kept == 1 ? axis + split : split;
  if (updates >= axis && updates < axis + indices)
    return adds ? s.along({kPartial, updates - axis, updates}, {kPartial}) : MaybeSharding();
  const int own = updates < axis ? updates : updates - indices + 1;
  return s.along({own, kWhole, updates}, {own});
}

/// `Rule`, with each replica told where its indices lie.
template <ShardingRule Rule>
MaybeSharding with_positions(const Splits& s) {
  MaybeSharding chosen = s.get<Indexing>().batched ? by_rows(s) : Rule(s);
  if (!chosen || !chosen->inputs[1].is_split()) return chosen;
  chosen->attributes = [own = s.get<Indexing>(), whole = s.shape(1),
                        sharding = chosen->inputs[1]](Shard shard) {
    return Indexing{own.axis, own.adds, {whole, sharding, shard}, own.batched};
  };
  return chosen;
}

Types infer_scatter(const Signature& s) {
  const Shape wanted = gathered(s, s.get<Indexing>().axis);
  require_same_dtype(s, 0, 2);
  require(!s.get<Indexing>().adds || s.dtype(0) != boolean, "cannot add bools; cast first");
  require(compatible(wanted, s.shape(2)), "indices {} into {} need updates of shape {}, not {}",
          s.shape(1), s.shape(0), wanted, s.shape(2));
  return {s.inputs[0]};
}

/// For each of `indices`, whether no later one is equal, shaped to broadcast with the updates.
Value wins(const Value& x, const Value& indices, int axis) {
  Graph& graph = x.graph();
  const Value count = count_along(indices, axis_range(0, indices.rank()), i64);
  const Value order = reshape_to(range(graph, count, i64), shape_of(indices));
  const Value winners = scatter(zeros(graph, {dim(x, axis, i64)}, i64), indices, order);
  Sizes sizes = dims(indices);
  sizes.insert(sizes.end(), x.rank() - axis - 1, Size(1));
  return reshape(gather(winners, indices) == order, sizes);
}

Values scatter_gradient(const Backward& b) {
  const auto [axis, adds, positions, batched] = b.get<Indexing>();
  const Value& g = b.gradients[0];
  const Value& indices = b.inputs[1];
  const Value picked = apply_one(gather_record(), {g, indices}, Indexing{axis, false, {}, batched});
  if (adds) return {g, {}, picked};
  return {
      scatter(g, indices, zeros_like(picked), axis), {}, select(wins(g, indices, axis), picked, 0)};
}

Value apply_scatter(const Value& x, const Operand& indices, const Operand& updates, int axis,
                    bool adds) {
  axis = Check(x, "scatter").axis(x.shape(), axis);
  const Value positions = indices.to_value(x.graph(), i64);
  Value values = updates.to_value(x.graph(), x.dtype());
  if (values.rank() == 0 && positions.rank() + x.rank() > 1) {
    Sizes sizes = dims(x);
    const Sizes inserted = dims(positions);
    sizes.insert(sizes.erase(sizes.begin() + axis), inserted.begin(), inserted.end());
    values = broadcast_to(values, sizes);
  }
  return apply_one(scatter_record(), {x, positions, values}, Indexing{axis, adds});
}

}  // namespace

bool is_zeros(const Node& node) {
  if (node.primitive != &broadcast_record()) return false;
  const Node& source = *node.inputs[0].node;
  return source.role == Role::constant && source.get<Tensor>().size() == 1 &&
         source.get<Tensor>().item<double>() == 0;
}

Positions::Positions(const Shape& whole, const Sharding& sharding, Shard shard) {
  const std::int64_t row = sharding.inner * whole.axes(sharding.axis + 1, whole.rank()).elements();
  if (row <= 0 || shard.count == 0) return;
  first = shard.first * row;
  run = shard.count * row;
  gap = (sharding.batch - shard.count) * row;
}

const Primitive& gather_record() {
  static const Primitive record{
      .name = "gather",
      .attributes = Indexing{},
      .infer =
          [](const Signature& s) {
            return Types{{s.dtype(0), gathered(s, s.get<Indexing>().axis)}};
          },
      .gradient =
          [](const Backward& b) {
            const auto& at = b.get<Indexing>();
            return Values{apply_one(scatter_record(),
                                    {zeros_like(b.inputs[0]), b.inputs[1], b.gradients[0]},
                                    Indexing{at.axis, true, {}, at.batched})};
          },
      .split = with_positions<shard_gather>,
      .cpu = cpu::gather,
      .cuda = FRESHET_IF_CUDA(cuda::gather),
      .cost =
          [](const Signature& s) {
            return static_cast<double>(s.outputs[0].shape.elements()) / 2;
          }};
  return record;
}

const Primitive& scatter_record() {
  static const Primitive record{.name = "scatter",
                                .attributes = Indexing{},
                                .infer = infer_scatter,
                                .gradient = scatter_gradient,
                                .split = with_positions<shard_scatter>,
                                .cpu = cpu::scatter,
                                .cuda = FRESHET_IF_CUDA(cuda::scatter),
                                .traits = {.in_place = 1}};
  return record;
}

Value add_scattered(const Value& total, const Value& part) {
  const Node& node = *port_of(part).node;
  if (node.primitive != &scatter_record() || !node.get<Indexing>().adds ||
      !is_zeros(*node.inputs[0].node)) {
    return {};
  }
  const Values inputs = values_of(graph_of(part), node.inputs);
  return apply_one(scatter_record(), {total, inputs[1], cast(inputs[2], total.dtype())},
                   node.attributes);
}

}  // namespace internal

using namespace internal;

Value gather(const Arg& x, const Operand& indices, int axis) {
  axis = Check(x, "gather").axis(x.shape(), axis);
  return apply_one(gather_record(), {x, indices.to_value(x.graph(), i64)}, Indexing{axis});
}

Value scatter(const Arg& x, const Operand& indices, const Operand& updates, int axis) {
  return apply_scatter(x, indices, updates, axis, false);
}

Value scatter_add(const Arg& x, const Operand& indices, const Operand& updates, int axis) {
  return apply_scatter(x, indices, updates, axis, true);
}

Value take_along_axis(const Arg& x, const Arg& indices, int axis) {
  const Check check(x, "take_along_axis");
  axis = check.axis(x.shape(), axis);
  check(indices.rank() == x.rank(), "the indices {} need as many axes as the array {}",
        indices.shape(), x.shape());
  const Value taken =
      apply_one(gather_record(), {swap_axes(x, axis, -1), swap_axes(indices, axis, -1)},
                Indexing{x.rank() - 1, false, {}, true});
  return swap_axes(taken, axis, -1);
}

Value from_end(const Arg& indices, const Size& size) {
  Check(indices, "from_end")(is_integer(indices.dtype()), "indices must be integers, not {}",
                             indices.dtype());
  const Value wide = cast(indices, i64);
  return select(wide < 0, wide + size_value(indices.graph(), size, "from_end"), wide);
}

Value slice_at(const Arg& x, int axis, const Size& start, const Size& count) {
  return gather(x, range(x.graph(), count, i64) + size_value(x.graph(), start, "slice_at"), axis);
}

Value update_at(const Arg& x, int axis, const Size& start, const Arg& updates) {
  Check(x, "update_at")(updates.rank() == x.rank(),
                        "the updates {} need as many axes as the array {}", updates.shape(),
                        x.shape());
  const Value positions = range(x.graph(), dim(updates, axis, i64), i64);
  return scatter(x, positions + size_value(x.graph(), start, "update_at"), updates, axis);
}

Records internal::indexing_records() { return {&gather_record(), &scatter_record()}; }

}  // namespace freshet
