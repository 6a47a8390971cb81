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
};

struct Window {
  std::int64_t batch;
  Slide rows;
  Slide columns;
  std::int64_t input_channels;
  std::int64_t output_channels;
  std::int64_t groups;

  Shape output() const { return {batch, rows.output, columns.output, output_channels}; }
};

struct Pool {
  Size2 window;
  PoolOptions options;
};

/// Both check their arguments.
Window convolution_window(const Shape& image, const Shape& filter, const ConvOptions& options);
Window pooling_window(const Shape& image, const Pool& pool);

}  // namespace freshet::internal
