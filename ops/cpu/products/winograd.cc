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
#include "ops/cpu/products/products.h"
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
  Tiling(const Window& window, int tile)
      : w(window),
        down(*winograd_axis(w.rows.window, tile)),
        across(*winograd_axis(w.columns.window, tile)) {}

  /// In multiplications of a direct convolution.
  double cost(bool is_packed) const {
    // What a value costs at a point: of a tile, and of the filter, which is at least read.
    constexpr double kPerValue = 90;
    const double per_weight = is_packed ? 14 : 40;
    const auto channels = static_cast<double>(w.input_channels + w.output_channels);
    const auto matrix = static_cast<double>(w.input_channels * w.output_channels);
    const double axes = (w.rows.window > 1 ? 0.5 : 0) + (w.columns.window > 1 ? 0.5 : 0);
    return static_cast<double>(points()) *
           ((static_cast<double>(count()) * (matrix + (axes * kPerValue * channels / 4))) +
            (per_weight * matrix));
  }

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
  Convolution(const Window& window, int tile) : tiling_(window, tile) {}

  void operator()(const KernelContext& c, const float* filter) const {
    const Index unit = gemm_.rows;
    const Index pitches = tiling_.pitch(inputs()) + tiling_.pitch(outputs());
    // With few tiles, threads share each stage, and so read the filter only once between them.
    if (tiling_.count() < 2 * tiling_.block()) {
      const Tensor room = c.allocate(f32, {tiling_.count(), pitches});
      return run_block(c, 0, tiling_.count(), filter, raw<float>(room), true);
    }
    c.parallel_for(
        ceil_div(tiling_.count(), unit), tiling_.block() / unit, [&](Index first, Index last) {
          const Index end = std::min(last * unit, tiling_.count());
          const Index block =
              ceil_div(last - first, ceil_div((last - first) * unit, tiling_.block())) * unit;
          const Tensor room = scratch(c, f32, {tiling_.block(), pitches});
          for (Index tile = first * unit; tile < end; tile += block)
            run_block(c, tile, std::min(block, end - tile), filter, raw<float>(room), false);
        });
  }

 private:
  Index inputs() const { return tiling_.w.input_channels; }
  Index outputs() const { return tiling_.w.output_channels; }

  void run_block(const KernelContext& c, Index first, Index count, const float* filter, float* in,
                 bool shares) const {
    const Index in_pitch = tiling_.pitch(inputs());
    const Index out_pitch = tiling_.pitch(outputs());
    const Index matrix = inputs() * gemm_.panel;
    const Index panels = ceil_div(outputs(), gemm_.panel);
    float* out = in + (count * in_pitch);
    const auto for_each = [&](Index items, Index work, const auto& body) {
      c.parallel_for(items, shares ? grain_for(work) : items, [&](Index i, Index last) {
        for (; i < last; ++i) body(i);
      });
    };
    for_each(count, 2 * in_pitch, [&](Index i) {
      transform(tiling_.down.image, tiling_.across.image,
                tiling_.input(c.input<float>(0), first + i),
                tiling_.at_points(in + (i * in_pitch), inputs()), inputs());
    });
    for_each(tiling_.points(), count * inputs() * outputs() / 16, [&](Index point) {
      gemm_.multiply_dense({{in + (point * inputs()), in_pitch, 1},
                            {filter + (point * panels * matrix), gemm_.panel, matrix,
                             filter + ((point + 1) % tiling_.points() * panels * matrix)},
                            out + (point * outputs()),
                            out_pitch,
                            count,
                            inputs(),
                            outputs(),
                            false});
    });
    for_each(count, 2 * out_pitch, [&](Index i) {
      transform(tiling_.down.output, tiling_.across.output,
                tiling_.at_points(out + (i * out_pitch), outputs()),
                tiling_.output(c.output<float>(0), first + i), outputs());
    });
  }

  Gemm gemm_ = gemm();
  Tiling tiling_;
};

