// Mixed precision.
#pragma once

#include <freshet/graph.h>

namespace freshet {

/// How training steps scale an f16 loss, so that small gradients do not vanish.
struct LossScaling {
  double initial = 32768;
  /// The scale halves when a step overflows, down to 1, and doubles after this many that do not.
  std::int64_t growth_interval = 2000;
  /// Skipping more steps than this in a row, or in all where no scale could help, is an error.
  std::int64_t most_skips = 30;
};

/// While the guard lives, layers, products and convolutions of f32 values compute in `dtype`, f16
/// or bf16. Variables stay f32, as do sums, means, softmaxes, logarithms, powers and losses. From
/// then on, wherever f32 meets 16 bits in the graph, they are cast to agree. f32 turns it off for
/// an inner scope. With f16, the graph's training steps scale their loss and skip on overflow.
ScopeGuard mixed_precision(Graph& graph, DType dtype, const LossScaling& scaling = {},
                           Site site = {});

}  // namespace freshet
