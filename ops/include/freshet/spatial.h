// Convolution, pooling and resizing of NHWC images.
#pragma once

#include <freshet/array.h>
#include <freshet/attributes.h>
#include <freshet/value.h>

#include <cstdint>

namespace freshet {

/// A height and a width; one number gives both.
struct Size2 {
  constexpr Size2(std::int64_t both) : height(both), width(both) {}
  constexpr Size2(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {}

  std::int64_t height;
  std::int64_t width;
  FRESHET_FIELDS(height, width)
};

struct Padding {
  /// Enough for an output of ceil(size / stride), any odd unit going to the bottom and right.
  static const Padding same;
  /// None.
  static const Padding valid;

  constexpr Padding(std::int64_t all) : Padding(all, all) {}
  constexpr Padding(std::int64_t rows, std::int64_t columns)
      : Padding(rows, rows, columns, columns) {}
  constexpr Padding(std::int64_t top, std::int64_t bottom, std::int64_t left, std::int64_t right)
      : before(top, left), after(bottom, right) {}

  Size2 before;
  Size2 after;
  bool automatic = false;
  FRESHET_FIELDS(before, after, automatic)
};
inline constexpr Padding Padding::valid = 0;
inline constexpr Padding Padding::same = [] {
  Padding padding = 0;
  padding.automatic = true;
  return padding;
}();

struct ConvOptions {
  Size2 strides = 1;
  Padding padding = Padding::same;
  Size2 dilations = 1;
  std::int64_t groups = 1;
  FRESHET_FIELDS(strides, padding, dilations, groups)
};

/// `filter` is [height, width, input channels / groups, output channels].
Value conv2d(const Arg& x, const Arg& filter, const ConvOptions& options = {});
/// The adjoint of `conv2d`: `filter` is [height, width, output channels / groups, input channels].
/// With `same` padding the output is `strides` times as large as the input.
Value conv2d_transpose(const Arg& x, const Arg& filter, const ConvOptions& options = {});

struct PoolOptions {
  /// 0 is the window's size.
  Size2 strides = 0;
  Padding padding = Padding::valid;
  /// Whether an average counts padding as zeros, instead of leaving it out.
  bool count_padding = false;
  FRESHET_FIELDS(strides, padding, count_padding)
};

Value max_pool(const Arg& x, Size2 window, const PoolOptions& options = {});
Value avg_pool(const Arg& x, Size2 window, const PoolOptions& options = {});

/// A Size2 whose sizes may be computed.
struct ImageSize {
  ImageSize(Size rows, Size columns) : height(std::move(rows)), width(std::move(columns)) {}
  ImageSize(Size2 size) : ImageSize(size.height, size.width) {}
  ImageSize(std::int64_t both) : ImageSize(both, both) {}

  Size height;
  Size width;
};

/// Bilinear resampling to a height and width, with pixel centres aligned and no antialiasing.
Value resize(const Arg& x, const ImageSize& size);

}  // namespace freshet
