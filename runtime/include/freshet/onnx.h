// Importing and exporting ONNX models. Link `freshet::onnx`.
#pragma once

#include <freshet/interface.h>
#include <freshet/nn.h>
#include <freshet/session.h>

namespace freshet {

struct OnnxExportOptions {
  /// Inputs that become constants, such as a `training` flag.
  Feeds fixed{};
};

/// Writes what computes the interface's outputs from its inputs, with the session's weights.
void export_onnx(Session& session, const std::string& path, const Interface& interface,
                 const OnnxExportOptions& options = {});

}  // namespace freshet
