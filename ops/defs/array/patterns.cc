// Arrays made by repeating or masking another: tiles, triangles and borders.
#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

bool is_number(const Size& size, std::int64_t number) {
  return !size.value.defined() && size.number == number;
}

Value triangle(const Value& x, const Size& diagonal, bool lower) {
  const std::string_view name = lower ? "tril" : "triu";
  Check(x, name)(x.rank() >= 2, "it takes matrices, not {}", x.shape());
  Graph& graph = x.graph();
  const Value offsets =
      range(graph, dim(x, -1, i64), i64) - expand_dims(range(graph, dim(x, -2, i64), i64), 1);
  const Value edge = size_value(graph, diagonal, name);
  return select(lower ? offsets <= edge : offsets >= edge, x, 0);
}

/// The position in an axis of that size that each of `positions` stands for.
Value folded(const Value& positions, const Value& size, Border border) {
  if (border == Border::edge) return clip(positions, 0, size - 1);
  const Value period = maximum(border == Border::wrap ? size : (size - 1) * 2, 1);
  const Value phase = ((positions % period) + period) % period;
  return border == Border::wrap ? phase : minimum(phase, period - phase);
}

}  // namespace

Value tile(const Arg& x, const Sizes& repeats) {
  Check(x, "tile")(std::ssize(repeats) == x.rank(), "it needs a count for each axis of {}, not {}",
                   x.shape(), repeats.size());
  Value result = identity(x);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (is_number(repeats[axis], 1)) continue;
    Sizes sizes = dims(result);
    sizes.insert(sizes.begin() + axis, repeats[axis]);
    const Value copies = broadcast_to(expand_dims(result, axis), sizes);
    sizes.erase(sizes.begin() + axis);
    sizes[axis] = count_along(copies, {axis, axis + 1}, i64);
    result = reshape(copies, sizes);
  }
  return result;
}

Value tril(const Arg& x, const Size& diagonal) { return triangle(x, diagonal, true); }
Value triu(const Arg& x, const Size& diagonal) { return triangle(x, diagonal, false); }

Value pad(const Arg& x, const Widths& widths, Border border) {
  const Value padded = pad(x, widths);  // for its checks and its shape
  Graph& graph = x.graph();
  Value result = identity(x);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto& [before, after] = widths[axis];
    if (is_number(before, 0) && is_number(after, 0)) continue;
    const Value positions =
        range(graph, dim(padded, axis, i64), i64) - size_value(graph, before, "pad");
    result = gather(result, folded(positions, dim(x, axis, i64), border), axis);
  }
  return result;
}

}  // namespace freshet
