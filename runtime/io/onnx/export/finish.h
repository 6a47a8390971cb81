// From a graph under construction to one that can be written.
#pragma once

#include "runtime/io/onnx/export/builder.h"

namespace freshet::internal::onnx::exporting {

/// Drops what the outputs do not need, and gives why each refusal that is left was made.
std::vector<std::string> prune(Body& graph);

/// Gives each value a name of its own: the one in `given`, or else one like its variable's in
/// `weights`, or like its operation's.
void rename(Body& graph, std::map<Name, std::string> given,
            const std::map<Name, std::string>& weights);

}  // namespace freshet::internal::onnx::exporting
