// Labelled images in IDX files, checked against each other.
#include "examples/support/image_data.h"

#include <fmt/format.h>
#include <freshet/data.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

namespace examples {

namespace fr = freshet;
namespace fs = std::filesystem;

namespace {

struct File {
  std::string path;
  fr::Tensor tensor;
};

void expect(bool condition, const File& file, const std::string& problem) {
  if (!condition) throw fr::Error(fmt::format("cannot use \"{}\": {}", file.path, problem));
}

File read_bytes(const fs::path& folder, const std::string& name, int rank, const char* what) {
  const fs::path zipped = folder / (name + ".gz");
  const fs::path path = fs::exists(folder / name) && !fs::exists(zipped) ? folder / name : zipped;
  if (folder == kFashionMnist && !fs::exists(path)) {
    throw fr::Error(
        fmt::format("cannot read \"{}\": no such file; install the package "
                    "dataset-fashion-mnist, or give a folder with --data",
                    path.string()));
  }
  File file{path.string(), fr::data::read_idx(path.string())};
  expect(
      file.tensor.dtype() == fr::u8 && file.tensor.shape().rank() == rank && file.tensor.size() > 0,
      file,
      fmt::format("it holds {}{}, not {}", to_string(file.tensor.dtype()),
                  to_string(file.tensor.shape()), what));
  return file;
}

std::pair<File, File> read_part(const fs::path& folder, const std::string& part) {
  const File images =
      read_bytes(folder, part + "-images-idx3-ubyte", 3, "u8 images of [count, height, width]");
  const File labels = read_bytes(folder, part + "-labels-idx1-ubyte", 1, "a list of u8 labels");
  expect(labels.tensor.size() == images.tensor.shape()[0], labels,
         fmt::format("it has {} labels, but \"{}\" has {} images", labels.tensor.size(),
                     images.path, images.tensor.shape()[0]));
  return {images, labels};
}

}  // namespace

ImageData read_image_data(const std::string& folder) {
  const auto [images, labels] = read_part(folder, "train");
  const auto [test_images, test_labels] = read_part(folder, "t10k");
  const fr::Shape size = images.tensor.shape().axes(1, 3);
  expect(test_images.tensor.shape().axes(1, 3) == size, test_images,
         fmt::format("its shape is {}, but the training images are {}",
                     to_string(test_images.tensor.shape()), to_string(size)));
  const int classes = std::ranges::max(labels.tensor.data<std::uint8_t>()) + 1;
  const int highest = std::ranges::max(test_labels.tensor.data<std::uint8_t>());
  expect(
      highest < classes, test_labels,
      fmt::format("it has the label {}, but the training labels end at {}", highest, classes - 1));

  std::int64_t sum = 0;
  std::int64_t squares = 0;
  for (const std::int64_t pixel : images.tensor.data<std::uint8_t>()) {
    sum += pixel;
    squares += pixel * pixel;
  }
  const auto count = static_cast<double>(images.tensor.size());
  const double mean = static_cast<double>(sum) / count;
  const double variance = (static_cast<double>(squares) / count) - (mean * mean);
  return {{images.tensor, labels.tensor},
          {test_images.tensor, test_labels.tensor},
          classes,
          mean,
          std::sqrt(std::max(variance, 1.0))};
}

}  // namespace examples
