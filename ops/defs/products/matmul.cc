// Matrix products.
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "ops/defs/registry.h"

namespace freshet {

using namespace internal;

namespace {

Types infer_matmul(const Signature& s) {
  const auto [flip_a, flip_b, gradient] = s.get<Matmul>();
  const Shape& a = s.shape(0);
  const Shape& b = s.shape(1);
  require_same_dtype(s, 0, 1);
  require_number(s, 0);
  const std::int64_t inner_a = a[flip_a ? -2 : -1];
  const std::int64_t inner_b = b[flip_b ? -1 : -2];
  require(compatible(inner_a, inner_b),
          "cannot multiply {}{} by {}{}: the inner sizes {} and {} differ", a,
          flip_a ? " transposed" : "", b, flip_b ? " transposed" : "", inner_a, inner_b);
  Shape shape = broadcast(a.axes(0, a.rank() - 2), b.axes(0, b.rank() - 2));
  shape.append({a[flip_a ? -1 : -2], b[flip_b ? -2 : -1]});
  return {{s.dtype(0), shape}};
}

Values matmul_gradient(const Backward& back) {
  using enum GradientIn;
  const auto [flip_a, flip_b, gradient] = back.get<Matmul>();
  const Value& a = back.inputs[0];
  const Value& b = back.inputs[1];
  const Value& g = back.gradients[0];
  // If the other input is a gradient already, its zeros are the mask, and not those of `g`.
  const auto mask = [&](GradientIn other, bool is_g_first) {
    return is_g_first != (back.get<Matmul>().gradient == other) ? first : second;
  };
  const Value da = flip_a ? multiply(b, g, {flip_b, true, mask(second, false)})
                          : multiply(g, b, {false, !flip_b, mask(second, true)});
  const Value db = flip_b ? multiply(g, a, {true, flip_a, mask(first, true)})
                          : multiply(a, g, {!flip_a, false, mask(first, false)});
  if (g.rank() == 2) return {da, db};
  return {sum_to_shape(da, shape_of(a)), sum_to_shape(db, shape_of(b))};
}

MaybeSharding shard_matmul(const Splits& s) {
  if (s.sharding().is_partial()) return {};
  const auto [flip_a, flip_b, gradient] = s.get<Matmul>();
  const int rank = s.outputs[0].shape.rank();
  const int axis = s.sharding().axis + rank - s.shape(s.kept).rank();
  if (axis < rank - 2)
    return s.along(
        {aligned_axis(s, s.shape(0), axis, rank), aligned_axis(s, s.shape(1), axis, rank)}, {axis});
  const auto own = [&](std::size_t input, bool is_last) {
    return s.shape(input).index(is_last ? -1 : -2);
  };
  if (MaybeSharding rows = s.along({own(0, flip_a)}, {rank - 2})) return rows;
  if (MaybeSharding columns = s.along({kWhole, own(1, !flip_b)}, {rank - 1})) return columns;
  return s.along({own(0, !flip_a), own(1, flip_b)}, {kPartial});
}

double matmul_cost(const Signature& s) {
  const std::int64_t inner = s.shape(0)[s.get<Matmul>().transpose_a ? -2 : -1];
  return cpu::kNanosecondsPerMultiply * static_cast<double>(s.outputs[0].shape.elements()) *
         static_cast<double>(inner);
}

}  // namespace

const Primitive& internal::matmul_record() {
  static const Primitive record{.name = "matmul",
                                .attributes = Matmul{},
                                .infer = infer_matmul,
                                .gradient = matmul_gradient,
                                .split = shard_matmul,
                                .cpu = [](const Signature& s) { return cpu::matmul(s); },
                                .cuda = FRESHET_IF_CUDA(cuda::matmul),
                                .cost = matmul_cost,
                                .traits = {.pure = true}};
  return record;
}

Value internal::multiply(const Value& a, const Value& b, const Matmul& how) {
  if (a.rank() == 2 || b.rank() > 2 || how.transpose_a ||
      !compatible(a.shape()[-1], b.shape()[how.transpose_b ? 1 : 0])) {
    return apply_one(matmul_record(), {narrowed(a), narrowed(b)}, how);
  }
  // A batch times one matrix is one large product, and so is the matrix's gradient.
  Sizes sizes = dims(a);
  const Value rows = reshape(a, {count_along(a, axis_range(0, a.rank() - 1), i64), sizes.back()});
  sizes.back() = dim(b, how.transpose_b ? 0 : 1, i64);
  return reshape(multiply(rows, b, how), sizes);
}

Value matmul(const Arg& a, const Arg& b, const MatmulOptions& options) {
  const Check check(a, "matmul");
  check(a.rank() > 0 && b.rank() > 0, "cannot multiply {} by {}: for a scalar, use *", a.shape(),
        b.shape());
  if (b.rank() == 1) return squeeze(matmul(a, expand_dims(b, 1), {options.transpose_a, false}), -1);
  if (a.rank() == 1) return squeeze(matmul(expand_dims(a, 0), b, {false, options.transpose_b}), -2);
  return multiply(a, b, {options.transpose_a, options.transpose_b});
}

Records internal::matmul_records() { return {&matmul_record()}; }

}  // namespace freshet
