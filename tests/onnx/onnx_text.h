// ONNX models written in ONNX's own text syntax.
#pragma once

#include <freshet/onnx.h>

#include "tests/support.h"

namespace onnx {
class ModelProto;
}

/// A file in a folder of its own. An initializer whose values are `{}` gets `noise` of its shape,
/// with its position for a seed.
struct OnnxFile {
  explicit OnnxFile(const std::string& text, int opset = 18,
                    const std::function<void(onnx::ModelProto&)>& change = {});

  TemporaryFolder folder;
  std::string path;
};

/// A file, imported into a graph of its own.
struct Imported {
  explicit Imported(const OnnxFile& file, const fr::OnnxOptions& options = {})
      : model(fr::import_onnx(graph, file.path, options)), session(graph) {}

  /// The inputs are in the model's order.
  std::vector<fr::Tensor> run(std::vector<fr::Tensor> inputs);
  /// How often running it calls that op.
  std::int64_t calls(const std::string& op, std::vector<fr::Tensor> inputs);

  fr::Graph graph;
  fr::Interface model;
  fr::Session session;
};
