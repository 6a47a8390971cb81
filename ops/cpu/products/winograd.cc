// Winograd's convolution, which needs from a half to a quarter of the multiplications.
//
// Tiles of the image and the filter are evaluated as polynomials at a few points. At each point the
// channels are contracted by a plain product, and interpolation gives a tile of the output. Tiles
// go through all three stages a block at a time, so that what lies between stays in the cache.
//
// Every pixel of a tile takes part in all its outputs, and cancels only up to rounding. So inputs
// with a NaN, or with a pixel that dwarfs another, go to the direct kernel.
#include <algorithm>
#include <atomic>

#include "core/device/cpu/thread_pool.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/products/gemm.h"
#include "ops/cpu/products/winograd_transforms.h"
#include "ops/cpu/reduce_vector.h"

namespace freshet::internal::cpu {
namespace {

using Index = std::int64_t;

/// The elements that a block of tiles should have between the stages.
constexpr Index kBlockElements = 128 << 10;
/// Blocks are whole strips on any machine.
constexpr Index kTileUnit = 24;
/// Keeps rows from sharing cache sets, and lets a product read whole vectors past their end.
constexpr Index kRowPadding = 16;

/// How the output of a convolution with strides of one is cut into tiles.
class Tiling {
 public:
  explicit Tiling(const Window& window)
      : w(window), down(*winograd_axis(w.rows.window)), across(*winograd_axis(w.columns.window)) {}

  Index count() const { return w.batch * tiles_down() * tiles_across(); }
  Index points() const { return down.points * across.points; }
  /// Of a tile's values at all points, for that many channels.
  Index pitch(Index channels) const { return (points() * channels) + kRowPadding; }
  Index block() const {
    const Index fitting = kBlockElements / pitch(w.input_channels + w.output_channels);
    return std::clamp(fitting / kTileUnit * kTileUnit, kTileUnit, 2 * kTileUnit);
  }

  Pixels input(const float* image, Index tile) const {
    return part_of(image, tile, {w.rows.input, w.columns.input}, w.input_channels,
                   {w.rows.before, w.columns.before});
  }
  Pixels output(const float* image, Index tile) const {
    return part_of(image, tile, {w.rows.output, w.columns.output}, w.output_channels, 0);
  }
  Pixels at_points(const float* values, Index channels) const {
    return Pixels::all(values, across.points * channels, channels);
  }

  Window w;
  WinogradAxis down;
  WinogradAxis across;

 private:
  Index tiles_down() const { return ceil_div(w.rows.output, down.outputs); }
  Index tiles_across() const { return ceil_div(w.columns.output, across.outputs); }

  Pixels part_of(const float* images, Index tile, Size2 size, Index channels, Size2 before) const {
    const Index line = tile / tiles_across();
    const Index y = (line % tiles_down() * down.outputs) - before.height;
    const Index x = (tile % tiles_across() * across.outputs) - before.width;
    const Index row = size.width * channels;
    return {const_cast<float*>(images),
            (((line / tiles_down() * size.height) + y) * row) + (x * channels),
            row,
            channels,
            {-y, -x},
            {size.height - y, size.width - x}};
  }
};

/// The image's gradient is a convolution of the output's, with the filter turned around.
Window turned(Window w) {
  for (Slide* s : {&w.rows, &w.columns}) {
    std::swap(s->input, s->output);
    s->before = s->window - 1 - s->before;
  }
  std::swap(w.input_channels, w.output_channels);
  return w;
}

class Convolution {
 public:
  Convolution(const Window& window, bool turns)
      : tiling_(turns ? turned(window) : window), turns_(turns) {}

  void operator()(const KernelContext& c) const {
    const Tensor filter = transformed_filter(c);
    const Index unit = gemm_.rows;
    c.parallel_for(
        ceil_div(tiling_.count(), unit), tiling_.block() / unit, [&](Index first, Index last) {
          const Index end = std::min(last * unit, tiling_.count());
          const Index block =
              ceil_div(last - first, ceil_div((last - first) * unit, tiling_.block())) * unit;
          const Tensor scratch = c.allocate(
              f32, {tiling_.block(), tiling_.pitch(inputs()) + tiling_.pitch(outputs())});
          for (Index tile = first * unit; tile < end; tile += block)
            run_block(c, tile, std::min(block, end - tile), raw<float>(filter),
                      raw<float>(scratch));
        });
  }

 private:
  Index inputs() const { return tiling_.w.input_channels; }
  Index outputs() const { return tiling_.w.output_channels; }

