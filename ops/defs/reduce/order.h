// Sorting and running sums along an axis, as every device's kernel takes them.
#pragma once

#include <freshet/primitive.h>

#include "core/tensor/numbers.h"

namespace freshet::internal {

/// Along the last axis. It gives the first `count` positions, or all.
struct Ranking {
  bool descending;
  std::optional<std::int64_t> count{};
  FRESHET_FIELDS(descending, count)
};

/// Whether `a`, at position `i`, comes before `b`, at `j`. No two elements tie.
template <class T>
FRESHET_HD bool ranks_before(bool descending, T a, std::int64_t i, T b, std::int64_t j) {
  if (a == b || (is_nan_number(a) && is_nan_number(b))) return i < j;
  return (a > b || is_nan_number(a)) == descending;
}

/// y[i] = factor[i] · y[i − 1] + term[i], from y[0] = term[0]. The inputs are the terms, and the
/// factors unless all are 1.
struct Recurrence {
  int axis;
  bool reverse = false;
  FRESHET_FIELDS(axis, reverse)
};

/// The lines of an array along which a recurrence runs.
struct Lines {
  explicit Lines(const Signature& s)
      : length(s.shape(0)[s.get<Recurrence>().axis]),
        inner(s.shape(0).axes(s.get<Recurrence>().axis + 1, s.shape(0).rank()).elements()),
        count(s.shape(0).elements() / length),
        reverse(s.get<Recurrence>().reverse),
        has_factors(s.inputs.size() > 1) {}

  /// The running value of floats is an f64, so that a long line loses nothing.
  template <class T>
  FRESHET_HD void run(std::int64_t line, const T* terms, const T* factors, T* out) const {
    using Total = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;
    Total total = 0;
    for (std::int64_t i = 0; i < length; ++i) {
      const std::int64_t at =
          (((line / inner * length) + (reverse ? length - 1 - i : i)) * inner) + (line % inner);
      if (has_factors && i > 0) total *= convert<Total>(factors[at]);
      total += convert<Total>(terms[at]);
      out[at] = convert<T>(total);
    }
  }

  std::int64_t length;
  std::int64_t inner;
  std::int64_t count;
  bool reverse;
  bool has_factors;
};

}  // namespace freshet::internal
