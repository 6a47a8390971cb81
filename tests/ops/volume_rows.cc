// The op table: sequences, volumes, and the other ways to pool and resize.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/ops/op_table.h"

namespace op_table {
namespace {

using Numbers = std::vector<double>;

double largest(const Numbers& v) { return std::ranges::max(v); }

/// Along each spatial axis; worked out by hand.
struct Slides {
  ref::Index output;
  ref::Index strides;
  ref::Index before;
  ref::Index dilations{1, 1, 1};
  std::int64_t groups = 1;
};

/// Calls `visit(tap, position)` for the part of the window of output `at` that lies in `x`.
void for_each_tap(const ref::Array& x, const ref::Index& window, const Slides& s, At at,
                  const std::function<void(At, ref::Index)>& visit) {
  ref::for_each_index(window, [&](At tap) {
    ref::Index from = at;
    for (std::size_t i = 0; i < tap.size(); ++i) {
      from[i + 1] = (at[i + 1] * s.strides[i]) + (tap[i] * s.dilations[i]) - s.before[i];
      if (from[i + 1] < 0 || from[i + 1] >= x.shape[i + 1]) return;
    }
    visit(tap, from);
  });
}

ref::Index shape_of(const ref::Array& x, const Slides& s, std::int64_t channels) {
  ref::Index shape = x.shape;
  std::ranges::copy(s.output, shape.begin() + 1);
  shape.back() = channels;
  return shape;
}

ref::Function convolved(const Slides& s) {
  return [s](Ref x) {
    const ref::Index& filter = x[1].shape;
    const std::int64_t inputs = filter[filter.size() - 2];
    return ref::tabulate(shape_of(x[0], s, filter.back()), [&](At at) {
      double total = 0;
      for_each_tap(x[0], {filter.begin(), filter.end() - 2}, s, at, [&](At tap, ref::Index from) {
        for (std::int64_t k = 0; k < inputs; ++k) {
          from.back() = (at.back() / (filter.back() / s.groups) * inputs) + k;
          ref::Index weight = tap;
          weight.push_back(k);
          weight.push_back(at.back());
          total += x[0](from) * x[1](weight);
        }
      });
      return total;
    });
  };
}

ref::Function pooled(const ref::Index& window, const Slides& s,
                     double (*function)(const Numbers&)) {
  return [=](Ref x) {
    return ref::tabulate(shape_of(x[0], s, x[0].shape.back()), [&](At at) {
      Numbers covered;
      for_each_tap(x[0], window, s, at, [&](At, At from) { covered.push_back(x[0](from)); });
      return function(covered);
    });
  };
}

void add_convolution_rows(Table& t) {
  t.add(
      "conv1d", {real({2, 9, 4}), real({3, 2, 4})},
      [](In x) { return fr::conv1d(x[0], x[1], {2, {2, 1}, 2, 2}); },
      convolved({{4}, {2}, {2}, {2}, 2}));
  const Build same = [](In x) { return fr::conv3d(x[0], x[1], {.strides = {2, 1, 2}}); };
  t.add("conv3d", {real({2, 4, 3, 3, 2}), real({3, 2, 3, 2, 2})}, same,
        convolved({{2, 3, 2}, {2, 1, 2}, {0, 0, 1}}));
  t.add(
      "conv3d_grouped", {real({2, 4, 2, 3, 4}), real({2, 1, 2, 2, 2})},
      [](In x) { return fr::conv3d(x[0], x[1], {1, {{1, 0, 0}, {0, 0, 1}}, {2, 1, 1}, 2}); },
      convolved({{3, 2, 3}, {1, 1, 1}, {1, 0, 0}, {2, 1, 1}, 2}));
  t.reject("conv3d_of_images", {real({2, 3, 3, 2}), real({1, 1, 1, 2, 2})}, same,
           "depth, height, width");
  t.reject(
      "conv3d_too_deep", {real({1, 2, 2, 2, 1}), real({3, 1, 1, 1, 1})},
      [](In x) { return fr::conv3d(x[0], x[1], {.padding = fr::Padding::valid}); },
      "does not fit in a depth of 2");
}

void add_pooling_rows(Table& t) {
  t.add(
      "max_pool1d", {real({2, 7, 3})},
      [](In x) { return fr::max_pool1d(x[0], 2, {.ceil_mode = true}); },
      pooled({2}, {{4}, {2}, {0}}, largest));
  t.add(
      "avg_pool1d", {real({2, 7, 3})}, [](In x) { return fr::avg_pool1d(x[0], 3, {2, 1}); },
      pooled({3}, {{4}, {2}, {1}}, ref::average));
  t.add(
      "max_pool3d", {real({2, 4, 3, 4, 2})}, [](In x) { return fr::max_pool3d(x[0], 2); },
      pooled({2, 2, 2}, {{2, 1, 2}, {2, 2, 2}, {0, 0, 0}}, largest));
  t.add(
      "avg_pool3d", {real({2, 3, 3, 4, 2})},
      [](In x) { return fr::avg_pool3d(x[0], {3, 1, 2}, {1, fr::Padding::same}); },
      pooled({3, 1, 2}, {{3, 3, 4}, {1, 1, 1}, {1, 0, 0}}, ref::average));
  // A fourth column of windows would start in the padding.
  t.add(
      "ceil_mode", {real({2, 6, 5, 2})},
      [](In x) {
        return fr::max_pool(x[0], {3, 2}, {.strides = 2, .padding = 1, .ceil_mode = true});
      },
      pooled({3, 2}, {{4, 3}, {2, 2}, {1, 1}}, largest));
  // The last window has one element, one of padding, and one that is past both.
  t.add(
      "ceil_mode_counts_only_padding", {exactly({3, 6, 9, 12})},
      [](In x) { return fr::avg_pool1d(fr::reshape(x[0], {1, 4, 1}), 3, {2, 1, true, true}); },
      [](Ref) { return ref::Array{{1, 3, 1}, {3, 9, 6}}; });
  for (const bool is_max : {false, true}) {
    t.add(
        "adaptive_pool", {real({2, 5, 4, 2})},
        [is_max](In x) {
          return (is_max ? fr::adaptive_max_pool : fr::adaptive_avg_pool)(x[0], {3, 2});
        },
        [is_max](Ref x) {
          const std::vector<ref::Index> rows{{0, 1}, {1, 2, 3}, {3, 4}};
          return ref::tabulate({2, 3, 2, 2}, [&](At at) {
            Numbers covered;
            for (const std::int64_t y : rows[at[1]]) {
              for (const std::int64_t i : {0, 1})
                covered.push_back(x[0]({at[0], y, (2 * at[2]) + i, at[3]}));
            }
            return is_max ? largest(covered) : ref::average(covered);
          });
        });
  }
  t.reject(
      "adaptive_sizes", {real({2, 5, 4, 2})}, [](In x) { return fr::adaptive_avg_pool(x[0], {3}); },
      "a size for each axis");
}

}  // namespace

void add_volume_rows(Table& t) {
  add_convolution_rows(t);
  add_pooling_rows(t);
  for (const Input& input : {real({2, 2, 5, 1}), integer({2, 2, 5, 1}, 0, 9, fr::u8)}) {
    t.add(
        "resize_nearest", {input},
        [](In x) { return fr::resize(x[0], {5, 3}, fr::Resampling::nearest); },
        [](Ref x) {
          return ref::gather(ref::gather(x[0], {{5}, {0, 0, 1, 1, 1}}, 1), {{3}, {0, 2, 4}}, 2);
        });
  }
}

}  // namespace op_table
