// How much each example counts, for losses and metrics.
#pragma once

#include <optional>

#include "ops/defs/internal.h"

namespace freshet::internal {

/// `weights`, checked, as that dtype and in the shape of `like`.
Value weights_for(const Value& like, const Value& weights, DType dtype, const Check& check);

struct Weighted {
  /// With 0 for those that are ignored.
  Value labels;
  /// One for each label; empty if all count alike.
  Value weights;
};
Weighted weighted(const Value& labels, const Value& weights, std::optional<std::int64_t> ignore,
                  DType dtype, const Check& check);

/// `sum(values * weights)`, without the values that have no weight.
Value weighted_sum(const Value& values, const Value& weights);

/// A part of a scalar: `factor` times `value`, which is a mean over `count` things of its batch.
struct Term {
  double factor;
  Value value;
  /// Empty if the graph does not show it.
  Value count;
};
/// What `scalar` is the sum of. Averaging each term over batches, by its count, gives what one
/// batch of all their examples would.
std::vector<Term> terms_of(const Value& scalar);

}  // namespace freshet::internal
