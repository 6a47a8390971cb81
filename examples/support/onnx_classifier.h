// An image classifier in an ONNX file, with a new last layer.
#pragma once

#include <freshet/interface.h>
#include <freshet/nn.h>
#include <freshet/primitive.h>
#include <freshet/session.h>

namespace examples {

struct OnnxClassifier {
  /// `image_size` may be 0, for the file's own or else 224.
  static OnnxClassifier read(const std::string& path, std::int64_t image_size);

  /// The scope of the new layer.
  static constexpr const char* kHead = "new_head";

  /// [height, width, channels].
  freshet::Shape image;
  /// The file's own input, for any batch that it takes, and the names of that and of its output.
  freshet::Type input;
  std::string input_name;
  std::string output_name;
  bool channels_first;
  /// From a batch in the layout of `input` to the rows that its last layer was given.
  std::function<freshet::Value(const freshet::Value&, const freshet::nn::Training&)> features;
};

/// `export_onnx`; an error if Freshet was built without ONNX.
void write_onnx(freshet::Session& session, const std::string& path,
                const freshet::Interface& model);

/// Whether it ends in .onnx, in any case.
bool names_onnx_file(const std::string& path);

}  // namespace examples
