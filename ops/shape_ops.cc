// Shapes as values, and the ops that only give an array one: reshape, broadcast and fills.
#include <algorithm>
#include <numeric>

#include "core/storage.h"
#include "ops/internal.h"
#include "ops/kernels.h"
#include "ops/records.h"

namespace freshet {
namespace internal {
namespace {

std::int64_t product_along(const Shape& shape, const std::vector<int>& axes) {
  Shape chosen;
  for (const int axis : axes) chosen.push_back(shape[axis]);
  return chosen.elements();
}

const Primitive& shape_of_record() {
  static const Primitive record{
      .name = "shape_of",
      .infer = [](const Signature& s) { return Types{{DType::none, s.shape(0)}}; },
      .split =
          [](const Splits& s) {
            return s.along({s.spread().axis}, {std::max(s.spread().axis, kWhole)});
          },
      .cpu = [](const Signature&) -> Kernel {
        return [](const KernelContext& c) {
          c.output_tensor(0) = bare_shape(c.input_tensor(0).shape());
        };
      },
      .cost = [](const Signature&) { return 0; },
      .traits = {.no_gradient = true, .makes_outputs = true, .reads_no_data = true, .pure = true}};
  return record;
}

struct Count {
  std::vector<int> axes;
  DType dtype;
};

const Primitive& count_record() {
  static const Primitive record{
      .name = "count",
      .infer = [](const Signature& s) { return Types{{s.get<Count>().dtype}}; },
      .cpu = [](const Signature& s) -> Kernel {
        const std::int64_t count = product_along(s.shape(0), s.get<Count>().axes);
        const Tensor value = Tensor(count).to(s.get<Count>().dtype);
        require(is_float(value.dtype()) || value.item<std::int64_t>() == count,
                "the size {} does not fit in {}", count, value.dtype());
        return [value](const KernelContext& c) {
          std::ranges::copy(value.bytes(), c.output<std::byte>(0));
        };
      },
      .traits = {.no_gradient = true, .pure = true}};
  return record;
}

/// One size of a shape being made: a number, an input's sizes along some axes, or an input's value.
struct SizeSource {
  std::int64_t number = 0;
  int input = -1;
  std::vector<int> axes{};
};
using SizeSources = std::vector<SizeSource>;

template <class ValueOf>
Shape assemble(const SizeSources& sources, const Types& inputs, ValueOf value_of) {
  Shape shape;
  for (const SizeSource& source : sources) {
    if (source.input < 0) {
      shape.push_back(source.number);
    } else if (inputs[source.input].dtype == DType::none) {
      shape.push_back(product_along(inputs[source.input].shape, source.axes));
    } else {
      shape.push_back(value_of(source.input));
    }
  }
  return shape;
}

/// A size that comes from a split axis is split too, so what is made in that shape is made in
/// parts.
Way split_make_shape(const Splits& s) {
  const auto& sources = s.get<SizeSources>();
  const auto source = std::ranges::find(sources, static_cast<int>(s.kept), &SizeSource::input);
  const auto axis = std::ranges::find(source->axes, s.spread().axis);
  if (axis == source->axes.end()) return {};
  Spread spread = s.spread().on(static_cast<int>(source - sources.begin()));
  spread.outer *= product_along(s.shape(s.kept), {source->axes.begin(), axis});
  spread.inner *= product_along(s.shape(s.kept), {axis + 1, source->axes.end()});
  return Splitting{Spreads(s.inputs.size()), {spread}};
}

const Primitive& make_shape_record() {
  static const Primitive record{
      .name = "make_shape",
      .infer =
          [](const Signature& s) {
            return Types{{DType::none, assemble(s.get<SizeSources>(), s.inputs, [&](int i) {
                            require(is_integer(s.dtype(i)) && s.shape(i).rank() == 0,
                                    "a size must be an integer scalar, not {}", s.inputs[i]);
                            return kUnknown;
                          })}};
          },
      .split = split_make_shape,
      .cpu = [](const Signature& s) -> Kernel {
        return [sources = s.get<SizeSources>(), inputs = s.inputs](const KernelContext& c) {
          c.output_tensor(0) = bare_shape(assemble(sources, inputs, [&](int i) {
            const auto size = c.input_tensor(i).item<std::int64_t>();
            require(size >= 0, "a size cannot be {}", size);
            return size;
          }));
        };
      },
      .traits = {.no_gradient = true, .makes_outputs = true, .pure = true}};
  return record;
}

/// The attribute is the axis that takes whatever is left, or -1; or on a replica, its own shape.
Types infer_reshape(const Signature& s) {
  if (const auto* own = std::any_cast<Shape>(&s.attributes)) return {{s.dtype(0), *own}};
  const int open = s.get<int>();
  const std::int64_t have = s.shape(0).elements();
  const std::int64_t want = s.shape(1).elements();
  const bool known = have >= 0 && want >= 0;
  const Shape asked = open < 0 ? s.shape(1) : s.shape(1).with(open, kUnknown);
  require(!known || (open < 0 ? have == want : want > 0 && have % want == 0),
          "cannot reshape {}, of {} elements, to {}", s.shape(0), have, asked);
  return {{s.dtype(0), open >= 0 && known ? asked.with(open, have / want) : asked}};
}

/// The split of `shape` whose batch has as many elements behind it as that of the kept input.
Spread find_batch(const Splits& s, const Shape& shape) {
  const Spread& from = s.spread();
  const std::int64_t behind =
      from.inner * s.shape(0).axes(from.axis + 1, s.shape(0).rank()).elements();
  Spread best;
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

Way split_reshape(const Splits& s) {
  if (s.kept != 0 || s.spread().is_partial()) return s.along({kPartial}, {kPartial});
  const Shape& shape = s.outputs[0].shape;
  const Spread to = find_batch(s, shape);
  if (!to.is_split()) return {};
  if (!shape.known() || !s.shape(0).known())
    return s.get<int>() < 0 ? Splitting{{s.spread(), to}, {to}} : Way();
  return Splitting{{s.spread(), {}}, {to}, [shape, to](Shard shard) {
                     return shape.with(to.axis, to.outer * shard.count * to.inner);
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

Way split_broadcast(const Splits& s) {
  if (s.spread().is_partial())
    return s.shape(0) == s.shape(1) ? s.along({kPartial}, {kPartial}) : Way();
  const int rank = s.shape(1).rank();
  const int axis = s.spread().axis + rank - s.shape(s.kept).rank();
  return s.along({aligned_axis(s, s.shape(0), axis, rank), axis}, {axis});
}

const Primitive& range_record() {
  static const Primitive record{
      .name = "range",
      .infer = [](const Signature& s) { return Types{{i64, s.shape(0)}}; },
      .cpu = [](const Signature& s) -> Kernel {
        return [count = s.shape(0)[0]](const KernelContext& c) {
          std::iota(c.output<std::int64_t>(0), c.output<std::int64_t>(0) + count, std::int64_t{0});
        };
      },
      .cuda = FRESHET_IF_CUDA(cuda::range),
      .traits = {.no_gradient = true, .pure = true}};
  return record;
}

/// The value of an integer constant, or of a product of them such as `dim(x, 1) * dim(x, 2)`.
std::optional<std::int64_t> constant_product(const Node& node, int depth) {
  if (node.role == Role::constant) return node.get<Tensor>().item<std::int64_t>();
  if (depth == 0 || node.primitive == nullptr || node.primitive->name != "multiply") return {};
  const auto a = constant_product(*node.inputs[0].node, depth - 1);
  const auto b = constant_product(*node.inputs[1].node, depth - 1);
  return a && b ? std::optional(*a * *b) : std::nullopt;
}

/// What the -1 in `sizes` stands for, if they repeat every unknown size of `x` and are otherwise
/// numbers, as in {dim(x, 0), -1}; else -1.
std::int64_t size_left_over(const Value& x, const Sizes& sizes) {
  Shape rest = x.shape();
  Shape numbers;
  for (const Size& size : sizes) {
    if (!size.value.defined()) {
      numbers.push_back(size.number < 0 ? 1 : size.number);
      continue;
    }
    const Node& node = *port_of(size.value).node;
    if (node.primitive != &count_record() || node.inputs[0] != port_of(shape_of(x)))
      return kUnknown;
    for (const int axis : node.get<Count>().axes) rest = rest.with(axis, 1);
  }
  const bool divides =
      rest.known() && numbers.elements() > 0 && rest.elements() % numbers.elements() == 0;
  return divides ? rest.elements() / numbers.elements() : kUnknown;
}

Value number_like(const Value& x, int number) {
  return broadcast_to_shape(Operand(number).to_value(x.graph(), x.dtype()), shape_of(x));
}

}  // namespace

const Primitive& reshape_record() {
  static const Primitive record{
      .name = "reshape",
      .infer = infer_reshape,
      .gradient =
          [](const Backward& b) {
            return Values{reshape_to(b.gradients[0], shape_of(b.inputs[0]))};
          },
      .split = split_reshape,
      .cpu = reshape_kernel,
      .cuda = reshape_kernel,
      .cost = [](const Signature&) { return 0; },
      .traits = {.makes_outputs = true, .keeps_same_type = true, .pure = true}};
  return record;
}

const Primitive& broadcast_record() {
  static const Primitive record = moving(
      broadcast_moves, {.name = "broadcast",
                        .infer = infer_broadcast,
                        .gradient =
                            [](const Backward& b) {
                              return Values{sum_to_shape(b.gradients[0], shape_of(b.inputs[0]))};
                            },
                        .split = split_broadcast,
                        .traits = {.keeps_same_type = true, .takes_host_scalars = true}});
  return record;
}

Value shape_of(const Value& x) {
  if (x.shape().known()) return x.graph().constant(bare_shape(x.shape()));
  // It is taken where x is, so that a backward loop saves the shape and not the data.
  GraphState& graph = graph_of(x);
  const Port port = port_of(x);
  Port& shape = port.node->frame->shapes[port];
  if (shape.node == nullptr) {
    const ContextGuard beside(graph, port.node->frame);
    shape = port_of(apply_one(shape_of_record(), {x}));
  }
  return value_of(graph, shape);
}

Value make_shape(Graph& graph, const Sizes& sizes) {
  GraphState& state = graph_of(graph);
  SizeSources sources;
  Values inputs;
  for (const Size& size : sizes) {
    SizeSource& source = sources.emplace_back(SizeSource{size.number});
    if (!size.value.defined()) {
      Check(state, "a shape")(size.number >= 0,
                              "{} is not a size; for one that a run decides, use dim(x, axis)",
                              size.number);
      continue;
    }
    source.input = static_cast<int>(inputs.size());
    const Node& node = *port_in(state, size.value).node;
    const bool is_count = node.primitive == &count_record();
    if (is_count) source.axes = node.get<Count>().axes;
    inputs.push_back(is_count ? value_of(state, node.inputs[0]) : size.value);
  }
  if (!inputs.empty()) return apply_one(make_shape_record(), inputs, sources);
  return graph.constant(bare_shape(assemble(sources, {}, [](int) { return 0; })));
}

Value count_along(const Value& x, const std::vector<int>& axes, DType dtype) {
  const std::int64_t count = product_along(x.shape(), axes);
  if (count >= 0) return Operand(count).to_value(x.graph(), dtype);
  return apply_one(count_record(), {shape_of(x)}, Count{axes, dtype});
}

std::vector<int> axis_range(int first, int last) {
  std::vector<int> axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Value reshape_to(const Value& x, const Value& shape) {
  return apply_one(reshape_record(), {x, shape}, -1);
}

Value broadcast_to_shape(const Value& x, const Value& shape) {
  return apply_one(broadcast_record(), {x, shape});
}

}  // namespace internal

using namespace internal;

Size::Size(const Value& size) : value(size) {
  if (!is_integer(size.dtype()) || size.rank() > 0) return;
  if (const auto known = constant_product(*port_of(size).node, Shape::kMaxRank))
    *this = Size(*known);
}

Value dim(const Arg& x, int axis, DType dtype) {
  return count_along(x, {Check(x, "dim").axis(x.shape(), axis)}, dtype);
}

Sizes dims(const Arg& x) {
  Sizes sizes(x.shape());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.shape()[axis] < 0) sizes[axis] = dim(x, axis, i64);
  }
  return sizes;
}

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
  return apply_one(reshape_record(), {x, make_shape(x.graph(), fixed)}, open);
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

}  // namespace freshet
