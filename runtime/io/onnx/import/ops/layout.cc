// Ops that move elements by position.
#include <algorithm>

#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

Terms same(C c) {
  require(c.has(0), "it needs an input");
  const Weight* weight = c.inputs[0].weight;
  const std::string& name = c.operation.outputs.at(0);
  // That exporter stores parameters that happen to be equal once.
  if (c.importer.is_traced && weight != nullptr && weight->is_variable && !name.starts_with('/'))
    return c.importer.untied(*weight, name);
  return c.inputs[0];
}

Terms reshaped(C c) {
  Sizes sizes = c.sizes(1);
  const Sizes own = c[0].dims();
  const bool are_plain = c.facts().are_sizes(c.plain(1));
  for (std::size_t i = 0; i < sizes.size() && !c.flag("allowzero"); ++i) {
    if (i >= own.size()) continue;
    if (is_number(sizes[i], 0)) sizes[i] = own[i];
    if (are_plain || !sizes[i].value.defined() || same_size(sizes[i], own[i])) continue;
    const Value size = cast(sizes[i].value, i64);
    sizes[i] = select(size == 0, size_value(c.graph(), own[i], "Reshape"), size);
  }
  if (are_plain || std::ranges::count(sizes, -1, &Size::number) > 0) return c[0].reshaped(sizes);
  // Any of the computed ones may be the -1.
  Value product = c.graph().constant(std::int64_t{1});
  for (const Size& size : sizes) product *= abs(size_value(c.graph(), size, "Reshape"));
  const Value rest = count_along(c[0].stored, c[0].layout, i64) / maximum(product, 1);
  for (Size& size : sizes) {
    if (size.value.defined()) size = select(size.value == -1, rest, cast(size.value, i64));
  }
  return c[0].reshaped(sizes);
}

Terms flattened(C c) {
  const Term& x = c[0];
  const std::int64_t given = c.integer("axis", 1);
  const int axis = given == x.rank() ? x.rank() : x.axis(given);
  const auto joined = [&](int first, int last) {
    std::vector<int> places = axis_range(first, last);
    for (int& each : places) each = x.place(each);
    return Size(count_along(x.stored, places, i64));
  };
  return x.reshaped({joined(0, axis), joined(axis, x.rank())});
}

Terms squeezed(C c) {
  const Term& x = c[0];
  std::set<int> gone;
  const std::optional<Ints> axes = c.numbers(1, "axes");
  require(axes || x.shape().known(),
          "without axes, it needs to know the sizes {}; fix those of the inputs", x.shape());
  for (const std::int64_t axis : axes.value_or(Ints())) gone.insert(x.axis(axis));
  Sizes sizes = dims(x.stored);
  std::vector<int> places;
  for (int i = x.rank(); i-- > 0;) {
    if (axes ? !gone.contains(x.layout[i]) : !is_number(sizes[i], 1)) continue;
    sizes.erase(sizes.begin() + places.emplace_back(i));
  }
  return x.without(reshape(x.stored, sizes), places);
}

Terms unsqueezed(C c) {
  Ints axes = c.numbers(1, "axes").value_or(Ints());
  Sizes sizes = c[0].dims();
  for (std::int64_t& axis : axes) axis += axis < 0 ? c[0].rank() + std::ssize(axes) : 0;
  std::ranges::sort(axes);
  for (const std::int64_t axis : axes) {
    require(axis >= 0 && axis <= std::ssize(sizes), "it cannot add an axis {}", axis);
    sizes.insert(sizes.begin() + axis, 1);
  }
  return c[0].reshaped(sizes);
}

Terms transposed(C c) {
  std::vector<int> order = plain_layout(c[0].rank());
  std::ranges::reverse(order);
  if (const auto* given = c.find<Ints>("perm")) {
    order.clear();
    for (const std::int64_t axis : *given) order.push_back(c[0].axis(axis));
  }
  return c[0].transposed(order);
}

