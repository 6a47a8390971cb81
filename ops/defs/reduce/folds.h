// A reduction as stages that each fold the rows of an array, on any device.
#pragma once

#include <freshet/attributes.h>
#include <freshet/shape.h>

#include <limits>
#include <vector>

namespace freshet::internal {

enum class Fold : std::uint8_t { sum, max, min };
constexpr std::string_view names_of(Fold /*any*/) { return "sum max min"; }

struct Softmax {
  bool logarithm;
  FRESHET_FIELDS(logarithm)
};

struct RowNorm {
  double epsilon;
  bool centers;
  FRESHET_FIELDS(epsilon, centers)
};

/// What folding nothing gives.
template <class T>
constexpr T identity_of(Fold fold) {
  using Limits = std::numeric_limits<T>;
  if (fold == Fold::sum) return 0;
  if constexpr (Limits::has_infinity) {
    return fold == Fold::max ? -Limits::infinity() : Limits::infinity();
  } else {
    return fold == Fold::max ? Limits::lowest() : Limits::max();
  }
}

/// An array seen as [outer, rows, columns], whose rows are to be folded.
struct Stage {
  std::int64_t outer;
  std::int64_t rows;
  std::int64_t columns;
};

/// Folds the axes along which `result` would be broadcast to `input`: one stage for each run of
/// adjacent ones, outermost first.
std::vector<Stage> stages_for(const Shape& input, const Shape& result);

}  // namespace freshet::internal
