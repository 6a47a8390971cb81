// The layout ops as strided copies.
#include "ops/moves.h"

#include "ops/kernels.h"
#include "ops/layout.h"

namespace freshet::internal {
namespace {

Region part_along(const Shape& shape, int axis, std::int64_t first) {
  return {whole(shape).strides, first * shape.axes(axis + 1, shape.rank()).elements()};
}

Region sliced(const Shape& shape, const Ranges& ranges) {
  Region region = whole(shape);
  for (int axis = 0; axis < std::ssize(ranges); ++axis) {
    const Span span = resolve(ranges[axis], shape[axis]);
    region.offset += span.first * region.strides[axis];
    region.strides[axis] *= span.step;
  }
  return region;
}

/// The copies between an array and its consecutive parts along an axis.
Moves part_moves(const Shape& joined, const Types& parts, int axis, bool into_parts) {
  Moves moves;
  std::int64_t first = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Shape& part = parts[i].shape;
    const Region inside = part_along(joined, axis, first);
    moves.copies.push_back(into_parts ? Move{part, inside, whole(part), 0, i}
                                      : Move{part, whole(part), inside, i, 0});
    first += part[axis];
  }
  return moves;
}

Moves fill_output(const Signature& s, const Region& from) {
  return {{{s.outputs[0].shape, from, whole(s.outputs[0].shape)}}};
}

/// Fills the output with `value`, and copies the input into a slice of it.
Moves embed(const Signature& s, const Ranges& ranges, double value) {
  return {{{s.shape(0), whole(s.shape(0)), sliced(s.outputs[0].shape, ranges)}}, value};
}

}  // namespace

Region whole(const Shape& shape) { return {strides_of(shape, shape.rank())}; }

Moves broadcast_moves(const Signature& s) {
  return fill_output(s, {strides_of(s.shape(0), s.outputs[0].shape.rank())});
}

Moves transpose_moves(const Signature& s) {
  const auto& order = s.get<std::vector<int>>();
  Region from{};
  for (std::size_t i = 0; i < order.size(); ++i)
    from.strides[i] = whole(s.shape(0)).strides[order[i]];
  return fill_output(s, from);
}

Moves concat_moves(const Signature& s) {
  return part_moves(s.outputs[0].shape, s.inputs, s.get<int>(), false);
}

Moves split_moves(const Signature& s) {
  return part_moves(s.shape(0), s.outputs, s.get<Split>().axis, true);
}

Moves slice_moves(const Signature& s) {
  return fill_output(s, sliced(s.shape(0), s.get<Ranges>()));
}

Moves unslice_moves(const Signature& s) { return embed(s, s.get<Ranges>(), 0); }

Moves pad_moves(const Signature& s) {
  Ranges ranges;
  for (const auto& width : s.get<Pad>().widths) ranges.push_back({width.first});
  return embed(s, ranges, s.get<Pad>().value);
}

Primitive moving(Moves (*moves)(const Signature&), Primitive record) {
  record.traits.pure = true;
  record.cpu = [moves](const Signature& s) { return cpu::move(moves(s), s); };
  record.cuda = FRESHET_IF_CUDA([moves](const Signature& s) { return cuda::move(moves(s), s); });
  return record;
}

}  // namespace freshet::internal
