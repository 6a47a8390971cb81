// The lists that loops take and give, and arithmetic on gradients, which may be lists.
#include <algorithm>

#include "core/tensor/elements.h"
#include "core/tensor/storage.h"
#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "ops/defs/registry.h"

FRESHET_KERNELS(stack)
FRESHET_KERNELS(list_zeros)
FRESHET_KERNELS(list_add)

namespace freshet::internal {
namespace {

constexpr Traits kMakesOutputs{.makes_outputs = true};
constexpr Traits kPure{.makes_outputs = true, .pure = true};

Types infer_unstack(const Signature& s) {
  const Shape& shape = s.shape(0);
  require(compatible(shape[0], s.shape(1)[0]),
          "an input has {} rows, but the loop has {} iterations", shape[0], s.shape(1)[0]);
  return {{s.dtype(0), shape.axes(1, shape.rank()), 1}};
}

Kernel unstack_kernel(const Signature& s) {
  return [count = s.shape(0)[0], row = s.outputs[0].shape](const KernelContext& c) {
    std::vector<Tensor> rows;
    rows.reserve(count);
    for (std::int64_t i = 0; i < count; ++i)
      rows.push_back(view(c.input_tensor(0), row, i * row.elements()));
    c.output_tensor(0) = make_list(std::move(rows));
  };
}

/// The shape in input 1 gives the length, or all the sizes, which an empty list cannot.
Types infer_stack(const Signature& s) {
  Shape shape{s.shape(1)[0]};
  shape.append(s.shape(0));
  return {{s.dtype(0), s.shape(1).rank() == shape.rank() ? s.shape(1) : shape}};
}

const Primitive& list_zeros_record() {
  static const Primitive record{
      .name = "list_zeros",
      .attributes = Cast{},
      .infer =
          [](const Signature& s) {
            return Types{{s.get<Cast>().dtype, s.shape(0), s.inputs[0].list_depth}};
          },
      .split = all_alike,
      .cpu = cpu::list_zeros,
      .cuda = FRESHET_IF_CUDA(cuda::list_zeros),
      .traits = {.no_gradient = true, .makes_outputs = true}};
  return record;
}

const Primitive& list_add_record() {
  static const Primitive record{
      .name = "list_add",
      .infer = [](const Signature& s) { return Types{s.inputs[0]}; },
      .gradient = [](const Backward& b) { return Values(2, b.gradients[0]); },
      .split = all_alike,
      .cpu = cpu::list_add,
      .cuda = FRESHET_IF_CUDA(cuda::list_add),
      .traits = kMakesOutputs};
  return record;
}

bool is_list(const Value& value) { return port_of(value).type().list_depth > 0; }

}  // namespace

const Primitive& unstack_record() {
  static const Primitive record{
      .name = "unstack",
      .infer = infer_unstack,
      .gradient =
          [](const Backward& b) {
            return Values{stack_list(b.gradients[0], shape_of(b.inputs[0]))};
          },
      // Every replica runs every iteration, so rows cannot be shared out.
      .split =
          [](const Splits& s) {
            return s.sharding().axis > 0 ? s.along({s.sharding().axis}, {s.sharding().axis - 1})
                                         : MaybeSharding();
          },
      .cpu = unstack_kernel,
      .cuda = unstack_kernel,
      .cost = [](const Signature& s) { return 20 * static_cast<double>(s.shape(0)[0]); },
      .traits = kPure};
  return record;
}

const Primitive& stack_record() {
  static const Primitive record{
      .name = "stack",
      .infer = infer_stack,
      .gradient =
          [](const Backward& b) { return Values{unstack_list(b.gradients[0], b.inputs[1])}; },
      .split =
          [](const Splits& s) {
            const int axis = s.sharding().axis;
            return s.along(
                {axis, s.shape(1).rank() == s.outputs[0].shape.rank() ? axis + 1 : kWhole},
                {axis + 1});
          },
      .cpu = cpu::stack,
      .cuda = FRESHET_IF_CUDA(cuda::stack),
      .traits = kPure};
  return record;
}

Shape stacked_shape(const std::vector<Tensor>& rows, const Shape& planned) {
  Shape shape{std::ssize(rows)};
  for (int axis = 1; axis < planned.rank(); ++axis) {
    shape.push_back(rows.empty() ? std::max<std::int64_t>(planned[axis], 0)
                                 : rows[0].shape()[axis - 1]);
  }
  for (const Tensor& row : rows) {
    require(row.shape() == rows[0].shape(),
            "cannot stack a loop's outputs: one is {} and another {}", rows[0].shape(),
            row.shape());
  }
  return shape;
}

Value unstack_list(const Value& x, const Value& length) {
  return apply_one(unstack_record(), {x, length});
}
Value stack_list(const Value& list, const Value& length) {
  return apply_one(stack_record(), {list, length});
}

Value zero_gradient(const Value& like, DType dtype) {
  if (is_list(like)) return apply_one(list_zeros_record(), {like}, Cast{dtype});
  return broadcast_to_shape(like.graph().constant(Tensor(dtype, {})), shape_of(like));
}

Value add_gradients(const Value& a, const Value& b) {
  if (is_list(a)) return apply_one(list_add_record(), {a, b});
  const Value total = in_f32_if_half(a);
  // Indexing in a loop then costs a row per iteration, not the whole array.
  const Value sparse = add_scattered(total, b);
  return sparse.defined() ? sparse : total + in_f32_if_half(b);
}

Records list_records() {
  return {&list_zeros_record(), &list_add_record(), &unstack_record(), &stack_record()};
}

}  // namespace freshet::internal
