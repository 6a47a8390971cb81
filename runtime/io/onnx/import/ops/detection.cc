// The ops of object detectors, as loops.
#include <freshet/scan.h>

#include <cfloat>
#include <cmath>

#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

/// Each iteration picks the best box that is left of every class of every image.
Terms suppression(C c) {
  const Value boxes = c.setting(0);
  const Value scores = c.setting(1);
  require(boxes.rank() == 3 && scores.rank() == 3, "the boxes {} do not fit the scores {}",
          boxes.shape(), scores.shape());
  if (scores.shape().elements() == 0) return zeros(c.graph(), {0, 3}, i64);
  const auto number = [&](std::size_t input, DType dtype) {
    return c.has(input) ? reshape(c.setting(input), {}) : zeros(c.graph(), {}, dtype);
  };
  const Values halves = split(boxes, 2, -1);
  const bool is_centered = c.flag("center_point_box");
  const Value low = is_centered ? halves[0] - (halves[1] / 2) : minimum(halves[0], halves[1]);
  const Value high = is_centered ? halves[0] + (halves[1] / 2) : maximum(halves[0], halves[1]);
  const Value count = dim(scores, 2, i64);
  const Value numbers = range(c.graph(), count, i64);
  const Value most_overlap = number(3, boxes.dtype());
  const auto step = [&](const Values& left, const Values& /*rows*/) {
    const Value best = argmax(select(left[0], maximum(scores, -FLT_MAX), -INFINITY), 2);
    Value shared = ones(c.graph(), {}, boxes.dtype());
    Value area = shared;
    Value best_area = shared;
    for (const int side : {0, 1}) {
      const Value from = gather(low, side, 2);
      const Value to = gather(high, side, 2);
      const Value best_from = expand_dims(take_along_axis(from, best, 1), 2);
      const Value best_to = expand_dims(take_along_axis(to, best, 1), 2);
      shared *= maximum(
          minimum(expand_dims(to, 1), best_to) - maximum(expand_dims(from, 1), best_from), 0);
      area *= expand_dims(to - from, 1);
      best_area *= best_to - best_from;
    }
    const Value goes =
        numbers == expand_dims(best, 2) || shared / (area + best_area - shared) > most_overlap;
    return Scanned{{left[0] && !goes}, {select(any(left[0], 2), best, -1)}};
  };
  const Value picks =
      scan(step, {}, {c.has(4) ? scores > number(4, f32) : cast(ones_like(scores), boolean)},
           {.length = clip(number(2, i64), 0, count),
            .until = [](const Values& left) { return !any(left[0]); }})
          .outputs[0];
  const Value all = flatten(move_axis(picks, 0, 2), 0);
  const Value kept = true_positions(all >= 0);
  const Value group = kept / maximum(dim(picks, 0, i64), 1);
  const Value classes = maximum(dim(scores, 1, i64), 1);
  return stack({group / classes, group % classes, gather(all, kept)}, 1);
}

/// Along one axis, the elements that each bin of a region averages, and their weights.
std::pair<Value, Value> bin_taps(C c, const Value& from, const Value& to, std::int64_t bins,
                                 const Value& size) {
  const bool shifts =
      c.opset >= 16 && c.choice("coordinate_transformation_mode",
                                {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const Value width = (shifts ? to - from : maximum(to - from, 1)) / bins;
  const std::int64_t given = c.integer("sampling_ratio", 0);
  const Value count =
      given > 0 ? full(c.graph(), {}, given, from.dtype()) : maximum(ceil(width), 0);
  const Value starts = from - (shifts ? 0.5 : 0) + (range(c.graph(), bins, from.dtype()) * width);
  const Value at = expand_dims(starts, 1) +
                   ((range(c.graph(), c.size(count), from.dtype()) + 0.5) * width / count);
  const Value inside = clip(at, 0, size - 1);
  const Value share = cast(at >= -1 && at <= size, from.dtype()) / count;
  const Value first = floor(inside);
  return {cast(concat({first, minimum(first + 1, size - 1)}, 1), i64),
          concat({share * (1 - (inside - first)), share * (inside - first)}, 1)};
}

Terms aligned_regions(C c) {
  require(c[0].rank() == 4 && c[1].rank() == 2, "the regions {} do not fit {}", c[1].shape(),
          c[0].shape());
  c.choice("mode", {"avg"});
  const Layout layout = channels_last(4);
  const Value x = in_f32_if_half(c[0].in(layout));
  const Value pixels = as_rows(x, 3);
  const auto step = [&](const Values& /*state*/, const Values& region) {
    const auto taps = [&](int axis, std::string_view bins) {
      return bin_taps(c, gather(region[0], 2 - axis), gather(region[0], 4 - axis),
                      c.integer(bins, 1), dim(x, axis, x.dtype()));
    };
    const auto [rows, row_weights] = taps(1, "output_height");
    const auto [columns, column_weights] = taps(2, "output_width");
    const Value places =
        (between_ones((region[1] * dim(x, 1, i64)) + rows, 0, 2) * dim(x, 2, i64)) + columns;
    const Value weights = between_ones(row_weights, 0, 2) * column_weights;
    return Scanned{{}, {sum(gather(pixels, places) * expand_dims(weights, -1), {1, 3})}};
  };
  const Value regions = cast(c.setting(1), x.dtype()) * c.real("spatial_scale", 1);
  return Term(cast(scan(step, {regions, c.plain(2)}, {}).outputs[0], c[0].dtype()), layout);
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"NonMaxSuppression", "center_point_box", suppression},
    {"RoiAlign", "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale", aligned_regions},
});
// clang-format on

}  // namespace

Translators detection_ops() { return kOps; }

}  // namespace freshet::internal::onnx
