// Convolution and pooling of sequences and volumes, as those of images.
#include <freshet/spatial.h>

#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

/// Options for `axes` spatial axes, read as if there were three: a sequence has only a width.
class Geometry {
 public:
  Geometry(const Value& x, int axes, std::string_view name) : check_(x, name), axes_(axes) {
    check_(x.rank() == axes + 2, "it takes [batch, {}, channels], not {}",
           axes == 1 ? "length" : "depth, height, width", x.shape());
  }

  std::int64_t along(const Extents& extents, int axis, std::int64_t otherwise) const {
    check_(extents.size() == 1 || std::ssize(extents) == axes_,
           "it takes one number or {} for each option, not {}", axes_, extents.size());
    if (axis < 3 - axes_) return otherwise;
    return extents[extents.size() == 1 ? 0 : axis];
  }
  /// Along the height and width, or else along the depth as a height.
  Size2 plane(const Extents& extents, std::int64_t otherwise, bool of_depth = false) const {
    if (of_depth) return {along(extents, 0, otherwise), otherwise};
    return {along(extents, 1, otherwise), along(extents, 2, otherwise)};
  }
  Padding plane(const Margins& margins, bool of_depth = false) const {
    Padding padding = margins.automatic ? Padding::same : Padding::valid;
    padding.before = plane(margins.before, 0, of_depth);
    padding.after = plane(margins.after, 0, of_depth);
    return padding;
  }
  ConvOptions plane(const ConvNdOptions& options) const {
    return {plane(options.strides, 1), plane(options.padding), plane(options.dilations, 1),
            options.groups};
  }
  const Check& check() const { return check_; }

 private:
  Check check_;
  int axes_;
};

/// `x` with the axes from `first` up to, but not including, `last` as one.
Value merged(const Value& x, int first, int last) {
  Sizes sizes = dims(x);
  sizes.erase(sizes.begin() + first + 1, sizes.begin() + last);
  sizes[first] = count_along(x, axis_range(first, last), i64);
  return reshape(x, sizes);
}

/// `images`, one for each layer of each volume in `like`, as volumes.
Value as_volumes(const Value& images, const Value& like) {
  return reshape(images, {dim(like, 0, i64), dim(like, 1, i64), dim(images, 1, i64),
                          dim(images, 2, i64), dim(images, 3, i64)});
}

/// [batch, output depth, window, height, width, channels].
Value depth_windows(const Value& x, const Value& filter, const ConvNdOptions& options,
                    const Geometry& geometry) {
  Graph& graph = x.graph();
  const std::int64_t stride = geometry.along(options.strides, 0, 1);
  const std::int64_t dilation = geometry.along(options.dilations, 0, 1);
  geometry.check()(stride > 0 && dilation > 0, "the stride ({}) and dilation ({}) must be positive",
                   stride, dilation);
  const auto windows = [&](const auto& depth, const auto& window, const auto& at_least) {
    const auto reach = ((window - 1) * dilation) + 1;
    Widths widths(x.rank(), {0, 0});
    widths[1] = {geometry.along(options.padding.before, 0, 0),
                 geometry.along(options.padding.after, 0, 0)};
    auto room = depth + widths[1].first.number + widths[1].second.number - reach;
    if (options.padding.automatic) {
      room = (((depth + stride - 1) / stride) - 1) * stride;
      const auto total = at_least(room + reach - depth, 0);
      widths[1] = {total / 2, total - (total / 2)};
    }
    if constexpr (std::is_integral_v<decltype(room)>)
      geometry.check()(room >= 0 || options.padding.automatic,
                       "a window that spans {} does not fit in a depth of {}", reach, depth);
    // Of unknown sizes, a window that does not fit is still taken once, which is an error.
    const Value starts = range(graph, (at_least(room, 0) / stride) + 1, i64) * stride;
    return gather(pad(x, widths), expand_dims(starts, 1) + (range(graph, window, i64) * dilation),
                  1);
  };
  if (x.shape()[1] < 0 || filter.shape()[0] < 0)
    return windows(dim(x, 1, i64), dim(filter, 0, i64), maximum);
  return windows(x.shape()[1], filter.shape()[0],
                 [](std::int64_t a, std::int64_t b) { return std::max(a, b); });
}

