// Running sums and products. Both are a linear recurrence, whose gradient is one too; so a
// product's gradient divides by nothing, and is right at zeros.
#include "ops/defs/elementwise/elementwise.h"
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/reduce/order.h"
#include "ops/defs/registry.h"

FRESHET_KERNELS(recurrence)

namespace freshet {

using namespace internal;

namespace {

const Primitive& recurrence_record();

/// Each element's predecessor along the recurrence, and 0 for the first.
Value predecessors(const Value& x, const Recurrence& along) {
  Widths widths(x.rank(), {0, 0});
  (along.reverse ? widths[along.axis].second : widths[along.axis].first) = 1;
  return slice(pad(x, widths), along.axis, along.reverse ? Range{1} : Range{0, -1});
}

Types infer_recurrence(const Signature& s) {
  require_number(s, 0);
  require_axis(s, s.get<Recurrence>().axis);
  require_type(s, s.inputs.size() - 1, s.inputs[0]);
  return {s.inputs[0]};
}

Values recurrence_gradient(const Backward& b) {
  const auto along = b.get<Recurrence>();
  const Recurrence back{along.axis, !along.reverse};
  if (b.inputs.size() == 1) return {apply_one(recurrence_record(), b.gradients, back)};
  const Value g =
      apply_one(recurrence_record(), {b.gradients[0], predecessors(b.inputs[1], back)}, back);
  return {g, chain(g, predecessors(b.outputs[0], along))};
}

const Primitive& recurrence_record() {
  static const Primitive record{.name = "recurrence",
                                .attributes = Recurrence{},
                                .infer = infer_recurrence,
                                .gradient = recurrence_gradient,
                                .split =
                                    [](const Splits& s) {
                                      const bool is_apart =
                                          s.sharding().is_split() &&
                                          s.sharding().axis != s.get<Recurrence>().axis;
                                      return is_apart ? all_alike(s) : MaybeSharding();
                                    },
                                .cpu = cpu::in_f32(cpu::recurrence),
                                .cuda = FRESHET_IF_CUDA(cuda::recurrence),
                                .traits = {.pure = true}};
  return record;
}

/// The products of no element along the last axis, of one, and so on up to all.
Value products(const Value& x) {
  Widths widths(x.rank(), {0, 0});
  widths.back().first = 1;
  const Value factors = pad(summable(x), widths);
  const Value start = pad(zeros_like(summable(x)), widths, 1);
  return apply_one(recurrence_record(), {start, factors}, Recurrence{x.rank() - 1});
}

}  // namespace

Value cumsum(const Arg& x, int axis) {
  return apply_one(recurrence_record(), {summable(x)},
                   Recurrence{Check(x, "cumsum").axis(x.shape(), axis)});
}

Value cumprod(const Arg& x, int axis) {
  axis = Check(x, "cumprod").axis(x.shape(), axis);
  return swap_axes(slice(products(swap_axes(x, axis, -1)), -1, {1}), axis, -1);
}

Value prod(const Arg& x, const Axes& axes, KeepDims keep_dims) {
  const std::vector<int> list = axes_of(x, axes, "prod");
  Value lines = x;
  int moved = 0;
  for (const int axis : list) lines = move_axis(lines, axis - moved++, -1);
  Value result = squeeze(slice(products(flatten(lines, x.rank() - moved)), -1, {-1}), -1);
  for (const int axis : list) result = keep_dims.value ? expand_dims(result, axis) : result;
  return result;
}

Records internal::recurrence_records() { return {&recurrence_record()}; }

}  // namespace freshet
