// The ops that only give an array a shape: reshape, broadcast and fills.
#include <algorithm>
#include <numeric>

#include "core/tensor/storage.h"
#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "ops/defs/registry.h"

namespace freshet {
namespace internal {
namespace {

Types infer_reshape(const Signature& s) {
  if (const auto& own = s.get<Reshape>().own) return {{s.dtype(0), *own}};
  const int open = s.get<Reshape>().open;
  const std::int64_t have = s.shape(0).elements();
  const std::int64_t want = s.shape(1).elements();
  require(open < 0 || compatible(s.shape(1)[open], 1), "the open axis of {} must be given as 1",
          s.shape(1));
  const bool known = have >= 0 && want >= 0;
  const Shape asked = open < 0 ? s.shape(1) : s.shape(1).with(open, kUnknown);
  require(!known || (open < 0 ? have == want : want > 0 && have % want == 0),
          "cannot reshape {}, of {} elements, to {}", s.shape(0), have, asked);
  return {{s.dtype(0), open >= 0 && known ? asked.with(open, have / want) : asked}};
}

/// The split of `shape` whose batch has as many elements behind it as that of the kept input.
Sharding find_batch(const Splits& s, const Shape& shape) {
  const Sharding& from = s.sharding();
  const std::int64_t behind =
      from.inner * s.shape(0).axes(from.axis + 1, s.shape(0).rank()).elements();
  Sharding best;
  for (int axis = 0; axis < shape.rank() && behind > 0; ++axis) {
    const std::int64_t rest = shape.axes(axis + 1, shape.rank()).elements();
    if (rest <= 0 || shape[axis] <= 0 || behind % rest != 0 ||
        shape[axis] % (from.batch * (behind / rest)) != 0)
      continue;
    // A batch of one fits in several places.
    if (!best.is_split() || std::abs(axis - from.axis) < std::abs(best.axis - from.axis))
      best = {axis, shape[axis] / from.batch / (behind / rest), from.batch, behind / rest};
  }
  return best;
}

MaybeSharding shard_reshape(const Splits& s) {
  if (s.kept != 0 || s.sharding().is_partial()) return s.along({kPartial}, {kPartial});
  const Shape& shape = s.outputs[0].shape;
  const Sharding to = find_batch(s, shape);
  if (!to.is_split()) return {};
  if (!shape.known() || !s.shape(0).known())
    return s.get<Reshape>().open < 0 ? OpSharding{{s.sharding(), to}, {to}} : MaybeSharding();
  return OpSharding{{s.sharding(), {}}, {to}, [shape, to](Shard shard) {
                      return Reshape{.own = shape.with(to.axis, to.outer * shard.count * to.inner)};
                    }};
}

Kernel reshape_kernel(const Signature& s) {
  return [shape = s.outputs[0].shape](const KernelContext& c) {
    c.output_tensor(0) = view(c.input_tensor(0), shape);
  };
}

Types infer_broadcast(const Signature& s) {
  require(s.shape(0).rank() <= s.shape(1).rank() &&
              compatible(broadcast(s.shape(0), s.shape(1)), s.shape(1)),
          "cannot broadcast {} to {}", s.shape(0), s.shape(1));
  return {{s.dtype(0), s.shape(1)}};
}

MaybeSharding shard_broadcast(const Splits& s) {
  if (s.sharding().is_partial())
    return s.shape(0) == s.shape(1) ? s.along({kPartial}, {kPartial}) : MaybeSharding();
  const int rank = s.shape(1).rank();
  const int axis = s.sharding().axis + rank - s.shape(s.kept).rank();
  return s.along({aligned_axis(s, s.shape(0), axis, rank), axis}, {axis});
}

const Primitive& range_record() {
  static const Primitive record{
      .name = "range",
      .infer =
          [](const Signature& s) {
            require(s.shape(0).rank() == 1, "it gives a vector, not {}", s.shape(0));
            return Types{{i64, s.shape(0)}};
          },
      .cpu = [](const Signature& s) -> Kernel {
        return [count = s.shape(0)[0]](const KernelContext& c) {
          std::iota(c.output<std::int64_t>(0), c.output<std::int64_t>(0) + count, std::int64_t{0});
        };
      },
      .cuda = FRESHET_IF_CUDA(cuda::range),
      .traits = {.no_gradient = true, .pure = true}};
  return record;
}

Value number_like(const Value& x, int number) {
  return broadcast_to_shape(Operand(number).to_value(x.graph(), x.dtype()), shape_of(x));
}

}  // namespace

const Primitive& reshape_record() {
  static const Primitive record{
      .name = "reshape",
      .attributes = Reshape{},
      .infer = infer_reshape,
      .gradient =
          [](const Backward& b) {
            return Values{reshape_to(b.gradients[0], shape_of(b.inputs[0]))};
          },
      .split = shard_reshape,
      .cpu = reshape_kernel,
      .cuda = reshape_kernel,
      .cost = [](const Signature&) { return 0; },
      .traits = {.makes_outputs = true, .keeps_same_type = true, .pure = true}};
  return record;
}

const Primitive& broadcast_record() {
  static const Primitive record = with_copy_kernels(
      broadcast_copies, {.name = "broadcast",
                         .infer = infer_broadcast,
                         .gradient =
                             [](const Backward& b) {
                               return Values{sum_to_shape(b.gradients[0], shape_of(b.inputs[0]))};
                             },
                         .split = shard_broadcast,
                         .traits = {.keeps_same_type = true, .takes_host_scalars = true}});
  return record;
}

/// The attribute is what the error calls input 0.
const Primitive& expect_shape_record() {
  static const Primitive record{
      .name = "shape check",
      .attributes = Message{},
      .infer =
          [](const Signature& s) {
            require(compatible(s.shape(0), s.shape(1)), "{} must have the shape {}, not {}",
                    s.get<Message>().text, s.shape(1), s.shape(0));
            return Types{{s.dtype(0), refine(s.shape(0), s.shape(1))}};
          },
      .gradient = [](const Backward& b) { return b.gradients; },
      .split =
          [](const Splits& s) {
            const int axis = s.sharding().axis;
            return s.kept == 0 ? s.along({axis, std::max(axis, kWhole)}, {axis}) : MaybeSharding();
          },
      .cpu = reshape_kernel,
      .cuda = reshape_kernel,
      .cost = [](const Signature&) { return 0; },
      .traits = {.makes_outputs = true, .keeps_same_type = true, .pure = true}};
  return record;
}

Value expect_shape(const Value& x, const Value& shape, std::string what) {
  if (x.shape().known() && x.shape() == shape.shape()) return x;
  return apply_one(expect_shape_record(), {x, shape}, Message{std::move(what)});
}

Value reshape_to(const Value& x, const Value& shape) {
  return apply_one(reshape_record(), {x, shape}, Reshape{});
}

Value broadcast_to_shape(const Value& x, const Value& shape) {
  return apply_one(broadcast_record(), {x, shape});
}

}  // namespace internal

using namespace internal;

Value full(Graph& graph, const Sizes& sizes, const Operand& value, DType dtype) {
  return broadcast_to(cast(value.to_value(graph, dtype), dtype), sizes);
}

Value zeros(Graph& graph, const Sizes& sizes, DType dtype, Site /*site*/) {
  return full(graph, sizes, 0, dtype);
}
Value ones(Graph& graph, const Sizes& sizes, DType dtype, Site /*site*/) {
  return full(graph, sizes, 1, dtype);
}
Value zeros_like(const Arg& x) { return number_like(x, 0); }
Value ones_like(const Arg& x) { return number_like(x, 1); }

Value range(Graph& graph, const Size& count, DType dtype, Site /*site*/) {
  return cast(apply_one(range_record(), {make_shape(graph, {count})}), dtype);
}

Value one_hot(const Arg& indices, const Size& depth, DType dtype) {
  Check(indices, "one_hot")(is_integer(indices.dtype()), "indices must be integers, not {}",
                            indices.dtype());
  return cast(expand_dims(cast(indices, i64), -1) == range(indices.graph(), depth, i64), dtype);
}

Value reshape(const Arg& x, const Sizes& sizes) {
  Sizes fixed = sizes;
  int open = -1;
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    if (sizes[axis].number != -1) continue;
    Check(x, "reshape")(open < 0, "only one size can be -1; give another as dim(x, axis)");
    open = axis;
    fixed[axis] = 1;
  }
  if (const std::int64_t left = open < 0 ? kUnknown : size_left_over(x, sizes); left >= 0) {
    fixed[std::exchange(open, -1)] = left;
  }
  return apply_one(reshape_record(), {x, make_shape(x.graph(), fixed)}, Reshape{open});
}