Terms expanded(C c) {
  Sizes sizes = c.sizes(1);
  Sizes own = c[0].dims();
  own.insert(own.begin(), std::max(sizes.size(), own.size()) - own.size(), Size(1));
  sizes.insert(sizes.begin(), own.size() - sizes.size(), Size(1));
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (is_number(own[i], 1) || same_size(own[i], sizes[i])) continue;
    if (is_number(sizes[i], 1) || (sizes[i].value.defined() && !own[i].value.defined())) {
      sizes[i] = own[i];
    } else if (sizes[i].value.defined()) {
      sizes[i] = select(own[i].value == 1, cast(sizes[i].value, i64), own[i].value);
    }
  }
  const Layout layout =
      std::ssize(own) == c[0].rank() ? c[0].layout : plain_layout(static_cast<int>(own.size()));
  Sizes stored;
  for (const int axis : layout) stored.push_back(sizes[axis]);
  return Term(broadcast_to(c[0].in(layout), stored), layout);
}

Terms joined(C c) {
  const Terms parts = c.all();
  const Term like(c[0].stored, common_layout(parts));
  Values values;
  for (const Term& part : parts) {
    require(part.rank() == c[0].rank(), "it cannot join {} and {}", c[0].shape(), part.shape());
  }
  for (const Term& part : parts) values.push_back(part.in(like.layout));
  return like.with(concat(values, like.place(c.integer("axis"))));
}

/// Input `input` or the attribute "axes", or else the first `count`.
Ints axes_in(C c, std::size_t input, std::size_t count) {
  const std::vector<int> first = axis_range(0, static_cast<int>(count));
  Ints axes = c.numbers(input, "axes").value_or(Ints(first.begin(), first.end()));
  require(axes.size() == count, "it has {} axes for {} pairs of numbers", axes.size(), count);
  return axes;
}

Terms sliced(C c) {
  constexpr std::int64_t kPastAnyEnd = std::int64_t{1} << 56;
  const Sizes starts = c.sizes(1, "starts");
  const Sizes ends = c.sizes(2, "ends");
  const Ints axes = axes_in(c, 3, starts.size());
  const Ints steps = c.numbers(4).value_or(Ints(starts.size(), 1));
  require(ends.size() == starts.size() && steps.size() == starts.size(),
          "it needs as many ends and steps as starts");
  std::vector<Range> ranges(c[0].rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    Range& range = ranges[c[0].place(axes[i])] = {starts[i], ends[i], steps[i]};
    if (steps[i] < 0 && (starts[i].value.defined() || starts[i].number < -1))
      range.begin = c.size(maximum(size_value(c.graph(), starts[i], "Slice"),
                                   -dim(c[0].stored, c[0].place(axes[i]), i64)));
    if (steps[i] > 0 && ends[i].number > kPastAnyEnd) range.end = {};
  }
  return c[0].with(slice(c[0].stored, ranges));
}

/// Negative widths cut: before the padding if that repeats the array, and else after it.
Value padded_by(C c, const Value& x, Widths widths, bool cuts_first,
                const std::function<Value(const Value&, const Widths&)>& pad) {
  std::vector<Range> ranges(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    auto& [before, after] = widths[axis];
    const Value first = size_value(c.graph(), before, "Pad");
    const Value last = size_value(c.graph(), after, "Pad");
    if (before.value.defined() || before.number < 0)
      ranges[axis].begin = c.size(maximum(-first, 0));
    if (after.value.defined() || after.number < 0)
      ranges[axis].end = c.size(select(last < 0, last, INT64_MAX));
    std::tie(before, after) = std::pair(c.size(maximum(first, 0)), c.size(maximum(last, 0)));
  }
  const auto cuts = [](const Range& range) { return range.begin || range.end; };
  if (std::ranges::none_of(ranges, cuts)) return pad(x, widths);
  return cuts_first ? pad(slice(x, ranges), widths) : slice(pad(x, widths), ranges);
}

