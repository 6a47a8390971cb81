// Slicing and padding. Numbers are attributes of one op; computed sizes are composed from others.
#include <freshet/array.h>
#include <freshet/math.h>

#include <algorithm>

#include "core/build/builder.h"
#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"

namespace freshet {

using namespace internal;

namespace {

bool is_computed(const std::optional<Size>& size) { return size && size->value.defined(); }

Value gather_range(const Value& x, int axis, const Range& range) {
  Check(x, "slice")(range.step != 0, "a step cannot be 0");
  const bool forward = range.step > 0;
  const Value size = dim(x, axis, i64);
  const Value low = x.graph().constant(std::int64_t{forward ? 0 : -1});
  const Value high = size + low;
  const auto place = [&](const std::optional<Size>& position, const Value& otherwise) {
    if (!position) return otherwise;
    const Value at = size_value(x.graph(), *position, "slice");
    return clip(select(at < 0, at + size, at), low, high);
  };
  const Value first = place(range.begin, forward ? low : high);
  const Value distance = (place(range.end, forward ? high : low) - first) * (forward ? 1 : -1);
  const Value steps = abs((distance - 1) / range.step);
  return gather(
      x, first + (freshet::range(x.graph(), select(distance > 0, steps + 1, 0), i64) * range.step),
      axis);
}

}  // namespace

Value slice(const Arg& x, const std::vector<Range>& ranges) {
  const auto number = [](const std::optional<Size>& size) {
    return size ? std::optional(size->number) : std::nullopt;
  };
  Slice fixed;
  Value result = x;
  for (const Range& range : ranges) {
    const auto axis = static_cast<int>(fixed.ranges.size());
    Interval& interval = fixed.ranges.emplace_back();
    if (axis < x.rank() && (is_computed(range.begin) || is_computed(range.end))) {
      result = gather_range(result, axis, range);
    } else {
      interval = {number(range.begin), number(range.end), range.step};
    }
  }
  return apply_one(slice_record(), {result}, fixed);
}

Value slice(const Arg& x, int axis, const Range& range) {
  std::vector<Range> ranges(Check(x, "slice").axis(x.shape(), axis));
  ranges.push_back(range);
  return slice(x, ranges);
}

Value reverse(const Arg& x, int axis) { return slice(x, axis, {.step = -1}); }

Value pad(const Arg& x, const Widths& widths, double value) {
  Pad fixed{{}, value};
  for (const auto& [before, after] : widths) fixed.widths.emplace_back(before.number, after.number);
  Value result = pad_by(x, fixed);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto margin = [&](const Size& width) {
      Sizes sizes = dims(result);
      sizes[axis] = width;
      return broadcast_to(x.graph().constant(Tensor(value).to(x.dtype())), sizes);
    };
    const auto& [before, after] = widths[axis];
    if (is_computed(before)) result = concat({margin(before), result}, axis);
    if (is_computed(after)) result = concat({result, margin(after)}, axis);
  }
  return result;
}

}  // namespace freshet
