// Ops that make shapes, and that move elements about.
#include <algorithm>
#include <limits>

#include "ops/defs/array/layout.h"
#include "ops/defs/array/sizes.h"
#include "runtime/io/onnx/export/rules.h"

namespace freshet::internal::onnx::exporting {
namespace {

constexpr std::int64_t kFar = std::numeric_limits<std::int64_t>::max();

Terms shape_of(const Use& u) { return u.result({}, u[0].sizes); }

Terms count(const Use& u) {
  const auto& [axes, dtype] = u.get<Count>();
  const std::int64_t size = u.b.product(permuted(u[0].sizes, axes));
  if (!is_symbol(size)) return {constant_term(Tensor(size).to(dtype))};
  return u.result(u.b.cast(u.b.scalar(size), i64, stored(dtype)), Ints());
}

Terms make_shape(const Use& u) {
  Ints sizes;
  for (const auto& [number, input, axes] : u.get<MakeShape>().sizes) {
    if (input < 0) {
      sizes.push_back(number);
    } else {
      sizes.push_back(u[input].dtype == DType::none ? u.b.product(permuted(u[input].sizes, axes))
                                                    : u.b.size_from(u[input]));
    }
  }
  return u.result({}, sizes);
}

Terms range(const Use& u) {
  return u.result(u.b.op("Range", {u.b.scalar(0), u.b.scalar(u[0].sizes[0]), u.b.scalar(1)}),
                  u[0].sizes);
}

/// For sizes that are those of `x` but for some of 1: the layout in which no element moves.
Layout layout_like(const Term& x, const Ints& sizes) {
  Layout layout = plain_layout(static_cast<int>(sizes.size()));
  Layout places = layout;
  std::erase_if(places, [&](int axis) { return sizes[axis] == 1; });
  auto place = places.begin();
  for (const int axis : x.layout) {
    if (x.sizes[axis] == 1) continue;
    layout[*place++] = places[axis - std::count(x.sizes.begin(), x.sizes.begin() + axis, 1)];
  }
  return layout;
}

Terms reshape(const Use& u) {
  Term x = u[0];
  Ints sizes = u[1].sizes;
  if (const int open = u.get<Reshape>().open; open >= 0) sizes[open] = kUnknown;
  if (sizes == x.sizes) return {x};
  if (without_ones(sizes) != without_ones(x.sizes))
    return u.result(u.b.reshape(u.b.plain(x), sizes), sizes);
  x.layout = layout_like(x, sizes);
  x.sizes = sizes;
  if (!x.tensor) x.name = u.b.reshape(x.name, permuted(sizes, x.layout));
  return {x};
}

Terms broadcast(const Use& u) {
  const Ints& sizes = u[1].sizes;
  if (u[0].sizes == sizes) return {u[0]};
  const Layout layout = u[0].rank() == u[1].rank() ? u[0].layout : plain_layout(u[1].rank());
  const Name x = u[0].rank() == u[1].rank() ? u.b.as_is(u[0]) : u.b.plain(u[0]);
  return u.result(u.b.op("Expand", {x, u.b.vector(permuted(sizes, layout))}), sizes, layout);
}

Terms concat(const Use& u) {
  const int axis = u.get<Along>().axis;
  const auto [names, ignored, layout] = u.b.align(u.inputs);
  Term y{.sizes = u[0].sizes, .layout = layout};
  y.sizes[axis] = kUnknown;
  return u.result(u.b.op("Concat", names, {{"axis", y.position(axis)}}), y);
}

Terms split(const Use& u) {
  const Term& x = u[0];
  auto [axis, count, sizes] = u.get<Split>();
  for (const Term& shape : std::span(u.inputs).subspan(1)) sizes.push_back(shape.sizes[axis]);
  if (sizes.empty()) sizes.assign(count, u.b.size("Div", x.sizes[axis], count));
  Terms parts;
  for (const Name& name :
       u.b.emit("Split", {u.b.as_is(x), u.b.vector(sizes)}, count, {{"axis", x.position(axis)}})) {
    Ints own = x.sizes;
    own[axis] = sizes[parts.size()];
    parts.push_back(u.b.term(name, x.dtype, own, x.layout));
  }
  return parts;
}

Terms slice(const Use& u) {
  Term y = u[0];
  Ints reversed;
  std::array<Ints, 4> parts;
  auto& [starts, ends, axes, steps] = parts;
  for (int axis = 0; axis < std::ssize(u.get<Slice>().ranges); ++axis) {
    auto [begin, end, step] = u.get<Slice>().ranges[axis];
    // Going backwards, ONNX clamps positions in another way.
    if (step < 0) {
      reversed.push_back(y.position(axis));
      for (auto* position : {&begin, &end}) {
        if (*position) **position = -1 - **position;
      }
      step = -std::max(step, -kFar);
    }
    if (begin.value_or(0) == 0 && !end && step == 1) continue;
    starts.push_back(begin.value_or(0));
    ends.push_back(end.value_or(kFar));
    axes.push_back(y.position(axis));
    steps.push_back(std::min<std::int64_t>(step, std::numeric_limits<std::int32_t>::max()));
    y.sizes[axis] = kUnknown;
  }
  if (reversed.empty() && axes.empty()) return {y};
  const auto cut = [&](const Name& x, const std::array<Ints, 4>& how) {
    Names inputs{x};
    for (const Ints& each : how) inputs.push_back(u.b.constant(each));
    return how[0].empty() ? x : u.b.op("Slice", inputs);
  };
  const Ints back(reversed.size(), -1);
  return u.result(
      cut(cut(u.b.as_is(u[0]), {back, Ints(back.size(), -kFar), reversed, back}), parts), y);
}

Terms pad(const Use& u) {
  const auto& [widths, value] = u.get<Pad>();
  Term y = u[0];
  Ints pads(2 * widths.size());
  for (int axis = 0; axis < y.rank(); ++axis) {
    std::tie(pads[y.position(axis)], pads[y.rank() + y.position(axis)]) = widths[axis];
    if (widths[axis].first + widths[axis].second > 0) y.sizes[axis] = kUnknown;
  }
  if (y.sizes == u[0].sizes) return {y};
  return u.result(u.b.op("Pad", {u.b.as_is(u[0]), u.b.constant(pads), u.b.number(value, y.dtype)}),
                  y);
}

Name indices_of(const Use& u) {
  return u.b.cast(u.b.plain(u[1]), u[1].dtype, computable(u[1].dtype));
}

Terms gather(const Use& u) {
  const auto& at = u.get<Indexing>();
  const Term& x = u[0];
  if (at.batched) {
    return u.result(u.b.op("GatherElements", {u.b.plain(x), indices_of(u)}, {{"axis", at.axis}}),
                    u[1].sizes);
  }
  Ints sizes = x.without(at.axis).sizes;
  sizes.insert(sizes.begin() + at.axis, u[1].sizes.begin(), u[1].sizes.end());
  if (u[1].rank() > 1)
    return u.result(u.b.op("Gather", {u.b.plain(x), indices_of(u)}, {{"axis", at.axis}}), sizes);
  return u.result(u.b.op("Gather", {u.b.as_is(x), indices_of(u)}, {{"axis", x.position(at.axis)}}),
                  sizes, u[1].rank() == 1 ? x.layout : x.without(at.axis).layout);
}

/// Runtimes take ScatterElements in order, so the last of equal indices wins; ScatterND, not.
Terms scatter(const Use& u) {
  Builder& b = u.b;
  const auto& at = u.get<Indexing>();
  Name indices = indices_of(u);
  Name updates = b.plain(u[2]);
  if (!at.batched) {
    Ints sizes = u[0].sizes;
    Ints line(sizes.size(), 1);
    sizes[at.axis] = line[at.axis] = b.product(u[1].sizes);
    if (line[at.axis] == 0) return {u[0]};
    indices = b.op("Expand", {b.reshape(indices, line), b.vector(sizes)});
    if (u[1].rank() != 1) updates = b.reshape(updates, sizes);
  }
  return u.result(b.op("ScatterElements", {b.plain(u[0]), indices, updates},
                       {{"axis", at.axis}, {"reduction", at.adds ? "add" : "none"}}),
                  u[0].sizes);
}

Terms first_input(const Use& u) { return {u[0]}; }

/// Only the shape can tell the sizes of the items that an empty list does not have.
Terms stack(const Use& u) {
  const Term& x = u[0];
  if (u[1].rank() != x.rank() || u[1].sizes == x.sizes) return {x};
  return u.result(u.b.reshape(u.b.as_is(x), permuted(u[1].sizes, x.layout)), u[1].sizes, x.layout);
}

Terms list_zeros(const Use& u) {
  return u.result(u.b.full(u[0].sizes, 0, u.node.types[0].dtype), u[0].sizes);
}

Terms list_add(const Use& u) {
  return u.result(u.b.op("Add", {u.b.as_is(u[0]), u.b.in(u[1], u[0].layout)}), u[0]);
}

Terms transpose(const Use& u) { return {u[0].transposed(u.get<Transpose>().order)}; }

}  // namespace

Rules array_rules() {
  return {{"shape_of", shape_of},
          {"count", count},
          {"make_shape", make_shape},
          {"range", range},
          {"reshape", reshape},
          {"broadcast", broadcast},
          {"shape check", first_input},
          {"transpose", transpose},
          {"concat", concat},
          {"split", split},
          {"slice", slice},
          {"pad", pad},
          {"gather", gather},
          {"scatter", scatter},
          {"unstack", first_input},
          {"stack", stack},
          {"list_zeros", list_zeros},
          {"list_add", list_add}};
}

}  // namespace freshet::internal::onnx::exporting
