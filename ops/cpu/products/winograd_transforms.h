// The small linear maps of Winograd's convolution, applied to all channels of a few pixels.
#pragma once

#include <freshet/spatial.h>

#include <optional>

namespace freshet::internal::cpu {

/// Along one axis, and over both. More would lose too many digits in f32.
constexpr int kLongestLine = 8;
constexpr int kMostPoints = 36;

/// Along one axis: each of `outputs` arrays becomes a combination of `inputs` arrays.
struct LineMap {
  int inputs;
  int outputs;
  void (*apply)(const float* const* in, float* const* out, std::int64_t count);
};

/// The maps for a window of one length.
struct WinogradAxis {
  std::int64_t outputs;
  std::int64_t points;
  /// To the points, and for the output back from them.
  LineMap image;
  LineMap filter;
  LineMap output;
  /// The transposes of the last two.
  LineMap filter_gradient;
  LineMap output_gradient;
};
/// There is one for 1, 3, 5 and 7. That for 3 has `tile` outputs, which is 2 or 4.
std::optional<WinogradAxis> winograd_axis(std::int64_t window, int tile);

/// A small grid of pixels. Those outside [first, last) do not exist: they read as zeros, and what
/// is written to them is dropped.
struct Pixels {
  static Pixels all(const float* data, std::int64_t row_pitch, std::int64_t pitch) {
    return {const_cast<float*>(data), 0, row_pitch, pitch, 0, kLongestLine};
  }

  float* data;
  std::int64_t offset;
  std::int64_t row_pitch;
  std::int64_t pitch;
  Size2 first;
  Size2 last;
};

/// Maps the columns of `from` and then the rows, for that many channels.
void transform(const LineMap& down, const LineMap& across, const Pixels& from, const Pixels& to,
               std::int64_t channels);

}  // namespace freshet::internal::cpu
