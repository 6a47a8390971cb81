// Resizing images, composed from gathers so that it needs no kernel or gradient of its own.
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

}  // namespace

Value resize(const Arg& x, const ImageSize& size) {
  const internal::Check check(x, "resize");
  check(is_float(x.dtype()) && x.rank() == 4,
        "it takes float images of [batch, height, width, channels], not {}",
        internal::port_of(x).type());
  for (const Size& side : {size.height, size.width})
    check(side.value.defined() || side.number > 0, "the size {} must be positive", side.number);
  check(x.shape()[1] != 0 && x.shape()[2] != 0, "the images {} have no pixels", x.shape());
  return resize_axis(resize_axis(x, 2, size.width), 1, size.height);
}

}  // namespace freshet
