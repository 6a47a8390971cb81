// The op table: sorting, running sums, and taking elements along an axis.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/ops/op_table.h"

namespace op_table {
namespace {

using Numbers = std::vector<double>;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// `function` of each line along an axis, of which the first `count` are kept.
ref::Array by_lines(const ref::Array& x, int axis, std::int64_t count,
                    const std::function<Numbers(Numbers)>& function) {
  ref::Index shape = x.shape;
  shape[axis] = count;
  return ref::tabulate(shape, [&](At at) {
    Numbers line;
    ref::Index from = at;
    for (from[axis] = 0; from[axis] < x.shape[axis]; ++from[axis]) line.push_back(x(from));
    return function(line)[at[axis]];
  });
}

Numbers ranking(const Numbers& line, double sign) {
  Numbers order(line.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](double i) { return sign * line[std::llround(i)]; });
  return order;
}

void add_line_rows(Table& t, const Input& input, int axis) {
  const std::int64_t size = input.shape[axis];
  const auto add = [&](const char* name, const Build& build, std::int64_t count,
                       const std::function<Numbers(Numbers)>& function) {
    t.add(name + std::to_string(size), {input}, build,
          [=](Ref x) { return by_lines(x[0], axis, count, function); });
  };
  add(
      "argsort", [axis](In x) { return fr::argsort(x[0], axis); }, size,
      [](const Numbers& v) { return ranking(v, 1); });
  add(
      "sort", [axis](In x) { return fr::sort(x[0], axis, fr::Order::descending); }, size,
      [](Numbers v) {
        std::ranges::sort(v, std::greater());
        return v;
      });
  add(
      "cumsum", [axis](In x) { return fr::cumsum(x[0], axis); }, size,
      [](Numbers v) {
        std::partial_sum(v.begin(), v.end(), v.begin());
        return v;
      });
  if (size < 10) {
    add(
        "cumprod", [axis](In x) { return fr::cumprod(x[0], axis); }, size,
        [](Numbers v) {
          std::partial_sum(v.begin(), v.end(), v.begin(), std::multiplies());
          return v;
        });
  }
  if (size < 2) return;
  add(
      "top_k", [axis](In x) { return fr::top_k(x[0], 2, axis).indices; }, 2,
      [](const Numbers& v) { return ranking(v, -1); });
}

}  // namespace

void add_order_rows(Table& t) {
  add_line_rows(t, real({3, 19}), 1);
  add_line_rows(t, real({2, 5, 3}), 1);
  add_line_rows(t, real({7, 2}), 0);
  add_line_rows(t, real({2, 0}), 1);
  add_line_rows(t, integer({2, 70}, -3, 3), 1);
  add_line_rows(t, integer({2, 6}, -3, 3, fr::i8), 1);
  t.add(
      "top_k_values", {real({3, 6})}, [](In x) { return fr::top_k(x[0], 1).values; },
      [](Ref x) {
        return ref::reduce(x[0], {1}, true, [](const Numbers& v) { return std::ranges::max(v); });
      });
  t.add(
      "argsort_of_nan", {exactly({kNan, 2, kNan, 1})}, [](In x) { return fr::argsort(x[0]); },
      [](Ref) { return ref::Array{{4}, {3, 1, 0, 2}}; });
  t.add(
      "gradient_of_prod_at_zero", {exactly({2, 0, 3})},
      [](In x) { return fr::gradients(fr::prod(x[0]), {x[0]})[0]; },
      [](Ref) { return ref::Array{{3}, {0, 6, 0}}; });
  t.reject(
      "top_k_of_too_few", {real({2, 3})}, [](In x) { return fr::top_k(x[0], 4).values; },
      "the 4 largest of 3");

  const Build take = [](In x) { return fr::take_along_axis(x[0], x[1], 1); };
  t.add("take_along_axis", {real({3, 4, 2}), integer({3, 5, 2}, 0, 4)}, take, [](Ref x) {
    return ref::tabulate(x[1].shape,
                         [&](At at) { return x[0]({at[0], std::llround(x[1](at)), at[2]}); });
  });
  t.reject("take_outside", {real({2, 3}), integer({2, 1}, 3, 4)}, take, "is outside [0, 3)");
  t.reject("take_other_lines", {real({2, 3}), integer({3, 1}, 0, 2)}, take,
           "differ along another axis");
  t.add(
      "from_end", {real({4}), integer({9}, -4, 4, fr::i8)},
      [](In x) { return fr::gather(x[0], fr::from_end(x[1], fr::dim(x[0], 0))); },
      [](Ref x) {
        return ref::tabulate({9}, [&](At at) { return x[0]({(std::llround(x[1](at)) + 4) % 4}); });
      });
  t.reject(
      "negative_byte_index", {real({300}), integer({1}, -2, -1, fr::i8)},
      [](In x) { return fr::gather(x[0], x[1]); }, "index -2");
}

}  // namespace op_table
