// What importing weights shares with checkpoints.
#pragma once

#include <freshet/checkpoint.h>

#include "runtime/session_state.h"

namespace freshet::internal {

/// The variables that outlast a run.
std::vector<Node*> lasting_variables(SessionState& session);

}  // namespace freshet::internal
