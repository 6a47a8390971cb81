// Moving between layouts.
#include "runtime/io/onnx/import/term.h"

#include <algorithm>

#include "runtime/io/onnx/import/facts.h"

namespace freshet::internal::onnx {
namespace {

int position_in(const Layout& layout, int axis) {
  return static_cast<int>(std::ranges::find(layout, axis) - layout.begin());
}

/// The -1 in `to` as a number, if the unknown sizes on both sides cancel.
void close_open_size(Sizes from, Sizes& to) {
  const auto open = std::ranges::find(to, -1, &Size::number);
  if (open == to.end()) return;
  Shape have;
  Shape want;
  for (const Size& size : to) {
    const auto twin = std::ranges::find_if(from, [&](const Size& s) { return same_size(s, size); });
    if (size.value.defined() && twin == from.end()) return;
    size.value.defined() ? void(from.erase(twin)) : want.push_back(std::abs(size.number));
  }
  for (const Size& size : from) have.push_back(size.value.defined() ? kUnknown : size.number);
  if (have.known() && want.elements() > 0 && have.elements() % want.elements() == 0)
    *open = have.elements() / want.elements();
}

/// Axes before and after a reshape that hold the same elements.
struct Run {
  std::vector<int> from;
  std::vector<int> to;
};

/// Takes runs off the back of `rest`, for as long as their sizes are seen to agree.
void take_runs(const Sizes& from, const Sizes& to, Run& rest, std::vector<Run>& runs) {
  for (Run left = rest; !left.from.empty() && !left.to.empty(); rest = left) {
    Run run;
    Shape have;
    Shape want;
    const auto take = [](std::vector<int>& all, std::vector<int>& own) {
      own.push_back(all.back());
      all.pop_back();
      return own.back();
    };
    const auto number = [](const Size& size) { return size.value.defined() ? -1 : size.number; };
    have.push_back(number(from[take(left.from, run.from)]));
    want.push_back(number(to[take(left.to, run.to)]));
    const bool is_same = same_size(from[run.from[0]], to[run.to[0]]);
    while (!is_same && (have.elements() != want.elements() || !have.known())) {
      const bool needs_more = have.elements() < want.elements();
      if (!have.known() || !want.known() || (needs_more ? left.from : left.to).empty()) return;
      needs_more ? have.push_back(number(from[take(left.from, run.from)]))
                 : want.push_back(number(to[take(left.to, run.to)]));
    }
    runs.push_back(run);
  }
}

/// A layout of `to` in which the elements lie as they do in that of `from`, if one is seen.
std::optional<Layout> layout_after(const Sizes& from, Layout layout, const Sizes& to) {
  const auto wide_axes = [](const Sizes& sizes, Layout axes) {
    std::erase_if(axes, [&](int axis) { return is_number(sizes[axis], 1); });
    return axes;
  };
  Layout all = plain_layout(static_cast<int>(to.size()));
  layout = wide_axes(from, layout);
  if (std::ranges::is_sorted(layout)) return all;
  Run rest{layout, wide_axes(to, all)};
  std::ranges::sort(rest.from);
  std::vector<Run> runs;
  for (int end = 0; end < 2; ++end) {
    take_runs(from, to, rest, runs);
    std::ranges::reverse(rest.from);
    std::ranges::reverse(rest.to);
  }
  if (rest.from.empty() != rest.to.empty()) return {};
  if (!rest.from.empty()) runs.push_back(rest);
  std::map<int, std::vector<int>> by_place;
  for (Run& run : runs) {
    std::ranges::sort(run.from);
    std::ranges::sort(run.to);
    if (std::ranges::search(layout, run.from).empty()) return {};
    by_place[position_in(layout, run.from[0])] = run.to;
  }
  Layout result;
  for (const auto& [place, axes] : by_place) result.insert(result.end(), axes.begin(), axes.end());
  for (const int axis : all) {
    if (is_number(to[axis], 1))
      result.insert(result.begin() + std::min<std::ptrdiff_t>(axis, std::ssize(result)), axis);
  }
  return result;
}

}  // namespace

Layout plain_layout(int rank) { return axis_range(0, rank); }

Layout with_last(Layout layout, int axis) {
  require(std::erase(layout, axis) == 1, "an array of {} axes has no axis {}", layout.size(), axis);
  layout.push_back(axis);
  return layout;
}

Term::Term(const Sequence& items) : sequence(std::make_shared<const Sequence>(items)) {}

Shape Term::shape() const {
  Shape shape;
  for (int i = 0; i < rank(); ++i) shape.push_back(stored.shape()[place(i)]);
  return shape;
}

Sizes Term::dims() const {
  const Sizes own = freshet::dims(stored);
  Sizes sizes;
  for (int i = 0; i < rank(); ++i) sizes.push_back(own[place(i)]);
  return sizes;
}

int Term::axis(std::int64_t given) const {
  require(given >= -rank() && given < rank(), "an array of {} axes has no axis {}", rank(), given);
  return static_cast<int>(given < 0 ? given + rank() : given);
}

int Term::place(std::int64_t given) const { return position_in(layout, axis(given)); }

Value Term::in(const Layout& wanted) const {
  const int added = static_cast<int>(wanted.size()) - rank();
  require(added >= 0, "it takes an array of {} axes, not {}", wanted.size(), shape());
  std::vector<int> order;
  std::vector<int> wide;
  for (const int axis : wanted) {
    if (axis < added) continue;
    order.push_back(place(axis - added));
    if (stored.shape()[order.back()] != 1) wide.push_back(order.back());
  }
  const bool moves = !std::ranges::is_sorted(wide);
  const Value value = moves ? transpose(stored, order) : stored;
  const Sizes own = freshet::dims(value);
  Sizes sizes;
  for (int i = 0; const int axis : wanted) {
    sizes.push_back(axis < added ? Size(1) : own[moves ? i : order[i]]);
    if (axis >= added) ++i;
  }
  while (added > 0 && !sizes.empty() && is_number(sizes[0], 1)) sizes.erase(sizes.begin());
  return same_sizes(sizes, own) ? value : reshape(value, sizes);
}

Term Term::without(const Value& value, const std::vector<int>& places) const {
  Layout rest;
  for (int i = 0; i < rank(); ++i) {
    if (std::ranges::count(places, i) > 0) continue;
    rest.push_back(layout[i] - static_cast<int>(std::ranges::count_if(
                                   places, [&](int gone) { return layout[gone] < layout[i]; })));
  }
  return {value, rest};
}

Term Term::transposed(const std::vector<int>& order) const {
  require(std::ranges::is_permutation(order, layout), "the order must name each axis of {} once",
          shape());
  Layout moved = layout;
  for (int& axis : moved) axis = position_in(order, axis);
  return {stored, moved};
}

Term Term::reshaped(Sizes sizes) const {
  const Sizes own = dims();
  close_open_size(own, sizes);
  const std::optional<Layout> kept = layout_after(own, layout, sizes);
  if (!kept) return reshape(plain(), sizes);
  Sizes moved;
  for (const int axis : *kept) moved.push_back(sizes[axis]);
  return {reshape(stored, moved), *kept};
}

Layout common_layout(const Terms& terms) {
  // The most axes; then the most that are wider than 1; then a layout that some op has asked for.
  const auto claim = [](const Term& term) {
    return std::tuple(term.rank(), -std::ranges::count(term.stored.shape(), 1),
                      !std::ranges::is_sorted(term.layout));
  };
  require(!terms.empty(), "it needs an input");
  return std::ranges::max_element(terms, {}, claim)->layout;
}

}  // namespace freshet::internal::onnx
