// Groups the partial sums that are added up, so that many share one collective.
#pragma once

#include "distribute/mirror/analysis.h"

namespace freshet::internal {

/// The groups to add up right after each position of each frame.
using Buckets = std::map<std::pair<const Frame*, std::ptrdiff_t>, std::vector<Ports>>;

Buckets make_buckets(const Analysis& analysis, Symbols& symbols, std::size_t most_bytes);

/// Collectives add 16-bit floats as f32, and bools as bytes.
DType dtype_for_sums(DType dtype);

}  // namespace freshet::internal