/// Each thread adds up its tiles' products at the points, and their sum is interpolated once.
class FilterGradient {
 public:
  FilterGradient(const Window& window, int tile) : tiling_(window, tile) {}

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
    const Tensor room = scratch(c, f32, {most, in_pitch + out_pitch});
    float* in = raw<float>(room);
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

/// Each of the images is a row of pixels.
void look_at(const KernelContext& c, const Tensor& x, Index images, Index channels, float widest,
             Survey& survey) {
  const Index size = x.size() / images;
  c.parallel_for(images, grain_for(size / 4), [&](Index i, Index last) {
    for (; i < last; ++i) {
      const Magnitudes found = magnitudes(raw<float>(x) + (i * size), size / channels, channels);
      if (!(found.most <= std::min(kLargestPixel, widest * found.least))) survey.is_even = false;
      if (found.has_zero) survey.has_blank_pixel = true;
    }
  });
}

bool is_even_filter(const KernelContext& c, const Tensor& filter) {
  Survey survey;
  look_at(c, filter, 1, filter.shape()[2] * filter.shape()[3], kWidestOther, survey);
  return survey.is_even;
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

int winograd_tile(const Window& w, DType dtype, bool is_packed) {
  const auto fits = [](const Slide& s) {
    return s.stride == 1 && s.dilation == 1 && s.input > 0 &&
           winograd_axis(s.window, 2).has_value();
  };
  if (dtype == f64 || (dtype == bf16 && gemm().has_pairs)) return 0;
  if (w.groups != 1 || !fits(w.rows) || !fits(w.columns)) return 0;
  int best = 0;
  double least = 0.9 * convolution_cost(w) / kNanosecondsPerMultiply;
  for (const int tile : {4, 2}) {
    const Tiling tiling(w, tile);
    if (tiling.points() <= kMostPoints && tiling.cost(is_packed) < least)
      std::tie(best, least) = std::pair(tile, tiling.cost(is_packed));
  }
  return best;
}

// Panels of a matrix for each point; and then an element that says whether they may be used.
std::int64_t size_for_winograd(const Shape& filter, bool turns, int tile) {
  const Index points =
      winograd_axis(filter[0], tile)->points * winograd_axis(filter[1], tile)->points;
  return (points * Weights::of(filter.axes(2, 4), turns, f32).packed_type().shape[0]) + 1;
}

void pack_for_winograd(const KernelContext& c, const Tensor& filter, bool turns, int tile,
                       float* packed) {
  const Weights taps = Weights::of(filter.shape(), turns, f32);
  const Tensor plain = c.allocate(f32, taps.packed_type().shape);
  pack(c, taps, filter, raw<float>(plain));
  const WinogradAxis down = *winograd_axis(filter.shape()[0], tile);
  const WinogradAxis across = *winograd_axis(filter.shape()[1], tile);
  const Index matrix = taps.depth * gemm().panel;
  const Index panels = ceil_div(taps.columns, gemm().panel);
  c.parallel_for(
      panels, grain_for(down.points * across.points * matrix), [&](Index panel, Index last) {
        for (; panel < last; ++panel) {
          const Index step = turns ? -matrix : matrix;
          const Index first = (panel * taps.taps) + (turns ? taps.taps - 1 : 0);
          transform(
              down.filter, across.filter,
              Pixels::all(raw<float>(plain) + (first * matrix), filter.shape()[1] * step, step),
              Pixels::all(packed + (panel * matrix), across.points * panels * matrix,
                          panels * matrix),
              matrix);
        }
      });
  packed[size_for_winograd(filter.shape(), turns, tile) - 1] = is_even_filter(c, filter) ? 1 : 0;
}

namespace {

bool is_even(const KernelContext& c, ConvPass pass, GradientIn gradient, std::size_t input,
             Survey& survey) {
  const Tensor& x = c.input_tensor(input);
  const float other = pass == ConvPass::filter ? kWidestTerms : kWidestOther;
  look_at(c, x, x.shape()[0], x.shape()[3],
          gradient == static_cast<GradientIn>(input) ? other : kWidestImage, survey);
  return survey.is_even.load();
}

Kernel filter_gradient(const Window& window, int tile, GradientIn gradient, const Kernel& direct) {
  return [=, tiled = FilterGradient(window, tile)](const KernelContext& c) {
    Survey survey;
    is_even(c, ConvPass::filter, gradient, 0, survey) &&
            is_even(c, ConvPass::filter, gradient, 1, survey)
        ? tiled(c)
        : direct(c);
  };
}

}  // namespace

Kernel winograd(ConvPass pass, const Window& window, const Signature& signature,
                const Extras& extras) {
  const GradientIn gradient = signature.get<Convolving>().gradient;
  // A loop may have been split since the algorithm was chosen.
  const int tile =
      extras.packed > 0 ? extras.winograd_tile : std::max(winograd_tile(window, f32, false), 2);
  const auto make = [&](const Signature& s) -> Kernel {
    const Kernel direct = convolution(pass, window, s);
    if (pass == ConvPass::filter) return filter_gradient(window, tile, gradient, direct);
    const bool turns = pass == ConvPass::image;
    const Window w = turns ? turned(window) : window;
    return [=, tiled = Convolution(w, tile),
            size = size_for_winograd(s.shape(1), turns, tile)](const KernelContext& c) {
      Survey survey;
      if (!is_even(c, pass, gradient, 0, survey)) return direct(c);
      const Tensor filter =
          extras.packed > 0 ? c.input_tensor(extras.packed) : c.allocate(f32, {size});
      if (extras.packed == 0)
        pack_for_winograd(c, c.input_tensor(1), turns, tile, raw<float>(filter));
      if (raw<float>(filter)[size - 1] == 0) return direct(c);
      tiled(c, raw<float>(filter));
      if (survey.has_blank_pixel) clear_blank_windows(c, w);
    };
  };
  return signature.dtype(0) == f16 ? in_f32(make)(signature) : finished(make, signature, extras);
}

}  // namespace freshet::internal::cpu