using Pooling = Value (*)(const Arg&, Size2, const PoolOptions&);

/// Both kinds of pooling can be done along one axis after another.
Value pool(Pooling pooling, std::string_view name, int axes, const Value& x, const Extents& window,
           const PoolNdOptions& options) {
  const Geometry geometry(x, axes, name);
  const auto pass = [&](const Value& images, bool of_depth) {
    return pooling(
        images, geometry.plane(window, 1, of_depth),
        {geometry.plane(options.strides, 1, of_depth), geometry.plane(options.padding, of_depth),
         options.count_padding, options.ceil_mode});
  };
  if (axes == 1) return squeeze(pass(expand_dims(x, 1), false), 1);
  const Value planes = as_volumes(pass(merged(x, 0, 2), false), x);
  const Value pooled = pass(merged(planes, 2, 4), true);
  Sizes sizes = dims(planes);
  sizes[1] = dim(pooled, 1, i64);
  return reshape(pooled, sizes);
}

}  // namespace

Margins::Margins(const Padding& padding) : Margins(padding.before.height) {
  automatic = padding.automatic;
  require(padding.before.width == before[0] && padding.after.height == before[0] &&
              padding.after.width == before[0],
          "{}: that is an image's; give the widths before and after each axis",
          describe_here(nullptr, "padding"));
}

Value conv1d(const Arg& x, const Arg& filter, const ConvNdOptions& options) {
  const Geometry geometry(x, 1, "conv1d");
  geometry.check()(filter.rank() == 3, "it takes a filter of [length, inputs, outputs], not {}",
                   filter.shape());
  return squeeze(conv2d(expand_dims(x, 1), expand_dims(filter, 0), geometry.plane(options)), 1);
}

// The layers under a window become the channels of one image, group by group.
Value conv3d(const Arg& x, const Arg& filter, const ConvNdOptions& options) {
  const Geometry geometry(x, 3, "conv3d");
  geometry.check()(filter.rank() == 5,
                   "it takes a filter of [depth, height, width, inputs, outputs], not {}",
                   filter.shape());
  geometry.check()(options.groups > 0, "there cannot be {} groups", options.groups);
  geometry.check()(
      filter.shape()[3] < 0 || compatible(x.shape()[4], filter.shape()[3] * options.groups),
      "the channels of {} do not fit the filter {} in {} group(s)", x.shape(), filter.shape(),
      options.groups);
  const Value windows = depth_windows(narrowed(x), filter, options, geometry);
  Sizes grouped = dims(windows);
  grouped.back() = options.groups;
  grouped.emplace_back(dim(filter, 3, i64));
  const Value images = merged(merged(move_axis(reshape(windows, grouped), 2, 5), 4, 7), 0, 2);
  return as_volumes(conv2d(images, merged(move_axis(filter, 0, 2), 2, 4), geometry.plane(options)),
                    windows);
}

Value max_pool1d(const Arg& x, const Extents& window, const PoolNdOptions& options) {
  return pool(max_pool, "max_pool1d", 1, x, window, options);
}
Value avg_pool1d(const Arg& x, const Extents& window, const PoolNdOptions& options) {
  return pool(avg_pool, "avg_pool1d", 1, x, window, options);
}
Value max_pool3d(const Arg& x, const Extents& window, const PoolNdOptions& options) {
  return pool(max_pool, "max_pool3d", 3, x, window, options);
}
Value avg_pool3d(const Arg& x, const Extents& window, const PoolNdOptions& options) {
  return pool(avg_pool, "avg_pool3d", 3, x, window, options);
}

}  // namespace freshet
