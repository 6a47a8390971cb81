// Mixed precision.
#pragma once

#include <freshet/graph.h>

namespace freshet {

/// While the guard lives, layers, products and convolutions of f32 values compute in `dtype`, f16
/// or bf16. Variables stay f32, as do sums, means, softmaxes, logarithms, powers and losses. From
/// then on, wherever f32 meets 16 bits in the graph, they are cast to agree. f32 turns it off for
/// an inner scope. With f16, the graph's training steps scale their loss and skip on overflow.
ScopeGuard mixed_precision(Graph& graph, DType dtype, const LossScaling& scaling = {},
                           Site site = {});

}  // namespace freshet
