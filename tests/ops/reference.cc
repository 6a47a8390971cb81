// Plain f64 definitions of the ops.
#include "tests/ops/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace reference {
namespace {

using Numbers = std::vector<double>;

Index slice(const Index& index, std::size_t first, std::size_t last) {
  return {index.begin() + first, index.begin() + last};
}

/// `index` with its entries from `first` to `last` replaced by `middle`.
Index splice(const Index& index, std::size_t first, std::size_t last, const Index& middle) {
  Index result = slice(index, 0, first);
  for (const std::int64_t entry : middle) result.push_back(entry);
  for (const std::int64_t entry : slice(index, last, index.size())) result.push_back(entry);
  return result;
}

Index broadcast(Index a, Index b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (std::size_t i = 1; i <= b.size(); ++i) {
    if (a[a.size() - i] == 1) a[a.size() - i] = b[b.size() - i];
  }
  return a;
}

Index source_of(const Index& at, const Array& indices, std::int64_t axis) {
  const std::size_t end = axis + indices.shape.size();
  return splice(at, axis, end, {std::llround(indices(slice(at, axis, end)))});
}

/// Calls `visit(image index, filter index, output index)` for each product of a convolution.
void for_each_product(const Index& image, const Index& filter, const Index& output,
                      const Geometry& g,
                      const std::function<void(const Index&, const Index&, const Index&)>& visit) {
  Index source(4);
  Index tap(4);
  for_each_index(output, [&](const Index& at) {
    for_each_index(slice(filter, 0, 3), [&](const Index& k) {
      source = {at[0], (at[1] * g.strides[0]) + (k[0] * g.dilations[0]) - g.padding_before[0],
                (at[2] * g.strides[1]) + (k[1] * g.dilations[1]) - g.padding_before[1],
                (at[3] / (filter[3] / g.groups) * filter[2]) + k[2]};
      tap = {k[0], k[1], k[2], at[3]};
      if (source[1] >= 0 && source[1] < image[1] && source[2] >= 0 && source[2] < image[2])
        visit(source, tap, at);
    });
  });
}

Array zeros(const Index& shape) {
  return tabulate(shape, [](const Index&) { return 0; });
}

}  // namespace

std::size_t Array::offset(const Index& index) const {
  std::size_t at = 0;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    at = (at * shape[i]) + (shape[i] == 1 ? 0 : index[index.size() - shape.size() + i]);
  }
  return at;
}

void for_each_index(const Index& shape, const std::function<void(const Index&)>& visit) {
  if (std::ranges::count(shape, 0) > 0) return;
  Index index(shape.size());
  for (std::int64_t axis = 0; axis >= 0;) {
    visit(index);
    for (axis = std::ssize(shape) - 1; axis >= 0 && ++index[axis] == shape[axis]; --axis)
      index[axis] = 0;
  }
}

Array tabulate(const Index& shape, const std::function<double(const Index&)>& element) {
  Array result{shape, {}};
  for_each_index(shape, [&](const Index& index) { result.data.push_back(element(index)); });
  return result;
}

double dot(const Array& a, const Array& b) {
  return std::inner_product(a.data.begin(), a.data.end(), b.data.begin(), 0.0);
}
double total(const Numbers& values) { return std::accumulate(values.begin(), values.end(), 0.0); }
double average(const Numbers& values) { return total(values) / static_cast<double>(values.size()); }

Array map(const Arrays& inputs, const std::function<double(const double*)>& function) {
  Index shape;
  for (const Array& input : inputs) shape = broadcast(shape, input.shape);
  Numbers elements(inputs.size());
  return tabulate(shape, [&](const Index& index) {
    for (std::size_t i = 0; i < inputs.size(); ++i) elements[i] = inputs[i](index);
    return function(elements.data());
  });
}

Array reduce(const Array& x, const Index& axes, bool keep,
             const std::function<double(const Numbers&)>& function) {
  Index kept = x.shape;
  Index dropped;
  for (std::int64_t axis = 0; axis < std::ssize(kept); ++axis) {
    if (std::ranges::count(axes, axis) > 0) {
      kept[axis] = 1;
    } else {
      dropped.push_back(kept[axis]);
    }
  }
  Array result = zeros(kept);
  std::vector<Numbers> groups(result.data.size());
  for_each_index(x.shape,
                 [&](const Index& index) { groups[result.offset(index)].push_back(x(index)); });
  std::ranges::transform(groups, result.data.begin(), function);
  return {keep ? kept : dropped, result.data};
}

Array log_softmax(const Array& x, std::int64_t axis) {
  const Array sums =
      reduce(map({x}, [](const double* v) { return std::exp(v[0]); }), {axis}, true, total);
  return map({x, sums}, [](const double* v) { return v[0] - std::log(v[1]); });
}

