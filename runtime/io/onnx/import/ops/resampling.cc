// Resizing and sampling, as weighted sums of gathered elements.
#include <cmath>

#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

/// The weight of an element at that distance: a triangle, or Keys's cubic.
Value weight_at(const Value& distance, bool is_cubic, double a) {
  const Value d = abs(distance);
  if (!is_cubic) return maximum(1 - d, 0);
  const Value near = ((((a + 2) * d) - (a + 3)) * d * d) + 1;
  return select(d <= 1, near, select(d < 2, (((((d - 5) * d) + 8) * d) - 4) * a, 0));
}

/// How one axis is resized. All are f64 scalars. The scale is a fraction, which keeps ties exact.
struct Stretch {
  Value from;
  Value to;
  Value above;
  Value below;
  /// The part of the axis that is taken, from 0 to 1.
  Value start{};
  Value end{};
  /// Whether the file gives the scale, in f32. Only a quotient in f32 is then whole where it should
  /// be.
  bool is_rounded = false;

  Value shrunk(const Value& x) const {
    const Value exact = x * below / above;
    return is_rounded ? cast(cast(exact, f32), f64) : exact;
  }
};

std::string_view coordinates_of(C c) {
  if (c.opset < 11) return "asymmetric";
  return c.choice("coordinate_transformation_mode",
                  {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                   "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
}

/// Where in the input each position of the output lies.
Value sources(C c, const Stretch& s) {
  const std::string_view mode = coordinates_of(c);
  const Value x = range(c.graph(), c.size(s.to), f64);
  if (mode == "asymmetric") return s.shrunk(x);
  Value spread = x * (s.from - 1) / maximum(s.to - 1, 1);
  if (mode == "align_corners") return spread;
  if (mode == "tf_crop_and_resize")
    return select(s.to > 1, (spread * (s.end - s.start)) + (s.start * (s.from - 1)),
                  (s.start + s.end) * (s.from - 1) / 2);
  Value middles = s.shrunk(x + 0.5);
  if (mode == "tf_half_pixel_for_nn") return middles;
  if (mode == "pytorch_half_pixel") return select(s.to > 1, middles - 0.5, 0);
  return mode == "half_pixel" ? middles - 0.5
                              : middles - 0.5 + ((s.from - (s.to * s.below / s.above)) / 2);
}

Value nearest(C c, const Value& at) {
  const std::string_view mode =
      c.opset < 11
          ? "floor"
          : c.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  if (mode.starts_with("round")) return mode.ends_with("floor") ? ceil(at - 0.5) : floor(at + 0.5);
  return mode == "floor" ? floor(at) : ceil(at);
}

Value resized_along(C c, const Value& x, int axis, const Stretch& s, const Value& at) {
  constexpr double kWidest = 256;
  const auto rows = [&](const Value& positions) {
    return gather(x, cast(clip(positions, 0, s.from - 1), i64), axis);
  };
  const std::string_view mode = c.choice("mode", {"nearest", "linear", "cubic"});
  if (mode == "nearest") return rows(nearest(c, at));
  double narrowing = 1;
  if (c.flag("antialias")) {
    const std::optional<Tensor> scale = c.facts().tensor(s.above / s.below);
    require(scale && scale->item<double>() * kWidest > 1,
            "to antialias, it needs to know its sizes");
    narrowing = std::min(scale->item<double>(), 1.0);
  }
  const auto radius = static_cast<int>(std::ceil((mode == "cubic" ? 2 : 1) / narrowing));
  const Value places = expand_dims(range(c.graph(), 2 * radius, f64) + (1 - radius), 1) + floor(at);
  Value weights =
      weight_at((places - at) * narrowing, mode == "cubic", c.real("cubic_coeff_a", -0.75));
  if (c.flag("exclude_outside")) weights = select(places >= 0 && places < s.from, weights, 0);
  weights = cast(weights / sum(weights, 0), x.dtype());
  Value total;
  for (int i = 0; i < 2 * radius; ++i) {
    const Value part =
        rows(gather(places, i)) * between_ones(gather(weights, i), 0, x.rank() - axis - 1);
    total = i == 0 ? part : total + part;
  }
  return total;
}

Value scales_of(C c) {
  const auto* listed = c.find<std::vector<double>>("scales");
  return listed != nullptr ? c.graph().constant(*listed) : c.setting(c.opset < 11 ? 1 : 2);
}

/// For each of `places`, or nothing for an axis that stays as it is.
std::vector<std::optional<Stretch>> stretches(C c, const std::vector<int>& places) {
  const Value& x = c[0].stored;
  const bool has_sizes = c.has(3) && c[3].shape().elements() != 0;
  const Value given = has_sizes ? c.setting(3) : scales_of(c);
  const auto count = std::ssize(places);
  require(compatible(given.shape(), {count}), "it needs {} sizes or scales, not {}", count,
          given.shape());
  const auto element = [](const Value& all, std::int64_t i) { return cast(gather(all, i), f64); };
  const std::string_view policy =
      c.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  const auto keep = policy == "not_larger" ? min : max;
  Value common;
  if (has_sizes && policy != "stretch") {
    Values ratios;
    for (int i = 0; i < count; ++i) ratios.push_back(element(given, i) / dim(x, places[i], f64));
    common = keep(stack(ratios), {}, false);
  }
  const bool crops = coordinates_of(c) == "tf_crop_and_resize";
  std::vector<std::optional<Stretch>> all;
  for (int i = 0; i < count; ++i) {
    Stretch s{dim(x, places[i], f64), element(given, i), element(given, i), dim(x, places[i], f64)};
    if (common.defined() || !has_sizes) {
      s.above = common.defined() ? common : s.above;
      s.below = ones_like(s.above);
      s.is_rounded = !has_sizes;
      // Scales are f32, and so is their product with a size.
      s.to = floor(common.defined() ? (s.from * s.above) + 0.5
                                    : cast(cast(s.from * s.above, f32), f64));
    }
    if (crops)
      std::tie(s.start, s.end) =
          std::pair(element(c.setting(1), i), element(c.setting(1), count + i));
    const std::optional<Tensor> stays = c.facts().tensor(s.above == s.below);
    const bool is_same = (stays && stays->item<bool>()) ||
                         (has_sizes && !common.defined() &&
                          same_size(c.size(gather(given, i)), dim(x, places[i], i64)));
    all.push_back(is_same && !crops ? std::nullopt : std::optional(s));
  }
  return all;
}

Terms resized(C c) {
  std::vector<int> places;
  const std::vector<int> every = plain_layout(c[0].rank());
  for (const std::int64_t axis : c.get<Ints>("axes", Ints(every.begin(), every.end())))
    places.push_back(c[0].place(axis));
  const auto all = stretches(c, places);
  const DType dtype = c[0].dtype();
  const bool picks = c.choice("mode", {"nearest", "linear", "cubic"}) == "nearest";
  Value x = picks || dtype == f64 ? c[0].stored : cast(c[0].stored, f32);
  Value outside;
  for (std::size_t i = all.size(); i-- > 0;) {
    if (!all[i]) continue;
    const Value at = sources(c, *all[i]);
    x = resized_along(c, x, places[i], *all[i], at);
    if (!all[i]->start.defined()) continue;
    const Value own = between_ones(at < 0 || at > all[i]->from - 1, 0, x.rank() - places[i] - 1);
    outside = outside.defined() ? outside || own : own;
  }
  if (outside.defined())
    x = select(outside, cast(c.graph().constant(c.real("extrapolation_value", 0)), x.dtype()), x);
  return c[0].with(cast(picks || is_float(dtype) ? x : round(x), dtype));
}

/// The elements along one axis that a sample reads: their positions and weights.
std::vector<std::pair<Value, Value>> taps(C c, const Value& grid, const Value& size) {
  const std::string_view mode =
      c.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string_view border = c.choice("padding_mode", {"zeros", "border", "reflection"});
  const double margin = c.flag("align_corners") ? 0 : 0.5;
  const Value span = size - 1 + (2 * margin);
  const auto folded = [&](const Value& at) {
    if (border != "reflection") return clip(at, 0, size - 1);
    const Value phase = abs(at + margin) % maximum(2 * span, 1);
    return clip(minimum(phase, (2 * span) - phase) - margin, 0, size - 1);
  };
  const bool is_cubic = mode.ends_with("cubic");
  Value at = ((grid + 1) / 2 * span) - margin;
  if (border != "zeros" && !is_cubic) at = folded(at);
  std::vector<std::pair<Value, Value>> all;
  for (int i = is_cubic ? -1 : 0; i <= (mode == "nearest" ? 0 : is_cubic ? 2 : 1); ++i) {
    const Value place = mode == "nearest" ? round(at) : floor(at) + i;
    const Value weight = mode == "nearest" ? ones_like(at) : weight_at(place - at, is_cubic, -0.75);
    all.emplace_back(cast(folded(place), i64),
                     border == "zeros" ? select(place >= 0 && place < size, weight, 0) : weight);
  }
  return all;
}

Terms grid_sample(C c) {
  const Layout layout = channels_last(c[0].rank());
  const Value x = in_f32_if_half(c[0].in(layout));
  const int axes = x.rank() - 2;
  require(axes > 0 && axes <= 3 && c[1].rank() == x.rank(), "the grid {} does not fit {}",
          c[1].shape(), c[0].shape());
  const Value grid = cast(c.plain(1), x.dtype());
  std::vector<std::pair<Value, Value>> corners{
      {between_ones(range(c.graph(), dim(x, 0, i64), i64), 0, axes),
       ones(c.graph(), {}, x.dtype())}};
  for (int axis = 1; axis <= axes; ++axis) {
    const auto own = taps(c, gather(grid, axes - axis, -1), dim(x, axis, x.dtype()));
    for (const auto& [position, weight] : std::exchange(corners, {})) {
      for (const auto& [place, share] : own)
        corners.emplace_back((position * dim(x, axis, i64)) + place, weight * share);
    }
  }
  const Value rows = reshape(x, {-1, dim(x, -1, i64)});
  Value total = zeros(c.graph(), {}, x.dtype());
  for (const auto& [position, weight] : corners)
    total += gather(rows, position) * expand_dims(weight, -1);
  return Term(cast(total, c[0].dtype()), layout);
}

Terms affine_grid(C c) {
  const Sizes sizes = c.sizes(1);
  require(sizes.size() > 2, "its size needs spatial axes");
  const Value theta = c.plain(0);
  const int axes = static_cast<int>(sizes.size()) - 2;
  Value grid = between_ones(gather(theta, axes, 2), 0, axes);
  for (int i = 0; i < axes; ++i) {
    const Size& size = sizes[sizes.size() - 1 - i];
    const Value count = cast(size_value(c.graph(), size, "AffineGrid"), theta.dtype());
    const Value steps = (range(c.graph(), size, theta.dtype()) * 2) + 1 - count;
    const Value along = steps / (c.flag("align_corners") ? maximum(count - 1, 1) : count);
    grid += between_ones(gather(theta, i, 2), 0, axes) * between_ones(along, 0, i);
  }
  return move_axis(grid, 1, -1);
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"AffineGrid", "align_corners", affine_grid},
    {"GridSample", "align_corners mode padding_mode", grid_sample},
    {"Resize", "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value keep_aspect_ratio_policy mode nearest_mode", resized},
    {"Upsample", "mode scales", resized},
});
// clang-format on

}  // namespace

Translators resampling_ops() { return kOps; }

}  // namespace freshet::internal::onnx
