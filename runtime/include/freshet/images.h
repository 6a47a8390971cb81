// Photos: reading, resizing, and folders of them by class. An image is u8 [height, width,
// channels].
#pragma once

#include <freshet/data.h>

namespace freshet::data {

/// A JPEG or PNG file, whatever its name, as upright RGB. What is transparent is shown on white.
Tensor read_image(const std::string& path);

/// A part of an image, in pixels.
struct Box {
  double top;
  double left;
  double height;
  double width;
};

/// The image, or a part of it, at another size. It is bicubic, and averages where it shrinks.
Tensor resize_image(const Tensor& image, std::int64_t height, std::int64_t width,
                    std::optional<Box> part = {});
/// Left and right exchanged.
Tensor flip_image(const Tensor& image);

struct ImageOptions {
  std::int64_t height = 224;
  std::int64_t width = 224;
  /// Without `augment`, the middle is taken: this share of the largest part that has the new shape.
  double crop = 0.875;
  /// Whether to take a random part, of from `least_area` to all of the image, and flip half of
  /// them.
  bool augment = false;
  double least_area = 0.35;
  bool shuffle = false;
  std::uint64_t seed = 0;
  /// That decode a batch; 0 is one for each core.
  int threads = 0;
};

/// `read_image`, cropped and resized. `options.seed` picks the random part.
Tensor load_image(const std::string& path, const ImageOptions& options);

struct FolderOptions {
  /// Whether every file is decoded once, so that a bad one is refused now and not during an epoch.
  bool check = true;
};

/// Labelled image files.
struct ImageFolder {
  /// Each folder in `root` is a class, and holds its .jpg, .jpeg and .png files at any depth.
  /// Hidden and other files are passed over, images of other formats with a warning. With
  /// `classes`, which is for a validation folder, those give the labels.
  static ImageFolder scan(const std::string& root, const std::vector<std::string>& classes = {},
                          const FolderOptions& options = {});

  /// The files to train on, and `fraction` of each class, chosen by their names, to validate on.
  std::pair<ImageFolder, ImageFolder> split(double fraction) const;
  /// Images of [batch, height, width, 3] and i32 labels, decoded ahead and in parallel.
  Dataset batches(std::int64_t size, const ImageOptions& options = {}) const;

  /// In the order of their bytes; a label is a position here.
  std::vector<std::string> classes;
  std::vector<std::string> paths;
  std::vector<std::int32_t> labels;
};

}  // namespace freshet::data