Array permute(const Array& x, const Index& order) {
  Index shape;
  for (const std::int64_t axis : order) shape.push_back(x.shape[axis]);
  return tabulate(shape, [&](const Index& index) {
    Index source(order.size());
    for (std::size_t i = 0; i < order.size(); ++i) source[order[i]] = index[i];
    return x(source);
  });
}

Array concat(const Arrays& parts, std::int64_t axis) {
  Index shape = parts[0].shape;
  for (std::size_t i = 1; i < parts.size(); ++i) shape[axis] += parts[i].shape[axis];
  return tabulate(shape, [&](Index index) {
    const Array* part = parts.data();
    for (; index[axis] >= part->shape[axis]; ++part) index[axis] -= part->shape[axis];
    return (*part)(index);
  });
}

Array gather(const Array& x, const Array& indices, std::int64_t axis) {
  return tabulate(splice(x.shape, axis, axis + 1, indices.shape),
                  [&](const Index& at) { return x(source_of(at, indices, axis)); });
}

Array scatter(const Array& x, const Array& indices, const Array& updates, std::int64_t axis,
              bool adds) {
  Array result = x;
  for_each_index(splice(x.shape, axis, axis + 1, indices.shape), [&](const Index& at) {
    double& target = result.data[result.offset(source_of(at, indices, axis))];
    target = (adds ? target : 0) + updates(at);
  });
  return result;
}

Array matmul(const Array& a, const Array& b) {
  Index shape =
      broadcast(slice(a.shape, 0, a.shape.size() - 2), slice(b.shape, 0, b.shape.size() - 2));
  shape.push_back(a.shape[a.shape.size() - 2]);
  shape.push_back(b.shape.back());
  return tabulate(shape, [&](const Index& at) {
    Index in_a = at;
    Index in_b = at;
    double sum = 0;
    for (std::int64_t k = 0; k < a.shape.back(); ++k) {
      in_a.back() = in_b[at.size() - 2] = k;
      sum += a(in_a) * b(in_b);
    }
    return sum;
  });
}

Array conv2d(const Array& x, const Array& filter, const Geometry& geometry) {
  Array y = zeros({x.shape[0], geometry.output[0], geometry.output[1], filter.shape[3]});
  for_each_product(x.shape, filter.shape, y.shape, geometry,
                   [&](const Index& source, const Index& tap, const Index& at) {
                     y.data[y.offset(at)] += x(source) * filter(tap);
                   });
  return y;
}

Array conv2d_transpose(const Array& x, const Array& filter, const Geometry& geometry) {
  Array y = zeros(
      {x.shape[0], geometry.output[0], geometry.output[1], filter.shape[2] * geometry.groups});
  for_each_product(y.shape, filter.shape, x.shape, geometry,
                   [&](const Index& target, const Index& tap, const Index& at) {
                     y.data[y.offset(target)] += x(at) * filter(tap);
                   });
  return y;
}

Array pool(const Array& x, const Index& window, const Geometry& geometry,
           const std::function<double(const Numbers&)>& function) {
  Array y = zeros({x.shape[0], geometry.output[0], geometry.output[1], x.shape[3]});
  std::vector<Numbers> windows(y.data.size());
  Geometry by_channel = geometry;
  by_channel.groups = x.shape[3];
  for_each_product(x.shape, {window[0], window[1], 1, x.shape[3]}, y.shape, by_channel,
                   [&](const Index& source, const Index&, const Index& at) {
                     windows[y.offset(at)].push_back(x(source));
                   });
  std::ranges::transform(windows, y.data.begin(), function);
  return y;
}

Array batch_norm(const Array& x, const Array& gamma, const Array& beta, double epsilon) {
  Index axes(x.shape.size() - 1);
  std::iota(axes.begin(), axes.end(), 0);
  const Array mean = reduce(x, axes, false, average);
  const Array variance =
      reduce(map({x, mean}, [](const double* v) { return std::pow(v[0] - v[1], 2); }), axes, false,
             average);
  return map({x, mean, variance, gamma, beta}, [&](const double* v) {
    return ((v[0] - v[1]) / std::sqrt(v[2] + epsilon) * v[3]) + v[4];
  });
}

Array gradient(const Function& function, Arrays inputs, std::size_t input, const Array& upstream,
               double step) {
  Array result = inputs[input];
  for (std::size_t i = 0; i < result.data.size(); ++i) {
    const double middle = inputs[input].data[i];
    Arrays sides;
    for (const double shift : {step, -step}) {
      inputs[input].data[i] = middle + shift;
      sides.push_back(function(inputs));
    }
    inputs[input].data[i] = middle;
    result.data[i] =
        dot(map(sides, [](const double* v) { return v[0] - v[1]; }), upstream) / (2 * step);
  }
  return result;
}

}  // namespace reference
