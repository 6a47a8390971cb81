// Convolution, pooling and resizing of images, sequences and volumes, with channels last.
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
  /// Whether a last window may hang over the end, as long as it starts before that.
  bool ceil_mode = false;
  FRESHET_FIELDS(strides, padding, count_padding, ceil_mode)
};

Value max_pool(const Arg& x, Size2 window, const PoolOptions& options = {});
Value avg_pool(const Arg& x, Size2 window, const PoolOptions& options = {});

/// A number for each axis between the batch and the channels; one number gives all.
struct Extents : std::vector<std::int64_t> {
  Extents(std::int64_t all) : std::vector<std::int64_t>{all} {}
  Extents(std::initializer_list<std::int64_t> each) : std::vector<std::int64_t>(each) {}
  Extents(std::vector<std::int64_t> each) : std::vector<std::int64_t>(std::move(each)) {}
};

/// Padding for those axes: `Padding::same` or `valid`, a width for every side, or each side's own.
struct Margins {
  Margins(const Padding& padding);
  Margins(std::int64_t all) : before(all), after(all) {}
  Margins(Extents first, Extents last) : before(std::move(first)), after(std::move(last)) {}

  Extents before;
  Extents after;
  bool automatic = false;
};

struct ConvNdOptions {
  Extents strides = 1;
  Margins padding = Padding::same;
  Extents dilations = 1;
  std::int64_t groups = 1;
};
/// Of [batch, length, channels]; `filter` is [length, input channels / groups, output channels].
Value conv1d(const Arg& x, const Arg& filter, const ConvNdOptions& options = {});
/// Of [batch, depth, height, width, channels]; `filter` is [depth, height, width, inputs, outputs].
Value conv3d(const Arg& x, const Arg& filter, const ConvNdOptions& options = {});

/// As PoolOptions.
struct PoolNdOptions {
  Extents strides = 0;
  Margins padding = Padding::valid;
  bool count_padding = false;
  bool ceil_mode = false;
};
Value max_pool1d(const Arg& x, const Extents& window, const PoolNdOptions& options = {});
Value avg_pool1d(const Arg& x, const Extents& window, const PoolNdOptions& options = {});
Value max_pool3d(const Arg& x, const Extents& window, const PoolNdOptions& options = {});
Value avg_pool3d(const Arg& x, const Extents& window, const PoolNdOptions& options = {});

/// Pools each axis between the batch and the channels to its size in `sizes`. Going from n to m,
/// window i reaches from floor(i · n / m) up to ceil((i + 1) · n / m).
Value adaptive_max_pool(const Arg& x, const Sizes& sizes);
Value adaptive_avg_pool(const Arg& x, const Sizes& sizes);

/// A Size2 whose sizes may be computed.
struct ImageSize {
  ImageSize(Size rows, Size columns) : height(std::move(rows)), width(std::move(columns)) {}
  ImageSize(Size2 size) : ImageSize(size.height, size.width) {}
  ImageSize(std::int64_t both) : ImageSize(both, both) {}

  Size height;
  Size width;
};

/// `nearest` invents no values, and takes any dtype.
enum class Resampling : std::uint8_t { bilinear, nearest };
/// To a height and width, with pixel centres aligned and no antialiasing.
Value resize(const Arg& x, const ImageSize& size, Resampling resampling = Resampling::bilinear);

}  // namespace freshet
