// The geometry of sliding windows.
#include "ops/defs/products/window.h"

#include <algorithm>

#include "core/tensor/message.h"
#include "core/tensor/shapes.h"

namespace freshet::internal {
namespace {

// Keeps all the arithmetic here, and the libraries' 32-bit sizes, from overflowing.
constexpr std::int64_t kLimit = 1 << 24;

Slide slide(std::int64_t input, std::int64_t window, const ConvOptions& options,
            std::int64_t Size2::* axis, bool rounds_up) {
  const Padding& padding = options.padding;
  Slide s{input,
          window,
          options.strides.*axis,
          options.dilations.*axis,
          padding.before.*axis,
          padding.after.*axis,
          kUnknown};
  require(window != 0 && std::min(s.stride, s.dilation) > 0 && std::min(s.before, s.after) >= 0 &&
              std::max({window, s.stride, s.dilation, s.before, s.after}) <= kLimit,
          "the window ({}), stride ({}) and dilation ({}) must be positive, the padding ({}, {}) "
          "cannot be negative, and all must be at most {}",
          window, s.stride, s.dilation, s.before, s.after, kLimit);
  if (input < 0 || window < 0) return s;
  const std::int64_t reach = ((window - 1) * s.dilation) + 1;
  if (padding.automatic) {
    s.output = ceil_div(input, s.stride);
    const std::int64_t total =
        std::max<std::int64_t>(((s.output - 1) * s.stride) + reach - input, 0);
    s.before = total / 2;
    s.after = total - s.before;
    return s;
  }
  const std::int64_t padded = s.before + input + s.after;
  const std::int64_t room = padded - reach + (rounds_up ? s.stride - 1 : 0);
  require(room >= 0, "a window that spans {} does not fit in a size of {}, padded to {}", reach,
          input, padded);
  s.output = (room / s.stride) + 1;
  if (rounds_up && (s.output - 1) * s.stride >= s.before + input) --s.output;
  return s;
}

Window window_over(const Shape& image, Size2 size, const ConvOptions& options,
                   bool rounds_up = false) {
  require(image.rank() == 4, "it takes images of [batch, height, width, channels], not {}", image);
  return {image[0],
          slide(image[1], size.height, options, &Size2::height, rounds_up),
          slide(image[2], size.width, options, &Size2::width, rounds_up),
          image[3],
          image[3],
          options.groups};
}

}  // namespace

Window convolution_window(const Shape& image, const Shape& filter, const ConvOptions& options) {
  require(filter.rank() == 4, "it takes a filter of [height, width, inputs, outputs], not {}",
          filter);
  Window window = window_over(image, {filter[0], filter[1]}, options);
  const std::int64_t groups = options.groups;
  require(groups > 0 && groups <= kLimit && (filter[3] < 0 || filter[3] % groups == 0),
          "the {} outputs of the filter {} do not divide into {} groups", filter[3], filter,
          groups);
  require(filter[2] < 0 || compatible(image[3], filter[2] * groups),
          "the image {} has {} channels, but the filter {} takes {} in {} group(s)", image,
          image[3], filter, filter[2] * groups, groups);
  window.output_channels = filter[3];
  return window;
}

Window pooling_window(const Shape& image, const Pool& pool) {
  const auto& [size, options] = pool;
  require(size.height > 0 && size.width > 0, "the window {}x{} must be positive", size.height,
          size.width);
  const Size2 strides{options.strides.height == 0 ? size.height : options.strides.height,
                      options.strides.width == 0 ? size.width : options.strides.width};
  const Window window = window_over(image, size, {strides, options.padding}, options.ceil_mode);
  for (const Slide& s : {window.rows, window.columns}) {
    require(std::max(s.before, s.after) < s.window && (s.input != 0 || s.output == 0),
            "a window of {} would cover nothing but padding ({}, {})", s.window, s.before, s.after);
  }
  return window;
}

}  // namespace freshet::internal
