// Importing and exporting ONNX models. Link `freshet::onnx`.
#pragma once

#include <freshet/interface.h>
#include <freshet/nn.h>
#include <freshet/session.h>

namespace freshet {
namespace internal::onnx {
struct Model;
}
struct OnnxOptions;

/// An ONNX file that has been read. It can be imported any number of times.
class OnnxModel {
 public:
  template <std::convertible_to<std::string> Path>
  OnnxModel(const Path& path) {
    read(path);
  }

  struct Port {
    std::string name;
    /// `none` if Freshet has no such type, or the file does not give it.
    DType dtype;
    /// Nothing if the file gives no rank.
    std::optional<Shape> shape;
    /// As in "f32[batch, 3, 224, 224]".
    std::string text;
  };
  std::vector<Port> inputs() const;
  std::vector<Port> outputs() const;

  struct Node {
    std::string op;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
  };
  /// Those of the main graph, in order.
  std::vector<Node> nodes() const;
  /// Such as "ONNX opset 20, from pytorch".
  std::string origin() const;

 private:
  friend Interface import_onnx(Graph&, const OnnxModel&, const OnnxOptions&, Site);
  void read(const std::string& path);

  std::string path_;
  std::shared_ptr<const internal::onnx::Model> model_;
};

struct OnnxOptions {
  /// Values to apply the model to. The other inputs are made, as the file declares them.
  Named<Value> inputs{};
  /// The names of any of the model's values, in place of its outputs. Only what they need is built.
  std::vector<std::string> outputs{};
  /// What BatchNormalization and Dropout follow; by default, what the file says of each.
  std::optional<nn::Training> training{};
};

/// Builds the model under the current scope. Inputs and outputs keep ONNX's layouts.
Interface import_onnx(Graph& graph, const OnnxModel& model, const OnnxOptions& options = {},
                      Site site = {});

struct OnnxExportOptions {
  /// Inputs that become constants, such as a `training` flag.
  Feeds fixed{};
};

/// Writes what computes the interface's outputs from its inputs, with the session's weights.
void export_onnx(Session& session, const std::string& path, const Interface& interface,
                 const OnnxExportOptions& options = {});

}  // namespace freshet
