// From a graph to the contents of its file.
#pragma once

#include <freshet/checkpoint.h>
#include <freshet/interface.h>

#include "core/ir/ir.h"
#include "core/ir/registry.h"

namespace freshet::internal {

/// Values that take the place of variables' initializers.
using StartingValues = std::map<const Node*, Tensor>;

/// Adds the text and the constants to `file`; a constant that equals one of its tensors is not
/// added again. It gives the user's ops that the text names. The caller holds the graph's mutex.
Records write_graph(const GraphState& graph, const Interface& interface,
                    const StartingValues& values, bool resumes, TensorFile& file);

}  // namespace freshet::internal