Value expand_dims(const Arg& x, int axis) {
  Check(x, "expand_dims")(axis >= -x.rank() - 1 && axis <= x.rank(),
                          "cannot add an axis {} to the shape {}", axis, x.shape());
  Sizes sizes = dims(x);
  sizes.insert(axis < 0 ? sizes.end() + (axis + 1) : sizes.begin() + axis, Size(1));
  return reshape(x, sizes);
}

Value squeeze(const Arg& x, int axis) {
  const Check check(x, "squeeze");
  axis = check.axis(x.shape(), axis);
  check(compatible(x.shape()[axis], 1), "axis {} of {} is not of size 1", axis, x.shape());
  Sizes sizes = dims(x);
  sizes.erase(sizes.begin() + axis);
  return reshape(x, sizes);
}

Value flatten(const Arg& x, int first) {
  if (first != x.rank()) first = Check(x, "flatten").axis(x.shape(), first);
  Sizes sizes = dims(x);
  sizes.erase(sizes.begin() + first, sizes.end());
  sizes.emplace_back(count_along(x, axis_range(first, x.rank()), i64));
  return reshape(x, sizes);
}

Value broadcast_to(const Arg& x, const Sizes& sizes) {
  return broadcast_to_shape(x, make_shape(x.graph(), sizes));
}

Records internal::shape_records() {
  return {&range_record(), &reshape_record(), &broadcast_record(), &expect_shape_record()};
}

}  // namespace freshet
