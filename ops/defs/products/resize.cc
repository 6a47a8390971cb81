// Resizing and adaptive pooling, composed from gathers so that they need no kernels of their own.
#include <freshet/spatial.h>

#include "ops/defs/internal.h"

namespace freshet {
namespace {

Value resize_axis(const Value& x, int axis, const Size& size) {
  const Value source = dim(x, axis, f64);
  const Value centres =
      clip(((range(x.graph(), size, f64) + 0.5) *
            (source / cast(internal::size_value(x.graph(), size, "resize"), f64))) -
               0.5,
           0, source - 1);
  const Value before = floor(centres);
  const auto rows = [&](const Value& positions) { return gather(x, cast(positions, i64), axis); };
  Sizes along_axis(x.rank() - axis, Size(1));
  along_axis.front() = size;
  const Value share = reshape(cast(centres - before, x.dtype()), along_axis);
  const Value first = rows(before);
  return first + ((rows(minimum(before + 1, source - 1)) - first) * share);
}

Value nearest_along(const Value& x, int axis, const Size& size) {
  const Value halves = (range(x.graph(), size, i64) * 2) + 1;
  return gather(
      x, halves * dim(x, axis, i64) / (internal::size_value(x.graph(), size, "resize") * 2), axis);
}

Value pool_along(const Value& x, int axis, const Size& size, bool is_max) {
  Graph& graph = x.graph();
  const Value from = dim(x, axis, i64);
  const Value to = internal::size_value(graph, size, "adaptive pooling");
  const Value windows = expand_dims(range(graph, size, i64), 1);
  const Value first = windows * from / to;
  const Value last = (((windows + 1) * from) - 1) / to;
  const std::int64_t known = size.value.defined() ? -1 : x.shape()[axis];
  const Size longest = known < 0 ? Size((from / to) + 2)
                                 : Size((known / size.number) + (known % size.number == 0 ? 0 : 2));
  const Value positions = first + range(graph, longest, i64);
  // Shorter windows repeat their last element.
  const Value taken = gather(x, minimum(positions, last), axis);
  if (is_max) return max(taken, axis + 1);
  const auto spread = [&](Value y) {
    for (int i = axis + 1; i < x.rank(); ++i) y = expand_dims(y, -1);
    return y;
  };
  const Value total =
      sum(select(spread(positions <= last), internal::in_f32_if_half(taken), 0), axis + 1);
  return cast(total / spread(cast(squeeze(last - first + 1, 1), total.dtype())), x.dtype());
}

Value adaptive_pool(Value x, const Sizes& sizes, bool is_max) {
  const internal::Check check(x, is_max ? "adaptive_max_pool" : "adaptive_avg_pool");
  check.floats(x);
  check(std::ssize(sizes) == x.rank() - 2,
        "it needs a size for each axis of {} between the batch and the channels, not {}", x.shape(),
        sizes.size());
  for (int axis = 1; axis < x.rank() - 1; ++axis) {
    const Size& size = sizes[axis - 1];
    check(size.value.defined() || size.number > 0, "the size {} must be positive", size.number);
    x = pool_along(x, axis, size, is_max);
  }
  return x;
}

}  // namespace

Value adaptive_max_pool(const Arg& x, const Sizes& sizes) { return adaptive_pool(x, sizes, true); }
Value adaptive_avg_pool(const Arg& x, const Sizes& sizes) { return adaptive_pool(x, sizes, false); }

Value resize(const Arg& x, const ImageSize& size, Resampling resampling) {
  const internal::Check check(x, "resize");
  check((is_float(x.dtype()) || resampling == Resampling::nearest) && x.rank() == 4,
        "it takes float images of [batch, height, width, channels], not {}",
        internal::port_of(x).type());
  for (const Size& side : {size.height, size.width})
    check(side.value.defined() || side.number > 0, "the size {} must be positive", side.number);
  check(x.shape()[1] != 0 && x.shape()[2] != 0, "the images {} have no pixels", x.shape());
  const auto along = resampling == Resampling::nearest ? nearest_along : resize_axis;
  return along(along(x, 2, size.width), 1, size.height);
}

}  // namespace freshet
