// The layout ops as strided copies.
#include "ops/defs/array/strided_copy.h"

#include "ops/defs/array/layout.h"
#include "ops/defs/kernels.h"

namespace freshet::internal {
namespace {

Region part_along(const Shape& shape, int axis, std::int64_t first) {
  return {whole(shape).strides, first * shape.axes(axis + 1, shape.rank()).elements()};
}

Region sliced(const Shape& shape, const Intervals& ranges) {
  Region region = whole(shape);
  for (int axis = 0; axis < std::ssize(ranges); ++axis) {
    const Span span = resolve(ranges[axis], shape[axis]);
    region.offset += span.first * region.strides[axis];
    region.strides[axis] *= span.step;
  }
  return region;
}

/// The copies between an array and its consecutive parts along an axis.
StridedCopies part_copies(const Shape& joined, const Types& parts, int axis, bool into_parts) {
  StridedCopies all;
  std::int64_t first = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Shape& part = parts[i].shape;
    const Region inside = part_along(joined, axis, first);
    all.copies.push_back(into_parts ? StridedCopy{part, inside, whole(part), 0, i}
                                    : StridedCopy{part, whole(part), inside, i, 0});
    first += part[axis];
  }
  return all;
}

StridedCopies fill_output(const Signature& s, const Region& from) {
  return {{{s.outputs[0].shape, from, whole(s.outputs[0].shape)}}};
}

/// Fills the output with `value`, and copies the input into a slice of it.
StridedCopies embed(const Signature& s, const Intervals& ranges, double value) {
  return {{{s.shape(0), whole(s.shape(0)), sliced(s.outputs[0].shape, ranges)}}, value};
}

}  // namespace

Region whole(const Shape& shape) { return {strides_of(shape, shape.rank())}; }

StridedCopies broadcast_copies(const Signature& s) {
  return fill_output(s, {strides_of(s.shape(0), s.outputs[0].shape.rank())});
}

StridedCopies transpose_copies(const Signature& s) {
  const auto& order = s.get<Transpose>().order;
  Region from{};
  for (std::size_t i = 0; i < order.size(); ++i)
    from.strides[i] = whole(s.shape(0)).strides[order[i]];
  return fill_output(s, from);
}

StridedCopies concat_copies(const Signature& s) {
  return part_copies(s.outputs[0].shape, s.inputs, s.get<Along>().axis, false);
}

StridedCopies split_copies(const Signature& s) {
  return part_copies(s.shape(0), s.outputs, s.get<Split>().axis, true);
}

StridedCopies slice_copies(const Signature& s) {
  return fill_output(s, sliced(s.shape(0), s.get<Slice>().ranges));
}

StridedCopies unslice_copies(const Signature& s) { return embed(s, s.get<Slice>().ranges, 0); }

StridedCopies pad_copies(const Signature& s) {
  Intervals ranges;
  for (const auto& width : s.get<Pad>().widths) ranges.push_back({width.first});
  return embed(s, ranges, s.get<Pad>().value);
}

Primitive with_copy_kernels(StridedCopies (*copies)(const Signature&), Primitive record) {
  record.traits.pure = true;
  record.cpu = [copies](const Signature& s) { return cpu::strided_copy(copies(s), s); };
  record.cuda =
      FRESHET_IF_CUDA([copies](const Signature& s) { return cuda::strided_copy(copies(s), s); });
  return record;
}

}  // namespace freshet::internal
