// Ops that move elements by position: transpose, concat, split, slice and pad.
#include "ops/defs/array/layout.h"

#include <algorithm>

#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "ops/defs/registry.h"

namespace freshet {
namespace internal {
namespace {

using Permutation = std::vector<int>;

Types infer_transpose(const Signature& s) {
  require(std::ranges::is_permutation(s.get<Transpose>().order, axis_range(0, s.shape(0).rank())),
          "the order must name each axis of {} once", s.shape(0));
  Shape shape;
  for (const int axis : s.get<Transpose>().order) shape.push_back(s.shape(0)[axis]);
  return {{s.dtype(0), shape}};
}

Values transpose_gradient(const Backward& b) {
  const auto& order = b.get<Transpose>().order;
  Permutation inverse(order.size());
  for (int i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return {transpose(b.gradients[0], inverse)};
}

MaybeSharding shard_transpose(const Splits& s) {
  if (s.sharding().is_partial()) return all_alike(s);
  const auto& order = s.get<Transpose>().order;
  return s.along({s.sharding().axis},
                 {static_cast<int>(std::ranges::find(order, s.sharding().axis) - order.begin())});
}

const Primitive& transpose_record() {
  static const Primitive record =
      with_copy_kernels(transpose_copies, {.name = "transpose",
                                           .attributes = Transpose{},
                                           .infer = infer_transpose,
                                           .gradient = transpose_gradient,
                                           .split = shard_transpose});
  return record;
}

/// It refuses a size that no shape can have, so a running total cannot overflow.
std::int64_t joined_size(std::int64_t a, std::int64_t b) {
  return a < 0 || b < 0 ? kUnknown : Shape{a + b}[0];
}

Types infer_split(const Signature& s) {
  const auto& split = s.get<Split>();
  require_axis(s, split.axis);
  require(split.count > 0 && std::ranges::all_of(split.sizes, [](auto part) { return part >= 0; }),
          "it needs one or more sizes, none negative");
  const std::int64_t size = s.shape(0)[split.axis];
  std::vector<std::int64_t> sizes = split.sizes;
  for (std::size_t i = 1; i < s.inputs.size(); ++i) {
    require(s.shape(i).rank() == s.shape(0).rank(), "{} is no part of {}", s.shape(i), s.shape(0));
    sizes.push_back(s.shape(i)[split.axis]);
  }
  if (sizes.empty()) sizes.assign(split.count, size < 0 ? kUnknown : size / split.count);
  require(std::ssize(sizes) == split.count, "it has {} sizes for {} parts", sizes.size(),
          split.count);
  Types parts;
  std::int64_t total = 0;
  for (const std::int64_t part : sizes) {
    parts.push_back({s.dtype(0), s.shape(0).with(split.axis, part)});
    total = joined_size(total, part);
  }
  require(compatible(total, size), "cannot split axis {} of {} into {} parts that add up to {}",
          split.axis, s.shape(0), split.count, total);
  return parts;
}

/// Along the split axis, it can only undo a join of equal batches.
MaybeSharding shard_split(const Splits& s) {
  const auto& split = s.get<Split>();
  if (s.kept != 0) return {};
  if (s.sharding().axis != split.axis)
    return s.along({s.sharding().axis}, std::vector(split.count, s.sharding().axis));
  if (s.sharding().outer % split.count != 0 || !split.sizes.empty()) return {};
  Sharding part = s.sharding();
  part.outer /= split.count;
  OpSharding chosen{Shardings(s.inputs.size(), part), Shardings(split.count, part)};
  chosen.inputs[0] = s.sharding();
  return chosen;
}

Types infer_concat(const Signature& s) {
  const int axis = s.get<Along>().axis;
  require_axis(s, axis);
  Shape shape = s.shape(0).with(axis, kUnknown);
  std::int64_t total = 0;
  for (std::size_t i = 0; i < s.inputs.size(); ++i) {
    require_same_dtype(s, 0, i);
    require(compatible(shape, s.shape(i)),
            "cannot join {} and {} along axis {}: another axis differs", s.shape(0), s.shape(i),
            axis);
    shape = refine(shape, s.shape(i)).with(axis, kUnknown);
    total = joined_size(total, s.shape(i)[axis]);
  }
  return {{s.dtype(0), shape.with(axis, total)}};
}

Values concat_gradient(const Backward& b) {
  Values inputs{b.gradients[0]};
  for (const Value& part : b.inputs) inputs.push_back(shape_of(part));
  return freshet::apply(split_record(), inputs,
                        Split{b.get<Along>().axis, static_cast<int>(b.inputs.size())});
}

MaybeSharding shard_concat(const Splits& s) {
  MaybeSharding chosen = all_alike(s);
  if (s.sharding().axis == s.get<Along>().axis) chosen->outputs[0].outer *= std::ssize(s.inputs);
  return chosen;
}

Shape sliced(Shape shape, const Intervals& ranges) {
  require(std::ssize(ranges) <= shape.rank(), "{} ranges are too many for the shape {}",
          ranges.size(), shape);
  for (int axis = 0; axis < std::ssize(ranges); ++axis) {
    require(ranges[axis].step != 0, "a step cannot be 0");
    if (shape[axis] >= 0) shape = shape.with(axis, resolve(ranges[axis], shape[axis]).count);
  }
  return shape;
}

MaybeSharding shard_slice(const Splits& s) {
  if (s.sharding().is_partial()) return s.along({kPartial}, {kPartial});
  const auto& ranges = s.get<Slice>().ranges;
  const Interval range =
      s.sharding().axis < std::ssize(ranges) ? ranges[s.sharding().axis] : Interval();
  return range.begin.value_or(0) == 0 && !range.end && range.step == 1 ? all_alike(s)
                                                                       : MaybeSharding();
}

/// Zeros of the shape in input 1, with input 0 where a slice would take it from.
const Primitive& unslice_record() {
  static const Primitive record = with_copy_kernels(
      unslice_copies, {.name = "unslice",
                       .attributes = Slice{},
                       .infer =
                           [](const Signature& s) {
                             require(
                                 compatible(sliced(s.shape(1), s.get<Slice>().ranges), s.shape(0)),
                                 "{} is not that slice of {}", s.shape(0), s.shape(1));
                             return Types{{s.dtype(0), s.shape(1)}};
                           },
                       .gradient =
                           [](const Backward& b) {
                             return freshet::apply(slice_record(), b.gradients, b.attributes);
                           },
                       .split = shard_slice});
  return record;
}

Types infer_pad(const Signature& s) {
  const auto& widths = s.get<Pad>().widths;
  require(std::ssize(widths) == s.shape(0).rank(),
          "it needs a pair of widths for each axis of {}, not {}", s.shape(0), widths.size());
  Shape shape;
  for (const auto& [before, after] : widths) {
    require(before >= 0 && after >= 0, "widths cannot be negative, as in ({}, {}); use slice",
            before, after);
    const Shape added{std::max(before, after)};  // refuses widths whose sum could overflow
    const std::int64_t size = s.shape(0)[shape.rank()];
    shape.push_back(size < 0 ? kUnknown : before + size + after);
  }
  return {{s.dtype(0), shape}};
}

Values pad_gradient(const Backward& b) {
  Intervals ranges;
  for (const auto& [before, after] : b.get<Pad>().widths) {
    ranges.push_back({before, after > 0 ? std::optional(-after) : std::nullopt});
  }
  return freshet::apply(slice_record(), b.gradients, Slice{ranges});
}

MaybeSharding shard_pad(const Splits& s) {
  const auto& [widths, value] = s.get<Pad>();
  const bool fits = s.sharding().is_split()
                        ? widths[s.sharding().axis] == std::pair<std::int64_t, std::int64_t>()
                        : value == 0;
  return fits ? all_alike(s) : MaybeSharding();
}

const Primitive& pad_record() {
  static const Primitive record = with_copy_kernels(pad_copies, {.name = "pad",
                                                                 .attributes = Pad{},
                                                                 .infer = infer_pad,
                                                                 .gradient = pad_gradient,
                                                                 .split = shard_pad});
  return record;
}

}  // namespace

const Primitive& split_record() {
  static const Primitive record = with_copy_kernels(
      split_copies,
      {.name = "split",
       .attributes = Split{},
       .infer = infer_split,
       .gradient =
           [](const Backward& b) { return Values{concat(b.gradients, b.get<Split>().axis)}; },
       .split = shard_split});
  return record;
}

const Primitive& concat_record() {
  static const Primitive record = with_copy_kernels(concat_copies, {.name = "concat",
                                                                    .attributes = Along{},
                                                                    .infer = infer_concat,
                                                                    .gradient = concat_gradient,
                                                                    .split = shard_concat});
  return record;
}

const Primitive& slice_record() {
  static const Primitive record = with_copy_kernels(
      slice_copies, {.name = "slice",
                     .attributes = Slice{},
                     .infer =
                         [](const Signature& s) {
                           return Types{{s.dtype(0), sliced(s.shape(0), s.get<Slice>().ranges)}};
                         },
                     .gradient =
                         [](const Backward& b) {
                           return freshet::apply(unslice_record(),
                                                 {b.gradients[0], shape_of(b.inputs[0])},
                                                 b.attributes);
                         },
                     .split = shard_slice});
  return record;
}

Span resolve(const Interval& range, std::int64_t size) {
  const bool forward = range.step > 0;
  const std::int64_t low = forward ? 0 : -1;
  const std::int64_t high = forward ? size : size - 1;
  const auto place = [&](std::optional<std::int64_t> position, std::int64_t otherwise) {
    return position ? std::clamp(*position < 0 ? *position + size : *position, low, high)
                    : otherwise;
  };
  const std::int64_t first = place(range.begin, forward ? low : high);
  const std::int64_t last = place(range.end, forward ? high : low);
  const std::int64_t step = std::clamp(range.step, -size - 1, size + 1);
  const std::int64_t distance = std::max<std::int64_t>(forward ? last - first : first - last, 0);
  return {first, ceil_div(distance, std::abs(step)), step};
}

Value swap_axes(const Value& x, int a, int b) {
  Permutation order = axis_range(0, x.rank());
  std::swap(order[x.shape().index(a)], order[x.shape().index(b)]);
  return transpose(x, order);
}

Value move_axis(const Value& x, int from, int to) {
  Permutation order = axis_range(0, x.rank());
  order.erase(order.begin() + x.shape().index(from));
  order.insert(order.begin() + x.shape().index(to), x.shape().index(from));
  return transpose(x, order);
}

std::vector<int> transposed_axes(const Node& node) {
  return node.primitive == &transpose_record() ? node.get<Transpose>().order : Permutation();
}

}  // namespace internal

using namespace internal;

Value transpose(const Arg& x, const std::vector<int>& order) {
  const Check check(x, "transpose");
  const Permutation unchanged = axis_range(0, x.rank());
  Permutation axes = order.empty() ? Permutation(unchanged.rbegin(), unchanged.rend()) : order;
  for (int& axis : axes) axis = check.axis(x.shape(), axis);
  if (axes == unchanged) return identity(x);
  return apply_one(transpose_record(), {x}, Transpose{axes});
}

Value concat(const Values& parts, int axis, Site /*site*/) {
  const Check check(graph_of(first_graph(parts, "concat")), "concat");
  return apply_one(concat_record(), parts, Along{check.axis(parts[0].shape(), axis)});
}

Value stack(const Values& parts, int axis, Site /*site*/) {
  Values expanded;
  for (const Value& part : parts) expanded.push_back(expand_dims(part, axis));
  return concat(expanded, axis);
}

Values split(const Arg& x, int count, int axis) {
  const Check check(x, "split");
  check(count > 0, "cannot split into {} parts", count);
  return freshet::apply(split_record(), {x}, Split{check.axis(x.shape(), axis), count});
}

Values split(const Arg& x, const std::vector<std::int64_t>& sizes, int axis) {
  const Check check(x, "split");
  check(!sizes.empty() && std::ranges::min(sizes) >= 0,
        "it needs one or more sizes, none negative");
  return freshet::apply(split_record(), {x},
                        Split{check.axis(x.shape(), axis), static_cast<int>(sizes.size()), sizes});
}

Values split(const Arg& x, std::initializer_list<std::int64_t> sizes, int axis) {
  return split(x, std::vector(sizes), axis);
}

Value internal::pad_by(const Value& x, const Attributes& how) {
  return apply_one(pad_record(), {x}, how);
}

Records internal::layout_records() {
  return {&transpose_record(), &unslice_record(), &slice_record(),
          &pad_record(),       &split_record(),   &concat_record()};
}

}  // namespace freshet
