// Sorting: one primitive gives positions, and the values are taken from those.
#include "ops/defs/reduce/order.h"

#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/registry.h"

FRESHET_KERNELS(argsort)

namespace freshet {

using namespace internal;

namespace {

Types infer_argsort(const Signature& s) {
  const std::int64_t size = s.shape(0)[-1];
  const std::int64_t count = s.get<Ranking>().count.value_or(size);
  require_number(s, 0);
  require(s.get<Ranking>().count.value_or(0) >= 0 && (size < 0 || count <= size),
          "cannot take the {} largest of {}", count, size);
  return {{i64, s.shape(0).with(-1, count)}};
}

const Primitive& argsort_record() {
  static const Primitive record{
      .name = "argsort",
      .attributes = Ranking{},
      .infer = infer_argsort,
      .split = by_rows,
      .cpu = cpu::in_f32(cpu::argsort),
      .cuda = FRESHET_IF_CUDA(cuda::argsort),
      .cost =
          [](const Signature& s) {
            return static_cast<double>(s.shape(0).elements() +
                                       (50 * s.outputs[0].shape.elements()));
          },
      .traits = {.no_gradient = true, .pure = true}};
  return record;
}

Value ranked(const Value& x, int axis, const Ranking& ranking, std::string_view user) {
  axis = Check(x, user).axis(x.shape(), axis);
  return swap_axes(apply_one(argsort_record(), {swap_axes(x, axis, -1)}, ranking), axis, -1);
}

}  // namespace

Value argsort(const Arg& x, int axis, Order order) {
  return ranked(x, axis, {order == Order::descending}, "argsort");
}

Value sort(const Arg& x, int axis, Order order) {
  return take_along_axis(x, ranked(x, axis, {order == Order::descending}, "sort"), axis);
}

TopK top_k(const Arg& x, std::int64_t k, int axis) {
  Check(x, "top_k")(k >= 0, "k cannot be {}", k);
  const Value indices = ranked(x, axis, {true, k}, "top_k");
  return {take_along_axis(x, indices, axis), indices};
}

Records internal::order_records() { return {&argsort_record()}; }

}  // namespace freshet
