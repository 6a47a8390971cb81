// Reductions, and the softmax family.
#include <algorithm>

#include "core/elements.h"
#include "ops/elementwise.h"
#include "ops/internal.h"
#include "ops/kernels.h"
#include "ops/records.h"

namespace freshet {
namespace internal {
namespace {

struct Reduce {
  Fold fold;
  std::vector<int> axes;
  bool keep_dims;
};

Shape reduced(const Shape& shape, const std::vector<int>& axes, bool keep_dims) {
  Shape result;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const bool gone = std::ranges::find(axes, axis) != axes.end();
    if (!gone || keep_dims) result.push_back(gone ? 1 : shape[axis]);
  }
  return result;
}

Types infer_reduce(const Signature& s) {
  const auto& [fold, axes, keep_dims] = s.get<Reduce>();
  require(s.dtype(0) != boolean, "it takes numbers, not bool; cast first, or use any or all");
  return {{s.dtype(0), reduced(s.shape(0), axes, keep_dims)}};
}

Values reduce_gradient(const Backward& b) {
  const auto& reduce = b.get<Reduce>();
  const Value& x = b.inputs[0];
  const auto restore_axes = [&](const Value& value) {
    if (value.rank() == 0 || reduce.keep_dims) return value;
    Sizes sizes = dims(x);
    for (const int axis : reduce.axes) sizes[axis] = 1;
    return reshape(value, sizes);
  };
  const Value g = restore_axes(b.gradients[0]);
  if (reduce.fold == Fold::sum) return {broadcast_to_shape(g, shape_of(x))};
  const Value chosen = x == restore_axes(b.outputs[0]);
  return {select(chosen, g / maximum(sum(cast(chosen, x.dtype()), reduce.axes, true), 1), 0)};
}

/// Where the split axis goes when `axes` are dropped or kept with size 1; partial if it is one.
int axis_after(const Splits& s, const std::vector<int>& axes, bool keep_dims) {
  const int axis = s.spread().axis;
  if (axis == kPartial || std::ranges::count(axes, axis) > 0) return kPartial;
  return keep_dims ? axis : axis - static_cast<int>(std::ranges::count_if(axes, [&](int gone) {
                              return gone < axis;
                            }));
}

Way split_reduce(const Splits& s) {
  const auto& [fold, axes, keep_dims] = s.get<Reduce>();
  const int result = axis_after(s, axes, keep_dims);
  return result == kPartial && fold != Fold::sum ? Way() : s.along({s.spread().axis}, {result});
}

Way split_sum_to(const Splits& s) {
  const int axis = s.spread().axis;
  const int own = axis + s.shape(1).rank() - s.shape(0).rank();
  if (s.kept != 0) return {};
  // With a batch of one, only the shape's own spread tells whether it has the batch.
  const bool keeps =
      axis >= 0 && own >= 0 && (s.shape(1)[own] != 1 || s.spreads[1] == s.spread().on(own));
  return keeps ? s.along({axis, own}, {own}) : s.along({axis}, {kPartial});
}

/// For an op that mixes only along the last axis of input 0.
bool splits_rows(const Splits& s) {
  return s.spread().is_split() && s.spread().axis < s.shape(0).rank() - 1;
}
Way split_rows(const Splits& s) { return splits_rows(s) ? all_alike(s) : Way(); }

template <Kernel (*Make)(Fold, const Type&, const Shape&)>
Kernel reduce_kernel(const Signature& s) {
  const auto& reduce = s.get<Reduce>();
  return Make(reduce.fold, s.inputs[0], reduced(s.shape(0), reduce.axes, true));
}

const Primitive& reduce_record() {
  static const Primitive record{.name = "reduce",
                                .infer = infer_reduce,
                                .gradient = reduce_gradient,
                                .split = split_reduce,
                                .cpu = cpu::in_f32(reduce_kernel<cpu::reduce>),
                                .cuda = FRESHET_IF_CUDA(reduce_kernel<cuda::reduce>),
                                .traits = {.pure = true}};
  return record;
}

Types infer_centered_sums(const Signature& s) {
  const Shape channels{s.shape(0)[-1]};
  for (std::size_t i = 1; i < s.inputs.size(); ++i) {
    require_same_dtype(s, 0, i);
    require(compatible(s.shape(i), i == 2 ? s.shape(0) : channels), "{} does not go with {}",
            s.shape(i), s.shape(0));
  }
  return Types(2, {s.dtype(0), channels});
}

Values centered_sums_gradient(const Backward& b) {
  const Values& in = b.inputs;
  const Value da = elementwise(Elementwise::affine, {in[2], in[3], b.gradients[1], b.gradients[0]});
  const Value db = (in[0] - in[1]) * b.gradients[1];
  return {da, -sum_to_shape(da, shape_of(in[1])), db, -sum_to_shape(db, shape_of(in[3]))};
}

const Primitive& centered_sums_record() {
  static const Primitive record{
      .name = "centered_sums",
      .infer = infer_centered_sums,
      .gradient = centered_sums_gradient,
      .split =
          [](const Splits& s) {
            const int axis = s.spread().axis;
            return splits_rows(s) ? s.along({axis, kWhole, axis}, {kPartial, kPartial}) : Way();
          },
      .cpu = cpu::in_f32(cpu::centered_sums),
      .cuda = FRESHET_IF_CUDA(cuda::centered_sums),
      .traits = {.pure = true}};
  return record;
}

/// A reduction, and then a broadcast of its result.
template <Kernel (*Reduce)(Fold, const Type&, const Shape&),
          Kernel (*Move)(const Moves&, const Signature&)>
Kernel shard_sums_kernel(const Signature& s) {
  const Type sums{s.dtype(0), {s.shape(0)[-1]}};
  const Signature spreading{s.attributes, {sums}, s.outputs};
  return [sums, reduce = Reduce(Fold::sum, s.inputs[0], sums.shape),
          repeat = Move(broadcast_moves(spreading), spreading)](const KernelContext& c) {
    std::array tensors{c.input_tensor(0), c.allocate(sums.dtype, sums.shape), c.output_tensor(0)};
    cpu::run_on(c, reduce, std::span(tensors).first(2), 1);
    cpu::run_on(c, repeat, std::span(tensors).last(2), 1);
  };
}

/// The one primitive whose result depends on the replicas. It is its own adjoint.
const Primitive& shard_sums_record() {
  static const Primitive record{
      .name = "shard_sums",
      .infer = [](const Signature& s) { return Types{s.inputs[0]}; },
      .gradient = [](const Backward& b) { return Values{shard_sums(b.gradients[0], b.inputs[1])}; },
      .split =
          [](const Splits& s) {
            return splits_rows(s) && s.spreads[1] == s.spread() ? all_alike(s) : Way();
          },
      .cpu = cpu::in_f32(shard_sums_kernel<cpu::reduce, cpu::move>),
      .cuda = FRESHET_IF_CUDA(shard_sums_kernel<cuda::reduce, cuda::move>)};
  return record;
}

const Primitive& argmax_record() {
  static const Primitive record{
      .name = "argmax",
      .infer =
          [](const Signature& s) {
            const int axis = s.get<int>();
            require(s.dtype(0) != boolean, "it takes numbers, not bool; cast first");
            require(s.shape(0)[axis] != 0, "axis {} of {} is empty", axis, s.shape(0));
            return Types{{i64, reduced(s.shape(0), {axis}, false)}};
          },
      .split =
          [](const Splits& s) {
            const int result = axis_after(s, {s.get<int>()}, false);
            return result == kPartial ? Way() : s.along({s.spread().axis}, {result});
          },
      .cpu = cpu::in_f32(cpu::argmax),
      .cuda = FRESHET_IF_CUDA(cuda::argmax),
      .traits = {.no_gradient = true, .pure = true}};
  return record;
}

double exponential_cost(const Signature& s) { return static_cast<double>(s.shape(0).elements()); }

/// Over the last axis. The attribute is whether it gives logarithms.
const Primitive& softmax_record() {
  static const Primitive record{.name = "softmax",
                                .infer =
                                    [](const Signature& s) {
                                      require_float(s, 0);
                                      return s.inputs;
                                    },
                                .gradient =
                                    [](const Backward& b) {
                                      const Value& g = b.gradients[0];
                                      const Value& y = b.outputs[0];
                                      return Values{b.get<bool>() ? g - (exp(y) * sum(g, -1, true))
                                                                  : y * (g - sum(g * y, -1, true))};
                                    },
                                .split = split_rows,
                                .cpu = cpu::in_f32(cpu::softmax),
                                .cuda = FRESHET_IF_CUDA(cuda::softmax),
                                .cost = exponential_cost,
                                .traits = {.in_place = 1, .pure = true}};
  return record;
}

Types infer_cross_entropy(const Signature& s) {
  require_float(s, 0);
  const Shape examples = s.shape(0).axes(0, s.shape(0).index(-1));
  require(compatible(examples, s.shape(1)), "logits {} need integer labels of shape {}, not {}",
          s.shape(0), examples, s.shape(1));
  return {{s.dtype(0), refine(examples, s.shape(1))}};
}

/// The labels, one-hot. They are compared as floats if that is exact, which lets it all be fused.
Value chosen_classes(const Value& logits, const Value& labels) {
  constexpr std::int64_t kExactInF32 = 1 << 24;
  const std::int64_t classes = logits.shape()[-1];
  const DType dtype = logits.dtype();
  if (classes < 0 || classes > kExactInF32 || is_half(dtype))
    return one_hot(labels, dim(logits, -1), dtype);
  return cast(expand_dims(cast(labels, dtype), -1) == range(logits.graph(), classes, dtype), dtype);
}

const Primitive& cross_entropy_record() {
  static const Primitive record{
      .name = "softmax_cross_entropy",
      .infer = infer_cross_entropy,
      .gradient =
          [](const Backward& b) {
            const Value& logits = b.inputs[0];
            const Value error = softmax(logits) - chosen_classes(logits, b.inputs[1]);
            return Values{
                elementwise(Elementwise::chain, {expand_dims(b.gradients[0], -1), error})};
          },
      .split = split_rows,
      .cpu = cpu::in_f32(cpu::cross_entropy),
      .cuda = FRESHET_IF_CUDA(cuda::cross_entropy),
      .cost = exponential_cost};
  return record;
}

std::vector<int> axes_of(const Value& x, const Axes& axes, std::string_view name) {
  const Check check(x, name);
  std::vector<int> list = axes.list.value_or(axis_range(0, x.rank()));
  for (int& axis : list) axis = check.axis(x.shape(), axis);
  std::ranges::sort(list);
  check(std::ranges::adjacent_find(list) == list.end(), "an axis is named twice");
  return list;
}

Value fold(Fold fold, std::string_view name, const Value& x, const Axes& axes, KeepDims keep_dims) {
  return apply_one(reduce_record(), {x}, Reduce{fold, axes_of(x, axes, name), keep_dims.value});
}

Value as_bytes(const Value& x, std::string_view name) {
  Check(x, name)(x.dtype() == boolean, "it takes a bool, not {}; compare first", x.dtype());
  return cast(x, u8);
}

Value along_last(const Value& x, int axis, bool logarithm) {
  axis = Check(x, "softmax").axis(x.shape(), axis);
  return swap_axes(apply_one(softmax_record(), {swap_axes(widened(x), axis, -1)}, logarithm), axis,
                   -1);
}

}  // namespace

const Primitive& sum_to_record() {
  static const Primitive record{
      .name = "sum_to",
      .infer =
          [](const Signature& s) {
            require(compatible(broadcast(s.shape(0), s.shape(1)), s.shape(0)),
                    "cannot sum {} to {}", s.shape(0), s.shape(1));
            return Types{{s.dtype(0), s.shape(1)}};
          },
      .gradient =
          [](const Backward& b) {
            return Values{broadcast_to_shape(b.gradients[0], shape_of(b.inputs[0]))};
          },
      .split = split_sum_to,
      .cpu = cpu::in_f32(
          [](const Signature& s) { return cpu::reduce(Fold::sum, s.inputs[0], s.shape(1)); }),
      .cuda = FRESHET_IF_CUDA(
          [](const Signature& s) { return cuda::reduce(Fold::sum, s.inputs[0], s.shape(1)); }),
      .traits = {.keeps_same_type = true, .pure = true}};
  return record;
}

Value sum_to_shape(const Value& x, const Value& shape) {
  if (shape.shape().known() && x.shape() == shape.shape()) return x;
  return apply_one(sum_to_record(), {x, shape});
}

Values centered_sums(const Value& a, const Value& a_center, const Value& b, const Value& b_center) {
  return freshet::apply(centered_sums_record(), {a, a_center, b, b_center});
}

Value shard_sums(const Value& x, const Value& like) {
  return apply_one(shard_sums_record(), {x, like});
}

Value sparse_cross_entropy(const Value& logits, const Value& labels) {
  return apply_one(cross_entropy_record(), {widened(logits), cast(labels, i64)});
}

}  // namespace internal