  /// Panels of a matrix for each point.
  Tensor transformed_filter(const KernelContext& c) const {
    const Index width = tiling_.w.columns.window;
    const Weights taps{tiling_.w.rows.window * width, inputs(), outputs(), turns_};
    const Tensor packed = c.allocate(f32, {gemm_.packed_size(taps)});
    gemm_.pack(c, taps, c.input<float>(1), raw<float>(packed));
    const Index matrix = inputs() * gemm_.panel;
    const Index panels = ceil_div(outputs(), gemm_.panel);
    Tensor result = c.allocate(f32, {panels, tiling_.points(), matrix});
    c.parallel_for(panels, grain_for(tiling_.points() * matrix), [&](Index panel, Index last) {
      for (; panel < last; ++panel) {
        const Index step = turns_ ? -matrix : matrix;
        const Index first = (panel * taps.taps) + (turns_ ? taps.taps - 1 : 0);
        transform(
            tiling_.down.filter, tiling_.across.filter,
            Pixels::all(raw<float>(packed) + (first * matrix), width * step, step),
            tiling_.at_points(raw<float>(result) + (panel * tiling_.points() * matrix), matrix),
            matrix);
      }
    });
    return result;
  }

  void run_block(const KernelContext& c, Index first, Index count, const float* filter,
                 float* in) const {
    const Index in_pitch = tiling_.pitch(inputs());
    const Index out_pitch = tiling_.pitch(outputs());
    const Index matrix = inputs() * gemm_.panel;
    float* out = in + (count * in_pitch);
    for (Index i = 0; i < count; ++i) {
      transform(tiling_.down.image, tiling_.across.image,
                tiling_.input(c.input<float>(0), first + i),
                tiling_.at_points(in + (i * in_pitch), inputs()), inputs());
    }
    for (Index point = 0; point < tiling_.points(); ++point) {
      gemm_.multiply_dense({{in + (point * inputs()), in_pitch, 1},
                            {filter + (point * matrix), gemm_.panel, tiling_.points() * matrix},
                            out + (point * outputs()),
                            out_pitch,
                            count,
                            inputs(),
                            outputs(),
                            false});
    }
    for (Index i = 0; i < count; ++i) {
      transform(tiling_.down.output, tiling_.across.output,
                tiling_.at_points(out + (i * out_pitch), outputs()),
                tiling_.output(c.output<float>(0), first + i), outputs());
    }
  }

  Gemm gemm_ = gemm();
  Tiling tiling_;
  bool turns_;
};

/// Each thread adds up its tiles' products at the points, and their sum is interpolated once.
class FilterGradient {
 public:
  explicit FilterGradient(const Window& window) : tiling_(window) {}

  void operator()(const KernelContext& c) const {
    const Index matrix = tiling_.w.input_channels * tiling_.w.output_channels;
    const Index size = tiling_.points() * matrix;
    const Index tiles = tiling_.count();
    const Index parts = std::clamp<Index>(tiles / kTileUnit, 1, c.call().pool->threads());
    const Tensor sums = c.allocate(f32, {parts, size});
    float* total = raw<float>(sums);
    c.parallel_for(parts, 1, [&](Index part, Index last) {
      for (; part < last; ++part)
        add_up(c, tiles * part / parts, tiles * (part + 1) / parts, total + (part * size));
    });
    constexpr Index kRun = 256;
    c.parallel_for(
        ceil_div(matrix, kRun), grain_for(tiling_.points() * kRun), [&](Index run, Index last) {
          for (Index at = run * kRun; at < std::min(last * kRun, matrix); at += kRun) {
            const Index count = std::min(kRun, matrix - at);
            for (Index other = size; other < parts * size; other += matrix) {
              float* sum = total + (other % size) + at;
              std::transform(sum, sum + count, total + other + at, sum, std::plus());
            }
            transform(
                tiling_.down.filter_gradient, tiling_.across.filter_gradient,
                tiling_.at_points(total + at, matrix),
                Pixels::all(c.output<float>(0) + at, tiling_.w.columns.window * matrix, matrix),
                count);
          }
        });
  }

 private:
  void add_up(const KernelContext& c, Index first, Index last, float* sums) const {
    const Index inputs = tiling_.w.input_channels;
    const Index outputs = tiling_.w.output_channels;
    const Index in_pitch = tiling_.pitch(inputs);
    const Index out_pitch = tiling_.pitch(outputs);
    const Index most = 2 * tiling_.block();
    const Index block = ceil_div(last - first, ceil_div(last - first, most));
    const Tensor scratch = c.allocate(f32, {most, in_pitch + out_pitch});
    float* in = raw<float>(scratch);
    float* out = in + (block * in_pitch);
    for (Index tile = first; tile < last; tile += block) {
      const Index count = std::min(block, last - tile);
      for (Index i = 0; i < count; ++i) {
        transform(tiling_.down.image, tiling_.across.image,
                  tiling_.input(c.input<float>(0), tile + i),
                  tiling_.at_points(in + (i * in_pitch), inputs), inputs);
        transform(tiling_.down.output_gradient, tiling_.across.output_gradient,
                  tiling_.output(c.input<float>(1), tile + i),
                  tiling_.at_points(out + (i * out_pitch), outputs), outputs);
        std::fill_n(out + ((i + 1) * out_pitch) - kRowPadding, kRowPadding, 0.0F);
      }
      for (Index point = 0; point < tiling_.points(); ++point) {
        gemm_.multiply_dense({{in + (point * inputs), 1, in_pitch},
                              {out + (point * outputs), out_pitch, gemm_.panel},
                              sums + (point * inputs * outputs),
                              outputs,
                              inputs,
                              count,
                              outputs,
                              tile > first});
      }
    }
  }

