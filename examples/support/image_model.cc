// One of the image networks, chosen by flags.
#include "examples/support/image_model.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace examples {

namespace fr = freshet;

namespace {

struct Network {
  Classifier* build;
  const char* head;
  std::int64_t smallest;
  /// What timm's weights were trained with.
  std::int64_t size;
  std::vector<float> mean{127.5};
  std::vector<float> deviation{127.5};
};

const Network& network_for(const std::string& name) {
  static const std::map<std::string, Network> networks{
      {"small", {inception_small, "logits", 1, 64}},
      {"v3", {inception_v3, "fc", kSmallestImage, 299}},
      {"v4", {inception_v4, "last_linear", kSmallestImage, 299}},
      {"resnet18", {resnet18, "fc", 1, 224, {123.675, 116.28, 103.53}, {58.395, 57.12, 57.375}}}};
  if (!networks.contains(name)) throw fr::Error(fmt::format("there is no model \"{}\"", name));
  return networks.at(name);
}

}  // namespace

std::vector<ExtraFlag> ImageModel::flags() {
  return {{"--model", "The network", &name, {"small", "v3", "v4", "resnet18"}},
          {"--image-size",
           fmt::format("What images are resized to, for v3 and v4 {} or more; by default the "
                       "network's own for photos and pretrained weights, else {}",
                       kSmallestImage, kSmallestImage),
           &image_size}};
}

void ImageModel::fit_to_photos(std::vector<std::string> class_names) {
  const Network& network = network_for(name);
  if (image_size == 0) image_size = network.size;
  if (image_size < network.smallest)
    throw fr::Error(
        fmt::format("--image-size must be at least {}, not {}", network.smallest, image_size));
  image = {image_size, image_size, 3};
  classes = std::move(class_names);
  mean = network.mean;
  deviation = network.deviation;
}

void ImageModel::fit_to(const ImageData& data, bool pretrained) {
  if (image_size == 0 && !pretrained) image_size = kSmallestImage;
  fit_to_photos(numbered(data.classes));
  image = data.train.images.shape().axes(1, 3);
  if (pretrained && name != "small") return;
  mean = {static_cast<float>(data.mean)};
  deviation = {static_cast<float>(data.deviation)};
}

std::vector<std::string> numbered(std::int64_t count) {
  std::vector<std::string> names;
  while (std::ssize(names) < count) names.push_back(std::to_string(names.size()));
  return names;
}

std::map<std::string, std::string> ImageModel::metadata() const {
  const nlohmann::json fields{{"name", name},
                              {"image_size", image_size},
                              {"image", std::vector(image.begin(), image.end())},
                              {"classes", classes},
                              {"mean", mean},
                              {"deviation", deviation}};
  return {{"image_model", fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)}};
}

ImageModel ImageModel::from(const std::map<std::string, std::string>& metadata) {
  if (!metadata.contains("image_model"))
    throw fr::Error("that checkpoint is not of an image model");
  const nlohmann::json fields = nlohmann::json::parse(metadata.at("image_model"));
  return {fields.at("name"),
          fields.at("image_size"),
          fields.at("image").get<std::vector<std::int64_t>>(),
          fields.at("classes"),
          fields.at("mean"),
          fields.at("deviation")};
}

std::string ImageModel::head() const { return network_for(name).head; }

fr::Value ImageModel::logits(const fr::Value& images, const fr::nn::Training& training,
                             double dropout) const {
  fr::Graph& g = images.graph();
  fr::Value x = fr::cast(images, fr::f32);
  if (image.rank() == 2) x = fr::expand_dims(x, -1);
  if (image.rank() == 2 && name != "small") {
    x = fr::resize(x, image_size);
    x = fr::concat({x, x, x}, -1);
  }
  return network_for(name).build((x - g.constant(mean)) / g.constant(deviation),
                                 std::ssize(classes), training, dropout);
}

fr::Tensor ImageModel::load(const std::string& path) const {
  if (image.rank() == 3) return fr::data::load_image(path, {.height = image[0], .width = image[1]});
  const fr::Tensor colour = fr::data::resize_image(fr::data::read_image(path), image[0], image[1]);
  fr::Tensor grey(fr::u8, image);
  const std::uint8_t* rgb = colour.data<std::uint8_t>().data();
  for (std::uint8_t& pixel : grey.mutable_data<std::uint8_t>()) {
    pixel =
        static_cast<std::uint8_t>(((299 * rgb[0]) + (587 * rgb[1]) + (114 * rgb[2]) + 500) / 1000);
    rgb += 3;
  }
  return grey;
}

}  // namespace examples
