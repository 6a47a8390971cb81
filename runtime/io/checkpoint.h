// What folders of checkpoints, the Trainer and PyTorch's weights share with checkpoints.
#pragma once

#include <freshet/checkpoint.h>

#include "runtime/session/session_state.h"

namespace freshet::internal {

/// The variables that outlast a run.
std::vector<Node*> lasting_variables(SessionState& session);
/// Whether no training could go on from that value: a NaN, or an infinite weight or slot.
bool is_broken(const Node& variable, const Tensor& value);

/// What a checkpoint has besides variables and checksums.
TensorFile bare_checkpoint(const std::string& path, TensorFile extras, RandomState random);
/// A checkpoint's contents, without the checksums. Every process takes part, since some variables
/// must be added up. Errors name `path`.
TensorFile checkpoint_of(SessionState& session, const std::string& path, const TensorFile& extras);
void write_checkpoint(const std::string& path, TensorFile file);
TensorFile read_verified(const std::string& path);
/// `load_checkpoint`, for what `read_verified` gave.
TensorFile assign(SessionState& session, const std::string& path, TensorFile file);
/// The run that saved it in a folder, and those that that went on from.
std::vector<std::string> runs_of(const TensorFile& file);
/// Without the library's metadata, and a saved graph's text and constants.
TensorFile without_own_keys(TensorFile file);

}  // namespace freshet::internal
