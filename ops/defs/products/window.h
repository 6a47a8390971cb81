// The geometry of a window that slides over images, shared by convolution and pooling.
#pragma once

#include <freshet/spatial.h>

namespace freshet::internal {

/// One spatial axis. With an unknown input or window, the output and padding are unknown too.
struct Slide {
  std::int64_t input;
  std::int64_t window;
  std::int64_t stride;
  std::int64_t dilation;
  std::int64_t before;
  std::int64_t after;
  std::int64_t output;

  /// Of one window: its first position in the image, and how many it has there. No dilation.
  constexpr std::pair<std::int64_t, std::int64_t> covered(std::int64_t position) const {
    const std::int64_t start = (position * stride) - before;
    const std::int64_t first = start > 0 ? start : 0;
    return {first, (start + window < input ? start + window : input) - first};
  }
  /// How many positions it has with the padding.
  constexpr std::int64_t padded(std::int64_t position) const {
    const std::int64_t left = before + input + after - (position * stride);
    return window < left ? window : left;
  }
};

struct Window {
  std::int64_t batch;
  Slide rows;
  Slide columns;
  std::int64_t input_channels;
  std::int64_t output_channels;
  std::int64_t groups;

  Shape image() const { return {batch, rows.input, columns.input, input_channels}; }
  Shape output() const { return {batch, rows.output, columns.output, output_channels}; }
};

/// What a convolution computes: its output, or the gradient of its image or of its filter.
enum class ConvPass : std::uint8_t { forward, image, filter };

struct PoolPass {
  bool is_max;
  /// Whether it goes from the pooled shape back to the image's.
  bool spreads;
};

struct Pool {
  Size2 window;
  PoolOptions options;
  FRESHET_FIELDS(window, options)
};

/// Both check their arguments.
Window convolution_window(const Shape& image, const Shape& filter, const ConvOptions& options);
Window pooling_window(const Shape& image, const Pool& pool);

}  // namespace freshet::internal
