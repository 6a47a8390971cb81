// One image: reading it upright, resizing and flipping.
#include <freshet/images.h>

#include <algorithm>
#include <cmath>

#include "core/tensor/hash.h"
#include "core/tensor/storage.h"
#include "runtime/data/readers/decoders.h"
#include "runtime/data/readers/file.h"

namespace freshet {

using namespace internal;

void internal::require_pixels(std::int64_t height, std::int64_t width) {
  require(std::min(height, width) > 0 && std::max(height, width) <= kLongestSide &&
              height * width <= kMostPixels,
          "an image cannot be {} by {} pixels; the most is {} on a side, and {} in all", width,
          height, kLongestSide, kMostPixels);
}

Tensor internal::new_image(std::int64_t height, std::int64_t width, std::int64_t channels) {
  require_pixels(height, width);
  return uninitialized(u8, {height, width, channels});
}

namespace data {
namespace {

void require_image(const Tensor& image) {
  require(image.dtype() == u8 && image.shape().rank() == 3 && image.size() > 0,
          "an image is u8 [height, width, channels], not {}", Type{image.dtype(), image.shape()});
}

/// From 1 to 8, as EXIF numbers them; 1 is upright, and what anything unreadable counts as.
int orientation_in(std::string_view tiff) {
  constexpr std::int64_t kTag = 0x112;
  const auto number = [&](std::int64_t at, std::size_t size) -> std::int64_t {
    if (at + size > tiff.size()) return 0;
    return Stored{'u', size, tiff.starts_with("MM")}
        .decode(tiff.substr(at, size), {})
        .item<std::int64_t>();
  };
  const std::int64_t directory = number(4, 4);
  for (std::int64_t i = 0, count = number(directory, 2); i < count; ++i) {
    const std::int64_t entry = directory + 2 + (12 * i);
    if (number(entry, 2) != kTag) continue;
    const std::int64_t value = number(entry + 8, number(entry + 2, 2) == 4 ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Tensor upright(const Tensor& image, int orientation) {
  if (orientation == 1) return image;
  const std::int64_t height = image.shape()[0];
  const std::int64_t width = image.shape()[1];
  const std::int64_t channels = image.shape()[2];
  const bool swaps = orientation > 4;
  const bool from_right = orientation == 2 || orientation == 3 || orientation > 6;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Tensor result = new_image(swaps ? width : height, swaps ? height : width, channels);
  for (std::int64_t y = 0; y < height; ++y) {
    for (std::int64_t x = 0; x < width; ++x) {
      const std::int64_t from =
          ((from_bottom ? height - 1 - y : y) * width) + (from_right ? width - 1 - x : x);
      std::copy_n(raw<char>(image) + (from * channels), channels,
                  raw<char>(result) + ((swaps ? (x * height) + y : (y * width) + x) * channels));
    }
  }
  return result;
}

/// The pixels along one axis that a new pixel is made of.
struct Blend {
  std::int64_t first;
  std::vector<float> weights;
};

double cubic(double x) {
  return x < 1   ? (((1.5 * x) - 2.5) * x * x) + 1
         : x < 2 ? (((((-0.5 * x) + 2.5) * x) - 4) * x) + 2
                 : 0;
}

std::vector<Blend> blends(std::int64_t size, double start, double length, std::int64_t count) {
  const double step = length / static_cast<double>(count);
  const double reach = std::max(step, 1.0);
  std::vector<Blend> all(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const double centre = start + ((static_cast<double>(i) + 0.5) * step);
    Blend& blend = all[i];
    blend.first = std::max<std::int64_t>(std::llround(centre - (2 * reach)), 0);
    float total = 0;
    for (std::int64_t k = blend.first;
         k < std::min<std::int64_t>(std::llround(centre + (2 * reach)), size); ++k)
      total += blend.weights.emplace_back(
          cubic(std::abs(static_cast<double>(k) + 0.5 - centre) / reach));
    for (float& weight : blend.weights) weight /= total;
  }
  return all;
}

Box part_for(const Shape& shape, const ImageOptions& options) {
  const auto height = static_cast<double>(shape[0]);
  const auto width = static_cast<double>(shape[1]);
  const auto random = [&](int draw) {
    return options.augment ? std::ldexp(static_cast<double>(mix(options.seed, draw) >> 11U), -53)
                           : 0.5;
  };
  const double aspect = static_cast<double>(options.width) / static_cast<double>(options.height) *
                        std::pow(4.0 / 3, (2 * random(0)) - 1);
  const double share =
      options.augment ? std::sqrt(std::lerp(options.least_area, 1.0, random(1))) : options.crop;
  const double rows = share * std::min(height, width / aspect);
  const double columns = std::min(rows * aspect, width);
  return {(height - rows) * random(2), (width - columns) * random(3), rows, columns};
}

}  // namespace

Tensor read_image(const std::string& path) { return read_upright(path, 0); }

Tensor flip_image(const Tensor& image) {
  require_image(image);
  return upright(image, 2);
}

Tensor resize_image(const Tensor& image, std::int64_t height, std::int64_t width,
                    std::optional<Box> part) {
  require_image(image);
  const Shape& shape = image.shape();
  const std::int64_t channels = shape[2];
  const Box all{0, 0, static_cast<double>(shape[0]), static_cast<double>(shape[1])};
  const Box box = part.value_or(all);
  constexpr double kRounding = 1e-6;
  require(box.top >= 0 && box.left >= 0 && box.height > 0 && box.width > 0 &&
              box.top + box.height <= all.height + kRounding &&
              box.left + box.width <= all.width + kRounding,
          "a part of {} by {} pixels at left {} and top {} does not lie in the image {}", box.width,
          box.height, box.left, box.top, shape);
  Tensor result = new_image(height, width, channels);
  const std::vector<Blend> columns = blends(shape[1], box.left, box.width, width);
  std::vector<float> line(shape[1] * channels);
  auto* out = raw<std::uint8_t>(result);
  for (const Blend& row : blends(shape[0], box.top, box.height, height)) {
    std::ranges::fill(line, 0);
    const auto* in = raw<std::uint8_t>(image) + (row.first * line.size());
    for (const float weight : row.weights) {
      for (float& sum : line) sum += weight * static_cast<float>(*in++);
    }
    for (std::int64_t i = 0; i < width * channels; ++i) {
      const Blend& column = columns[i / channels];
      const float* next = &line[(column.first * channels) + (i % channels)];
      float sum = 0;
      for (std::size_t k = 0; k < column.weights.size(); ++k)
        sum += column.weights[k] * next[k * channels];
      *out++ = static_cast<std::uint8_t>(std::lround(std::clamp(sum, 0.0F, 255.0F)));
    }
  }
  return result;
}

Tensor load_image(const std::string& path, const ImageOptions& options) {
  require_pixels(options.height, options.width);
  require(
      options.crop > 0 && options.crop <= 1 && options.least_area > 0 && options.least_area <= 1,
      "the crop and the least area must be above 0 and at most 1, not {} and {}", options.crop,
      options.least_area);
  // Twice the pixels that are needed keep the decoder's own shrinking from showing.
  const double share = options.augment ? std::sqrt(options.least_area) : options.crop;
  const double side = 2 * static_cast<double>(std::max(options.height, options.width)) / share;
  const Tensor image = read_upright(path, std::llround(std::min<double>(side, kMostPixels)));
  const Tensor resized = reading(path, [&] {
    return resize_image(image, options.height, options.width, part_for(image.shape(), options));
  });
  return options.augment && mix(options.seed, 4) % 2 == 1 ? flip_image(resized) : resized;
}

}  // namespace data

Tensor internal::read_upright(const std::string& path, std::int64_t least_side) {
  return reading(path, [&] {
    const std::string start = InputFile(path).read(4);
    const bool is_jpeg = start.starts_with("\xff\xd8");
    require(!start.empty(), "it is empty");
    require(is_jpeg || start == "\x89PNG", "it is neither a JPEG nor a PNG image");
    const std::string bytes = InputFile(path).read_rest();
    const Decoded decoded = is_jpeg ? decode_jpeg(bytes, least_side) : decode_png(bytes);
    return data::upright(decoded.pixels, data::orientation_in(decoded.exif));
  });
}

}  // namespace freshet
