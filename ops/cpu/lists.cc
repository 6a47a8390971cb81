// Kernels on lists. An item may itself be a list, or empty where a branch was not taken.
#include <algorithm>

#include "core/elements.h"
#include "core/storage.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {
namespace {

/// `leaf(a, b)` for each pair of tensors in two lists of one structure.
template <class Leaf>
Tensor zip(const Tensor& a, const Tensor& b, const Leaf& leaf) {
  const std::vector<Tensor>* items = list_items(a);
  if (items == nullptr) return leaf(a, b);
  std::vector<Tensor> results;
  results.reserve(items->size());
  for (const Tensor& item : *items)
    results.push_back(zip(item, list_items(b)->at(results.size()), leaf));
  return make_list(std::move(results));
}

}  // namespace

Kernel unstack(const Signature& s) {
  return [count = s.shape(0)[0], row = s.outputs[0].shape](const KernelContext& c) {
    std::vector<Tensor> rows;
    rows.reserve(count);
    for (std::int64_t i = 0; i < count; ++i)
      rows.push_back(view(c.input_tensor(0), row, i * row.elements()));
    c.output_tensor(0) = make_list(std::move(rows));
  };
}

Kernel stack(const Signature& s) {
  return [type = s.outputs[0]](const KernelContext& c) {
    const std::vector<Tensor>& rows = *list_items(c.input_tensor(0));
    Shape shape{std::ssize(rows)};
    for (int axis = 1; axis < type.shape.rank(); ++axis) {
      shape.push_back(rows.empty() ? std::max<std::int64_t>(type.shape[axis], 0)
                                   : rows[0].shape()[axis - 1]);
    }
    for (const Tensor& row : rows) {
      require(row.shape() == rows[0].shape(),
              "cannot stack a loop's outputs: one is {} and another {}", rows[0].shape(),
              row.shape());
    }
    c.output_tensor(0) = c.allocate(type.dtype, shape);
    c.parallel_for(shape[0], grain_for(shape.with(0, 1).elements()),
                   [&](std::int64_t first, std::int64_t last) {
                     for (std::int64_t i = first; i < last; ++i) {
                       std::ranges::copy(rows[i].bytes(),
                                         c.output<std::byte>(0) + (i * rows[i].bytes().size()));
                     }
                   });
  };
}

Kernel list_zeros(const Signature& /*s*/) {
  return [](const KernelContext& c) {
    c.output_tensor(0) =
        zip(c.input_tensor(0), c.input_tensor(0), [&](const Tensor& a, const Tensor&) {
          Tensor zeros = c.allocate(a.dtype(), a.shape());
          std::fill_n(raw<std::byte>(zeros), a.bytes().size(), std::byte{0});
          return zeros;
        });
  };
}

// Only higher-order gradients add lists, so this is plain rather than fast.
Kernel list_add(const Signature& /*s*/) {
  return [](const KernelContext& c) {
    c.output_tensor(0) =
        zip(c.input_tensor(0), c.input_tensor(1), [](const Tensor& a, const Tensor& b) {
          std::vector<double> sums = a.to_vector<double>();
          std::ranges::transform(sums, b.to_vector<double>(), sums.begin(), std::plus<>());
          return Tensor(sums, a.shape()).to(a.dtype());
        });
  };
}

}  // namespace freshet::internal::cpu