using namespace internal;

Value sum(const Arg& x, const Axes& axes, KeepDims keep_dims) {
  const bool is_narrow = x.dtype() == u8 || x.dtype() == boolean;
  return fold(Fold::sum, "sum", is_narrow ? cast(x, i64) : widened(x), axes, keep_dims);
}
Value max(const Arg& x, const Axes& axes, KeepDims keep_dims) {
  return fold(Fold::max, "max", x, axes, keep_dims);
}
Value min(const Arg& x, const Axes& axes, KeepDims keep_dims) {
  return fold(Fold::min, "min", x, axes, keep_dims);
}

Value mean(const Arg& x, const Axes& axes, KeepDims keep_dims) {
  Check(x, "mean")(is_float(x.dtype()), "it takes floats, not {}; cast first", x.dtype());
  const DType wide = is_half(x.dtype()) ? f32 : x.dtype();  // a sum or count can overflow f16
  return cast(sum(cast(x, wide), axes, keep_dims) / count_along(x, axes_of(x, axes, "mean"), wide),
              graph_of(x).context.precision == f32 ? x.dtype() : wide);
}

Value any(const Arg& x, const Axes& axes, KeepDims keep_dims) {
  return cast(max(as_bytes(x, "any"), axes, keep_dims), boolean);
}

Value all(const Arg& x, const Axes& axes, KeepDims keep_dims) {
  return cast(min(as_bytes(x, "all"), axes, keep_dims), boolean);
}

Value argmax(const Arg& x, int axis) {
  return apply_one(argmax_record(), {x}, Check(x, "argmax").axis(x.shape(), axis));
}

Value softmax(const Arg& logits, int axis) { return along_last(logits, axis, false); }
Value log_softmax(const Arg& logits, int axis) { return along_last(logits, axis, true); }

}  // namespace freshet
