// Decoding image files.
#pragma once

#include <freshet/tensor.h>

#include <string>
#include <string_view>

namespace freshet::internal {

constexpr std::int64_t kMostPixels = 250'000'000;
constexpr std::int64_t kLongestSide = 1'000'000;

struct Decoded {
  /// RGB, as it is stored.
  Tensor pixels;
  /// The TIFF structure of its EXIF data, if it has any.
  std::string exif{};
};

/// Both throw an Error with the cause alone. A JPEG may come out smaller, which is faster, with
/// sides of at least `least_side` if that is above 0.
Decoded decode_jpeg(std::string_view bytes, std::int64_t least_side);
Decoded decode_png(std::string_view bytes);

/// `read_image`, with that `least_side`.
Tensor read_upright(const std::string& path, std::int64_t least_side);

void require_pixels(std::int64_t height, std::int64_t width);
/// Uninitialized.
Tensor new_image(std::int64_t height, std::int64_t width, std::int64_t channels);

}  // namespace freshet::internal
