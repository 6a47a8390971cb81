// Finds a classifier's last layer, and imports what comes before it.
#include "examples/support/onnx_classifier.h"

#include <fmt/format.h>
#include <freshet/math.h>
#include <freshet/onnx.h>
#include <strings.h>

#include <algorithm>
#include <filesystem>
#include <set>

namespace examples {

namespace fr = freshet;

bool names_onnx_file(const std::string& path) {
  return strcasecmp(std::filesystem::path(path).extension().c_str(), ".onnx") == 0;
}

#ifdef FRESHET_WITH_ONNX
namespace {

using Node = fr::OnnxModel::Node;

/// The input of the last product that the first output comes from.
std::string features_in(const fr::OnnxModel& model) {
  const std::vector<Node> nodes = model.nodes();
  std::set<std::string> from_images{model.inputs()[0].name};
  std::map<std::string, const Node*> makers;
  for (const Node& node : nodes) {
    const auto is_from_images = [&](const std::string& name) { return from_images.contains(name); };
    if (node.op == "Shape" || std::ranges::none_of(node.inputs, is_from_images)) continue;
    for (const std::string& name : node.outputs) {
      if (from_images.insert(name).second) makers[name] = &node;
    }
  }
  const std::set<std::string> products{"Gemm", "MatMul", "Conv"};
  // These often hold the size of the batch that the model was exported with.
  const std::set<std::string> views{"Reshape", "Flatten", "Squeeze", "Identity", "Dropout"};
  bool is_past_head = false;
  for (std::string name = model.outputs().at(0).name; makers.contains(name);) {
    const Node& node = *makers.extract(name).mapped();
    if (is_past_head && !views.contains(node.op)) return name;
    is_past_head = is_past_head || products.contains(node.op);
    name = *std::ranges::find_if(node.inputs,
                                 [&](const auto& input) { return from_images.contains(input); });
  }
  throw fr::Error(
      "its output does not come from a last Gemm, MatMul or Conv with layers before it");
}

struct Backbone {
  fr::Value rows(const fr::Value& images, const fr::nn::Training& training) const {
    const fr::Value x =
        fr::import_onnx(images.graph(), model, {{{input, images}}, {features}, training})
            .outputs[0]
            .second;
    // A convolution as the last layer is followed by a mean, and the two can change places.
    return pools ? fr::mean(x, {2, 3}) : fr::flatten(x);
  }

  /// What it gives for a batch of that shape.
  fr::Shape trial(const fr::Type& images) const {
    fr::Graph g;
    return rows(g.input(input, images.dtype, images.shape), false).shape();
  }

  bool takes_other_batches(const fr::Type& images) const {
    const std::int64_t other = (6 * images.shape[0]) + 1;
    try {
      return trial({images.dtype, images.shape.with(0, other)}) == trial(images).with(0, other);
    } catch (const fr::Error&) {
      return false;
    }
  }

  /// A model that takes one size of batch gets pieces of that size, and keeps its statistics.
  fr::Value in_pieces(const fr::Value& images, const fr::Shape& piece) const {
    const fr::Value count = fr::dim(images, 0, fr::i64);
    const fr::Value filled =
        fr::pad(images, {{0, (piece[0] - (count % piece[0])) % piece[0]}, {0, 0}, {0, 0}, {0, 0}});
    const fr::Value all =
        fr::map_fn([&](const fr::Value& some) { return rows(some, false); },
                   fr::reshape(filled, {-1, piece[0], piece[1], piece[2], piece[3]}));
    return fr::slice_at(fr::reshape(all, {-1, fr::dim(all, 2)}), 0, 0, count);
  }

  fr::OnnxModel model;
  std::string input;
  std::string features;
  bool pools;
};

OnnxClassifier classifier_of(const fr::OnnxModel& model, std::int64_t image_size) {
  const std::vector<fr::OnnxModel::Port> inputs = model.inputs();
  if (inputs.size() != 1 || !inputs[0].shape || inputs[0].shape->rank() != 4 ||
      model.outputs().empty())
    throw fr::Error("it must have one input, a batch of images");
  const fr::Shape declared = *inputs[0].shape;
  const auto is_colour = [](std::int64_t size) { return size == 1 || size == 3; };
  const bool channels_first = is_colour(declared[1]) || !is_colour(declared[3]);
  const std::int64_t wanted = image_size > 0 ? image_size : 224;
  const auto side = [&](int axis) {
    const std::int64_t own = declared[channels_first ? axis + 1 : axis];
    if (own > 0 && image_size > 0 && own != image_size)
      throw fr::Error(fmt::format("its input is {}, so leave --image-size out", inputs[0].text));
    return own > 0 ? own : wanted;
  };
  const std::int64_t channels = declared[channels_first ? 1 : 3];
  const fr::Shape image{side(1), side(2), channels < 0 ? 3 : channels};
  if (!is_colour(image[2]))
    throw fr::Error(fmt::format("its input, {}, is not of grey or colour images", inputs[0].text));
  const fr::Shape piece = channels_first
                              ? fr::Shape{std::abs(declared[0]), image[2], image[0], image[1]}
                              : fr::Shape{std::abs(declared[0]), image[0], image[1], image[2]};
  Backbone backbone{model, inputs[0].name, features_in(model), false};
  backbone.pools = std::ranges::any_of(model.nodes(), [&](const Node& node) {
    return node.op == "Conv" && !node.inputs.empty() && node.inputs[0] == backbone.features;
  });
  const fr::Shape rows = backbone.trial({inputs[0].dtype, piece});
  if (!rows.known() || rows[0] != piece[0] || piece[0] == 0)
    throw fr::Error(
        fmt::format("its last layer is given {}, and not a row for each image", to_string(rows)));
  const bool is_free = declared[0] < 0 || backbone.takes_other_batches({inputs[0].dtype, piece});
  const auto features = [=](const fr::Value& images, const fr::nn::Training& training) {
    const fr::Value all = is_free || images.shape() == piece ? backbone.rows(images, training)
                                                             : backbone.in_pieces(images, piece);
    return fr::reshape(fr::cast(all, fr::f32), {fr::dim(images, 0), rows[1]});
  };
  return {image,          {inputs[0].dtype, piece.with(0, is_free ? -1 : piece[0])},
          inputs[0].name, model.outputs()[0].name,
          channels_first, features};
}

}  // namespace

OnnxClassifier OnnxClassifier::read(const std::string& path, std::int64_t image_size) {
  const fr::OnnxModel model(path);
  try {
    return classifier_of(model, image_size);
  } catch (const fr::Error& error) {
    throw fr::Error(fmt::format("cannot fine-tune \"{}\": {}", path, error.what()));
  }
}

void write_onnx(fr::Session& session, const std::string& path, const fr::Interface& model) {
  fr::export_onnx(session, path, model);
}
#else
constexpr const char* kNoOnnx =
    "this Freshet was built without ONNX; install libonnx-dev and libprotobuf-dev";
OnnxClassifier OnnxClassifier::read(const std::string& /*path*/, std::int64_t /*image_size*/) {
  throw fr::Error(kNoOnnx);
}
void write_onnx(fr::Session& /*session*/, const std::string& /*path*/,
                const fr::Interface& /*model*/) {
  throw fr::Error(kNoOnnx);
}
#endif

}  // namespace examples
