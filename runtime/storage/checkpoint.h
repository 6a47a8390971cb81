// What importing weights shares with checkpoints.
#pragma once

#include <freshet/checkpoint.h>

#include "runtime/session_state.h"

namespace freshet::internal {

/// The variables that outlast a run.
std::vector<Node*> lasting_variables(SessionState& session);
/// If `file` is a checkpoint, verifies it. It gives whether it is one.
bool verify_checkpoint(const std::string& path, const TensorFile& file);

}  // namespace freshet::internal
