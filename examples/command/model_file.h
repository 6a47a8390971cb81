// A model that the command has opened: an ONNX file or a saved graph.
#pragma once

#include <freshet/freshet.h>
#include <freshet/onnx.h>

namespace examples {

using Tensors = freshet::Named<freshet::Tensor>;

class ModelFile {
 public:
  explicit ModelFile(const std::string& path);

  /// What the file says of its inputs.
  const std::vector<freshet::OnnxModel::Port>& inputs() const { return inputs_; }
  const std::optional<freshet::OnnxModel>& onnx() const { return onnx_; }
  /// From arguments such as "images=batch.npy", in the inputs' dtypes.
  Tensors read_inputs(const std::vector<std::string>& arguments) const;
  /// An error unless the input can take that shape.
  void require_fits(const std::string& name, const freshet::Shape& shape) const;

  /// Builds it, once. An ONNX model is built for the shapes in `known`, and those that
  /// `is_constant` chooses are no longer inputs. `outputs` may replace its own.
  freshet::Interface build(const Tensors& known, bool (*is_constant)(const freshet::Tensor&),
                           const std::vector<std::string>& outputs = {});

  freshet::Graph graph;

 private:
  const freshet::OnnxModel::Port& input(const std::string& name) const;

  std::optional<freshet::OnnxModel> onnx_;
  freshet::Interface saved_;
  std::vector<freshet::OnnxModel::Port> inputs_;
};

/// "NAME=VALUE" as its two parts.
std::pair<std::string, std::string> named(const std::string& argument);
/// "f32[?, 3]".
std::string type_of(const freshet::Value& value);

}  // namespace examples
