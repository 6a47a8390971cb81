// The order of a value's axes, which changes only when an operation needs another.
#include <algorithm>
#include <cstring>

#include "core/tensor/storage.h"
#include "ops/defs/internal.h"
#include "runtime/io/onnx/export/builder.h"

namespace freshet::internal::onnx::exporting {
namespace {

/// Axis i of the result is axis `order[i]` of `tensor`.
Tensor rearranged(const Tensor& tensor, const Layout& order) {
  const Shape& from = tensor.shape();
  const Shape shape = permuted({from.begin(), from.end()}, order);
  const Tensor result = uninitialized(tensor.dtype(), shape);
  const auto width = static_cast<std::int64_t>(size_of(tensor.dtype()));
  std::array<std::int64_t, Shape::kMaxRank> strides{};
  for (int i = 0; i < shape.rank(); ++i)
    strides.at(i) = from.axes(order[i] + 1, from.rank()).elements() * width;
  std::array<std::int64_t, Shape::kMaxRank> index{};
  const auto* source = raw<const std::byte>(tensor);
  auto* const end = raw<std::byte>(result) + (tensor.size() * width);
  for (auto* to = raw<std::byte>(result); to != end; to += width) {
    std::memcpy(to, source, width);
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      if (++index[axis] < shape[axis]) {
        source += strides[axis];
        break;
      }
      source -= strides[axis] * (std::exchange(index[axis], 0) - 1);
    }
  }
  return result;
}

}  // namespace

Layout plain_layout(int rank) { return axis_range(0, rank); }

Ints permuted(const Ints& sizes, const Layout& layout) {
  Ints result;
  for (const int axis : layout) result.push_back(sizes[axis]);
  return result;
}

Ints without_ones(Ints sizes) {
  std::erase(sizes, 1);
  return sizes;
}

Ints broadcast_sizes(Ints a, Ints b) {
  if (a.size() < b.size()) a.swap(b);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || b[i] == 1) continue;
    a[i] = a[i] == 1 ? b[i] : std::max({a[i], b[i], kUnknown});
  }
  return a;
}

std::int64_t Term::position(int axis) const {
  return std::ranges::find(layout, axis) - layout.begin();
}

Type Term::type() const {
  Ints known = sizes;
  std::ranges::replace_if(known, is_symbol, kUnknown);
  return {dtype, known};
}

Term Term::transposed(const std::vector<int>& order) const {
  Term result = *this;
  result.sizes = permuted(sizes, order);
  for (int axis = 0; axis < rank(); ++axis) result.layout[position(order[axis])] = axis;
  return result;
}

Term Term::without(int axis) const {
  Term rest{{}, dtype, sizes, layout};
  rest.sizes.erase(rest.sizes.begin() + axis);
  std::erase(rest.layout, axis);
  for (int& each : rest.layout) each -= each > axis ? 1 : 0;
  return rest;
}

Term constant_term(const Tensor& tensor, std::string variable) {
  const Shape& shape = tensor.shape();
  return {.dtype = tensor.dtype(),
          .sizes = {shape.begin(), shape.end()},
          .layout = plain_layout(shape.rank()),
          .tensor = tensor,
          .variable = std::move(variable)};
}

Name Builder::in(Term x, const Layout& layout) {
  const int added = static_cast<int>(layout.size()) - x.rank();
  x.sizes.insert(x.sizes.begin(), added, 1);
  for (int& axis : x.layout) axis += added;
  for (int axis = added - 1; axis >= 0; --axis) x.layout.insert(x.layout.begin(), axis);
  Layout order;
  Layout moving;
  for (const int axis : layout) {
    order.push_back(static_cast<int>(x.position(axis)));
    if (x.sizes[axis] != 1) moving.push_back(order.back());
  }
  const Ints now = permuted(x.sizes, x.layout);
  const Ints wanted = permuted(x.sizes, layout);
  const bool stays = std::ranges::is_sorted(moving);
  if (x.tensor) {
    auto& [given, name] =
        arranged_[{raw<void>(*x.tensor), x.variable, wanted, stays ? Layout() : order}];
    if (name.empty() || given.dtype() != x.tensor->dtype()) {
      given = *x.tensor;
      name = constant(stays ? given.reshaped(wanted) : rearranged(given.reshaped(now), order),
                      x.variable);
    }
    return cast(name, given.dtype(), stored(given.dtype()));
  }
  if (stays) return added == 0 && now == wanted ? x.name : reshape(x.name, wanted);
  return op("Transpose", {added > 0 ? reshape(x.name, now) : x.name},
            {{"perm", Ints(order.begin(), order.end())}});
}

Aligned Builder::align(const Terms& terms) {
  Aligned all;
  for (const Term& x : terms) all.sizes = broadcast_sizes(all.sizes, x.sizes);
  const auto leader = std::ranges::find_if(terms, [&](const Term& x) {
    return x.sizes.size() == all.sizes.size() && !x.tensor && !std::ranges::is_sorted(x.layout);
  });
  all.layout =
      leader != terms.end() ? leader->layout : plain_layout(static_cast<int>(all.sizes.size()));
  for (const Term& x : terms)
    all.names.push_back(leader == terms.end() || x.rank() == 0 ? plain(x) : in(x, all.layout));
  return all;
}

}  // namespace freshet::internal::onnx::exporting