Terms padded(C c) {
  const Sizes pads = c.sizes(1, "pads");
  const Ints axes = axes_in(c, 3, pads.size() / 2);
  Widths widths(c[0].rank(), {0, 0});
  for (std::size_t i = 0; i < axes.size(); ++i)
    widths[c[0].place(axes[i])] = {pads[i], pads[i + axes.size()]};
  const std::string_view mode = c.choice("mode", {"constant", "reflect", "edge", "wrap"});
  return c[0].with(padded_by(
      c, c[0].stored, widths, mode != "constant", [&](const Value& x, const Widths& added) {
        if (mode != "constant")
          return pad(x, added,
                     mode == "edge"   ? Border::edge
                     : mode == "wrap" ? Border::wrap
                                      : Border::reflect);
        const std::optional<Tensor> value = c.has(2) ? c.known(2) : Tensor(c.real("value", 0));
        if (value) return pad(x, added, value->size() == 0 ? 0 : value->item<double>());
        return select(pad(cast(ones_like(x), boolean), added), pad(x, added),
                      reshape(c.plain(2), {}));
      }));
}

Terms center_crop_pad(C c) {
  const Sizes sizes = c.sizes(1);
  const Ints axes = axes_in(c, 2, sizes.size());
  Widths widths(c[0].rank(), {0, 0});
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int place = c[0].place(axes[i]);
    const Value more =
        size_value(c.graph(), sizes[i], "CenterCropPad") - dim(c[0].stored, place, i64);
    widths[place] = {c.size(more / 2), c.size(more - (more / 2))};
  }
  return c[0].with(padded_by(c, c[0].stored, widths, true,
                             [](const Value& x, const Widths& added) { return pad(x, added); }));
}

Terms tiled(C c) {
  const Sizes given = c.sizes(1);
  require(std::ssize(given) == c[0].rank(), "it needs a count for each axis of {}", c[0].shape());
  Sizes repeats;
  for (const int axis : c[0].layout) repeats.push_back(given[axis]);
  return c[0].with(tile(c[0].stored, repeats));
}

template <bool ToSpace>
Terms blocks(C c) {
  require(c[0].rank() == 4, "it takes images, not {}", c[0].shape());
  const Layout layout = channels_last(4);
  const Value x = c[0].in(layout);
  const Size side = c.integer("blocksize");
  const bool depth_first = c.choice("mode", {"DCR", "CRD"}) == "CRD";
  const auto scaled = [&](int axis, int power) {
    const Value size = dim(x, axis, i64);
    const Value factor = size_value(c.graph(), side, "blocksize");
    const Value by = std::abs(power) == 2 ? factor * factor : factor;
    return c.size(power > 0 ? size * by : size / by);
  };
  const Sizes own = dims(x);
  if (ToSpace) {
    const Size depth = scaled(3, -2);
    const Value cut = depth_first
                          ? move_axis(reshape(x, {own[0], own[1], own[2], depth, side, side}), 3, 5)
                          : reshape(x, {own[0], own[1], own[2], side, side, depth});
    return Term(reshape(swap_axes(cut, 2, 3), {own[0], scaled(1, 1), scaled(2, 1), depth}), layout);
  }
  const Value cut =
      swap_axes(reshape(x, {own[0], scaled(1, -1), side, scaled(2, -1), side, own[3]}), 2, 3);
  return Term(reshape(depth_first ? move_axis(cut, 5, 3) : cut,
                      {own[0], scaled(1, -1), scaled(2, -1), scaled(3, 2)}),
              layout);
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"CenterCropPad", "axes", center_crop_pad},
    {"Concat", "axis", joined},
    {"DepthToSpace", "blocksize mode", blocks<true>},
    {"Expand", "", expanded},
    {"Flatten", "axis", flattened},
    {"Identity", "", same},
    {"Pad", "mode pads value", padded},
    {"Reshape", "allowzero", reshaped},
    {"Slice", "axes ends starts", sliced},
    {"SpaceToDepth", "blocksize mode", blocks<false>},
    {"Squeeze", "axes", squeezed},
    {"Tile", "", tiled},
    {"Transpose", "perm", transposed},
    {"Trilu", "upper", [](C c) -> Terms { return (c.flag("upper", true) ? triu : tril)(c.plain(0), c.has(1) ? c.size(c.plain(1)) : 0); }},
    {"Unsqueeze", "axes", unsqueezed},
});
// clang-format on

}  // namespace

Translators layout_ops() { return kOps; }

}  // namespace freshet::internal::onnx
