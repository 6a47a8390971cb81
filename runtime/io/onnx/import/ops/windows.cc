// Sliding windows, and pooling.
#include "runtime/io/onnx/import/ops/windows.h"

#include <algorithm>
#include <cmath>

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

/// One spatial axis of an array, with an axis after it for each window's elements.
struct Taken {
  Taken(C c, const Windows& w, int axis) {
    const std::size_t i = axis - 1;
    Graph& graph = c.graph();
    const Value size = dim(w.x, axis, i64);
    Value before = graph.constant(w.before[i]);
    Value padded = size + (w.before[i] + w.after[i]);
    const std::int64_t stride = w.strides[i];
    if (w.automatic.starts_with("SAME")) {
      const Value total =
          maximum(((((size + (stride - 1)) / stride) - 1) * stride) + w.reach(i) - size, 0);
      before = w.automatic == "SAME_UPPER" ? total / 2 : total - (total / 2);
      padded = size + total;
    }
    Value count = ((padded - w.reach(i) + (c.flag("ceil_mode") ? stride - 1 : 0)) / stride) + 1;
    if (c.flag("ceil_mode")) count = minimum(count, (size + before + (stride - 1)) / stride);
    const Value offsets = expand_dims(range(graph, c.size(count), i64) * stride, 1) +
                          (range(graph, w.sizes[i], i64) * w.dilations[i]);
    const int behind = w.x.rank() - axis - 1;
    positions = clip(offsets - before, 0, size - 1);
    inside = between_ones(positions == offsets - before, 0, behind);
    counted = c.flag("count_include_pad") ? between_ones(offsets < padded, 0, behind) : inside;
  }

  Value positions;
  Value inside;
  /// Those that an average divides by.
  Value counted;
};

/// Null if the pooling kernels do not take it.
Value by_kernel(C c, const Windows& w, bool is_max) {
  const auto count = std::ssize(w.sizes);
  for (int i = 0; i < count; ++i) {
    if (w.dilations[i] != 1 || std::max(w.before[i], w.after[i]) >= w.sizes[i]) return {};
  }
  if (count > 3 || !is_float(w.x.dtype()) || w.automatic == "SAME_LOWER") return {};
  const Margins margins = w.margins();
  const bool counts = c.flag("count_include_pad");
  const bool rounds_up = c.flag("ceil_mode");
  if (count != 2) {
    const auto pool =
        count == 1 ? (is_max ? max_pool1d : avg_pool1d) : (is_max ? max_pool3d : avg_pool3d);
    return pool(w.x, w.sizes, {w.strides, margins, counts, rounds_up});
  }
  const Padding padding =
      margins.automatic ? Padding::same : Padding(w.before[0], w.after[0], w.before[1], w.after[1]);
  return (is_max ? max_pool : avg_pool)(w.x, {w.sizes[0], w.sizes[1]},
                                        {{w.strides[0], w.strides[1]}, padding, counts, rounds_up});
}

/// Where each element lies in the array as ONNX has it.
Value element_numbers(C c, const Windows& w) {
  Layout order = plain_layout(w.x.rank());
  if (c.flag("storage_order")) std::reverse(order.begin() + 2, order.end());
  const Sizes own = c[0].dims();
  Sizes sizes;
  for (const int axis : order) sizes.push_back(own[axis]);
  return Term(reshape(range(c.graph(), count_along(w.x, w.layout, i64), i64), sizes), order)
      .in(w.layout);
}

Terms max_pooling(C c) {
  const Windows w(c, c.get<Ints>("kernel_shape"));
  if (const Value y = c.gives(1) ? Value() : by_kernel(c, w, true); y.defined())
    return Term(y, w.layout);
  Value y = w.x;
  Value numbers = element_numbers(c, w);
  // The last axis goes first, so that the first of equal elements wins.
  for (int axis = y.rank() - 2; axis > 0; --axis) {
    const Taken taken(c, w, axis);
    const Value all = gather(y, taken.positions, axis);
    const Value best =
        expand_dims(argmax(select(taken.inside, cast(all, f64), -INFINITY), axis + 1), axis + 1);
    y = squeeze(take_along_axis(all, best, axis + 1), axis + 1);
    numbers =
        squeeze(take_along_axis(gather(numbers, taken.positions, axis), best, axis + 1), axis + 1);
  }
  return {Term(y, w.layout), Term(numbers, w.layout)};
}

Value window_sums(C c, const Windows& w, Value y, bool averages) {
  for (int axis = 1; axis < y.rank() - 1; ++axis) {
    const Taken taken(c, w, axis);
    y = sum(select(taken.inside, gather(y, taken.positions, axis), 0), axis + 1);
    if (averages) y /= sum(cast(taken.counted, y.dtype()), 1);
  }
  return y;
}

Terms average_pooling(C c) {
  const Windows w(c, c.get<Ints>("kernel_shape"));
  require(
      std::ranges::max(w.dilations) == 1 || !c.flag("ceil_mode") || !c.flag("count_include_pad"),
      "runtimes disagree on dilations with both ceil_mode and count_include_pad");
  const Value y = by_kernel(c, w, false);
  return Term(y.defined() ? y : cast(window_sums(c, w, in_f32_if_half(w.x), true), w.x.dtype()),
              w.layout);
}

/// The p-norm, for some way to add up.
Value norm(C c, const Value& x, const std::function<Value(const Value&)>& add) {
  const auto p = static_cast<double>(c.integer("p", 2));
  return cast(pow(add(pow(abs(cast(x, f64)), p)), 1 / p), x.dtype());
}

Terms lp_pooling(C c) {
  const Windows w(c, c.get<Ints>("kernel_shape"));
  return Term(norm(c, w.x, [&](const Value& x) { return window_sums(c, w, x, false); }), w.layout);
}

