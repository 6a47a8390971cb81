// The IR as text.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

/// Of the nodes that are `shown`, by id. `symbols` are the sizes to write as n0, n1 and so on.
std::string ir_text(const GraphState& graph, const std::vector<bool>& shown,
                    const std::vector<std::int64_t>& symbols);
/// "%3", or "%3.1" for a node with several outputs.
std::string port_text(Port port);

}  // namespace freshet::internal
