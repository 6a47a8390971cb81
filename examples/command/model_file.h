// A model that the command has opened: an ONNX file or a saved graph.
#pragma once

#include <freshet/freshet.h>
#include <freshet/onnx.h>

namespace examples {

using Tensors = freshet::Named<freshet::Tensor>;

class ModelFile {
 public:
  /// `sizes` are arguments such as "images=8,3,224,224".
  ModelFile(const std::string& path, const std::vector<std::string>& sizes);

  /// What the file says of its inputs.
  const std::vector<freshet::OnnxModel::Port>& inputs() const { return inputs_; }
  const std::optional<freshet::OnnxModel>& onnx() const { return onnx_; }
  /// From arguments such as "images=batch.npy", in the inputs' dtypes.
  Tensors read_inputs(const std::vector<std::string>& arguments) const;

  /// Builds it, once. An ONNX model is built for the shapes in `known`, and those that
  /// `is_constant` chooses are no longer inputs. `outputs` may replace its own.
  freshet::Interface build(const Tensors& known, bool (*is_constant)(const freshet::Tensor&),
                           const std::vector<std::string>& outputs = {});

  freshet::Graph graph;
  /// Those that were chosen for inputs.
  std::map<std::string, freshet::Shape> shapes;

 private:
  /// An error unless the input can take that shape.
  void require_fits(const std::string& name, const freshet::Shape& shape) const;
  const freshet::OnnxModel::Port& input(const std::string& name) const;

  std::optional<freshet::OnnxModel> onnx_;
  freshet::Interface saved_;
  std::vector<freshet::OnnxModel::Port> inputs_;
};

/// "f32[?, 3]".
std::string type_of(const freshet::Value& value);

}  // namespace examples