  Gemm gemm_ = gemm();
  Tiling tiling_;
};

/// How many times the smallest pixel of an image, other than zeros, its largest may be. A
/// gradient's pixels and a filter's taps spread further. In a filter's gradient, all the pixels add
/// up, so they count only beside the largest.
constexpr float kWidestImage = 0x1p10F;
constexpr float kWidestOther = 0x1p13F;
constexpr float kWidestTerms = 0x1p24F;
/// Below this, no sum or product at the points overflows.
constexpr float kLargestPixel = 0x1p54F;

struct Survey {
  std::atomic<bool> is_even = true;
  std::atomic<bool> has_blank_pixel = false;
};

void look_at(const KernelContext& c, ConvPass pass, GradientIn gradient, std::size_t input,
             Survey& survey) {
  const Tensor& x = c.input_tensor(input);
  const bool is_filter = input == 1 && pass != ConvPass::filter;
  const Index images = is_filter ? 1 : x.shape()[0];
  const Index channels = x.shape()[3] * (is_filter ? x.shape()[2] : 1);
  const Index size = x.size() / images;
  const float other = pass == ConvPass::filter ? kWidestTerms : kWidestOther;
  const float widest =
      is_filter || gradient == static_cast<GradientIn>(input) ? other : kWidestImage;
  c.parallel_for(images, grain_for(size / 4), [&](Index i, Index last) {
    for (; i < last; ++i) {
      const Magnitudes found = magnitudes(raw<float>(x) + (i * size), size / channels, channels);
      if (!(found.most <= std::min(kLargestPixel, widest * found.least))) survey.is_even = false;
      if (found.has_zero && input == 0) survey.has_blank_pixel = true;
    }
  });
}

/// An output whose window has only zeros is exactly zero, which a ReLU or a masked gradient relies
/// on.
void clear_blank_windows(const KernelContext& c, const Window& w) {
  const auto is_blank = [&](Index image, Index y, Index x) {
    const auto [top, rows] = w.rows.covered(y);
    const auto [left, columns] = w.columns.covered(x);
    for (Index row = top; row < top + rows && columns > 0; ++row) {
      const float* first =
          c.input<float>(0) +
          (((((image * w.rows.input) + row) * w.columns.input) + left) * w.input_channels);
      if (std::any_of(first, first + (columns * w.input_channels),
                      [](float value) { return value != 0; }))
        return false;
    }
    return true;
  };
  c.parallel_for(
      w.batch * w.rows.output, grain_for(16 * w.columns.output), [&](Index line, Index last) {
        for (; line < last; ++line) {
          for (Index x = 0; x < w.columns.output; ++x) {
            if (is_blank(line / w.rows.output, line % w.rows.output, x))
              std::fill_n(
                  c.output<float>(0) + (((line * w.columns.output) + x) * w.output_channels),
                  w.output_channels, 0.0F);
          }
        }
      });
}

}  // namespace

bool winograd_pays(const Window& w) {
  const auto fits = [](const Slide& s) {
    return s.stride == 1 && s.dilation == 1 && s.input > 0 && winograd_axis(s.window).has_value();
  };
  if (w.groups != 1 || !fits(w.rows) || !fits(w.columns)) return false;
  const Tiling tiling(w);
  if (tiling.points() > kMostPoints) return false;
  // What a value costs at a point, in multiplications: of a tile, and of the filter.
  constexpr double kPerValue = 90;
  constexpr double kPerWeight = 40;
  const auto channels = static_cast<double>(w.input_channels + w.output_channels);
  const auto matrix = static_cast<double>(w.input_channels * w.output_channels);
  const auto tiles = static_cast<double>(tiling.count());
  const double axes = (w.rows.window > 1 ? 0.5 : 0) + (w.columns.window > 1 ? 0.5 : 0);
  const double cost =
      static_cast<double>(tiling.points()) *
      ((tiles * (matrix + (axes * kPerValue * channels / 4))) + (kPerWeight * matrix));
  return cost < 0.9 * convolution_cost(w) / kNanosecondsPerMultiply;
}

Kernel winograd(ConvPass pass, const Window& window, GradientIn gradient, const Signature& s) {
  return [pass, gradient, window, direct = chained(convolution(pass, window, s), gradient, s),
          tiled = pass == ConvPass::filter
                      ? Kernel(FilterGradient(window))
                      : Convolution(window, pass == ConvPass::image)](const KernelContext& c) {
    Survey survey;
    for (const std::size_t input : {0, 1}) look_at(c, pass, gradient, input, survey);
    if (!survey.is_even) return direct(c);
    tiled(c);
    if (survey.has_blank_pixel && pass != ConvPass::filter)
      clear_blank_windows(c, pass == ConvPass::image ? turned(window) : window);
  };
}

}  // namespace freshet::internal::cpu