Axes spatial_axes(const Term& x) {
  std::vector<int> places;
  for (int axis = 2; axis < x.rank(); ++axis) places.push_back(x.place(axis));
  return places;
}

Terms unpooling(C c) {
  const Windows w(c, c.get<Ints>("kernel_shape"));
  Sizes sizes = c[0].dims();
  Value count = count_along(w.x, {0, w.x.rank() - 1}, i64);
  for (std::size_t i = 0; i < w.sizes.size(); ++i) {
    const Value size = ((dim(w.x, static_cast<int>(i) + 1, i64) - 1) * w.strides[i]) +
                       (w.sizes[i] - w.before[i] - w.after[i]);
    sizes[i + 2] = c.size(size);
    count *= size;
  }
  require(!c.has(2), "its output_shape is not supported");
  return reshape(scatter(zeros(c.graph(), {c.size(count)}, c[0].dtype()), c.plain(1), c.plain(0)),
                 sizes);
}

/// Adds patches up into an image. What falls on the padding goes to a spare row.
Terms folded(C c) {
  const Sizes image = c.sizes(1);
  const Sizes patch = c.sizes(2);
  const int count = static_cast<int>(image.size());
  require(c[0].rank() == 3 && patch.size() == image.size(), "its shapes do not fit {}",
          c[0].shape());
  const Ints pads = c.each("pads", 2 * image.size(), 0);
  Value flat = c.graph().constant(std::int64_t{0});
  Value inside = c.graph().constant(true);
  Value pixels = ones_like(flat);
  Value taps = pixels;
  for (int i = 0; i < count; ++i) {
    const Value size = size_value(c.graph(), image[i], "Col2Im");
    const Value width = size_value(c.graph(), patch[i], "Col2Im");
    const std::int64_t stride = c.each("strides", count, 1)[i];
    const std::int64_t dilation = c.each("dilations", count, 1)[i];
    const Value room = size + (pads[i] + pads[count + i] - 1) - ((width - 1) * dilation);
    const Value at =
        between_ones(range(c.graph(), patch[i], i64) * dilation, 0, (2 * count) - i - 1) +
        between_ones(range(c.graph(), c.size((room / stride) + 1), i64) * stride, 0,
                     count - i - 1) -
        pads[i];
    flat = (flat * size) + at;
    inside = inside && at >= 0 && at < size;
    pixels *= size;
    taps *= width;
  }
  const Value x = c.plain(0);
  Sizes sizes{dim(x, 0, i64), c.size(dim(x, 1, i64) / taps)};
  const Value places = flatten(select(inside, flat, pixels), 0);
  const Value rows = move_axis(reshape(x, {sizes[0], sizes[1], dim(places, 0, i64)}), 2, 0);
  const Value sums = scatter_add(
      zeros(c.graph(), {c.size(pixels + 1), sizes[0], sizes[1]}, x.dtype()), places, rows);
  sizes.insert(sizes.end(), image.begin(), image.end());
  return Term(slice(sums, 0, {0, -1}), {2, 0, 1}).reshaped(sizes);
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"AveragePool", "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", average_pooling},
    {"Col2Im", "dilations pads strides", folded},
    {"GlobalAveragePool", "", [](C c) -> Terms { return c[0].with(mean(c[0].stored, spatial_axes(c[0]), true)); }},
    {"GlobalLpPool", "p", [](C c) -> Terms { return c[0].with(norm(c, c[0].stored, [&](const Value& x) { return sum(x, spatial_axes(c[0]), true); })); }},
    {"GlobalMaxPool", "", [](C c) -> Terms { return c[0].with(max(c[0].stored, spatial_axes(c[0]), true)); }},
    {"LpPool", "auto_pad ceil_mode dilations kernel_shape p pads strides", lp_pooling},
    {"MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max_pooling},
    {"MaxUnpool", "kernel_shape pads strides", unpooling},
});
// clang-format on

}  // namespace

Windows::Windows(const Call& c, Ints window)
    : layout(channels_last(c[0].rank())),
      x(c[0].in(layout)),
      sizes(std::move(window)),
      strides(c.each("strides", sizes.size(), 1)),
      dilations(c.each("dilations", sizes.size(), 1)),
      automatic(c.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})) {
  constexpr std::int64_t kLargest = 1 << 24;
  require(
      !sizes.empty() && std::ssize(sizes) == x.rank() - 2 && std::ranges::max(sizes) <= kLargest,
      "its window does not fit the shape {}", c[0].shape());
  const Ints pads =
      automatic == "NOTSET" ? c.each("pads", 2 * sizes.size(), 0) : Ints(2 * sizes.size());
  require(std::min({std::ranges::min(sizes), std::ranges::min(strides), std::ranges::min(dilations),
                    std::ranges::min(pads) + 1}) > 0,
          "its window, strides and dilations must be positive, and its pads not negative");
  before.assign(pads.begin(), pads.begin() + std::ssize(sizes));
  after.assign(pads.begin() + std::ssize(sizes), pads.end());
}

Margins Windows::margins() const {
  if (automatic == "SAME_UPPER") return Padding::same;
  Margins result(before, after);
  for (std::size_t i = 0; i < sizes.size() && automatic == "SAME_LOWER"; ++i) {
    const std::int64_t size = strides[i] == 1 ? 1 : x.shape()[static_cast<int>(i) + 1];
    require(size >= 0, "SAME_LOWER with strides needs an input of known size");
    const std::int64_t total = std::max<std::int64_t>(
        ((ceil_div(size, strides[i]) - 1) * strides[i]) + reach(i) - size, 0);
    result.after[i] = total / 2;
    result.before[i] = total - (total / 2);
  }
  return result;
}

Translators pooling_ops() { return kOps; }

}  // namespace freshet::internal::onnx
