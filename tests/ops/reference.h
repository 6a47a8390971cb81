// Plain f64 definitions of the ops, one element at a time. They use nothing of the library.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace reference {

using Index = std::vector<std::int64_t>;

struct Array {
  Index shape;
  std::vector<double> data;

  /// An index may be longer than the rank, and is 0 along an axis of size 1, as in broadcasting.
  std::size_t offset(const Index& index) const;
  double operator()(const Index& index) const { return data.at(offset(index)); }
};
using Arrays = std::vector<Array>;
using Function = std::function<Array(const Arrays&)>;

void for_each_index(const Index& shape, const std::function<void(const Index&)>& visit);
Array tabulate(const Index& shape, const std::function<double(const Index&)>& element);
double dot(const Array& a, const Array& b);

/// `function` of the inputs' elements, broadcast together.
Array map(const Arrays& inputs, const std::function<double(const double*)>& function);
/// `function` of the elements along `axes`, which are kept with size 1 or dropped.
Array reduce(const Array& x, const Index& axes, bool keep,
             const std::function<double(const std::vector<double>&)>& function);
double total(const std::vector<double>& values);
double average(const std::vector<double>& values);
Array log_softmax(const Array& x, std::int64_t axis);

Array permute(const Array& x, const Index& order);
Array concat(const Arrays& parts, std::int64_t axis);
Array gather(const Array& x, const Array& indices, std::int64_t axis);
Array scatter(const Array& x, const Array& indices, const Array& updates, std::int64_t axis,
              bool adds);
Array matmul(const Array& a, const Array& b);

/// Each is {rows, columns}.
struct Geometry {
  Index output;
  Index strides{1, 1};
  Index padding_before{0, 0};
  Index dilations{1, 1};
  std::int64_t groups = 1;
};
Array conv2d(const Array& x, const Array& filter, const Geometry& geometry);
Array conv2d_transpose(const Array& x, const Array& filter, const Geometry& geometry);
/// `function` of the part of each window that lies in the image.
Array pool(const Array& x, const Index& window, const Geometry& geometry,
           const std::function<double(const std::vector<double>&)>& function);
Array batch_norm(const Array& x, const Array& gamma, const Array& beta, double epsilon);

/// The gradient of `dot(function(inputs), upstream)` for an input in which `function` is piecewise
/// linear within `step`, so that central differences are exact.
Array gradient(const Function& function, Arrays inputs, std::size_t input, const Array& upstream,
               double step = 1);

}  // namespace reference
