// Pooling kernels. A thread has N adjacent channels of one pixel. Gradients are gathered and not
// scattered, so they need no atomics and their bits repeat.
#include "ops/cuda/launch.h"

namespace freshet::internal::cuda {
namespace {

struct Pixel {
  Index image;
  Index y;
  Index x;
  Index channel;
};

struct Geometry {
  /// Element `at` of a batch whose images have that height and width.
  FRESHET_HD Pixel locate(Index at, Index height, Index width) const {
    const Index pixel = at / w.input_channels;
    const Index row = pixel / width;
    return {row / height, row % height, pixel - (row * width), at - (pixel * w.input_channels)};
  }
  FRESHET_HD Index in_image(const Pixel& p, Index position) const {
    return (((p.image * w.rows.input * w.columns.input) + position) * w.input_channels) + p.channel;
  }
  FRESHET_HD Index area(Index y, Index x) const {
    if (count_padding) return w.rows.padded(y) * w.columns.padded(x);
    return w.rows.covered(y).second * w.columns.covered(x).second;
  }
  /// The first and last windows that cover `position`.
  FRESHET_HD static std::pair<Index, Index> covering(const Slide& slide, Index position) {
    const Index padded = position + slide.before;
    return {padded < slide.window ? 0 : ((padded - slide.window) / slide.stride) + 1,
            std::min(padded / slide.stride, slide.output - 1)};
  }

  Window w;
  bool count_padding;
};

template <class T, int N>
struct Average : Geometry {
  FRESHET_HD void operator()(Index i) const {
    const Pixel p = locate(i * N, w.rows.output, w.columns.output);
    const auto [top, rows] = w.rows.covered(p.y);
    const auto [left, columns] = w.columns.covered(p.x);
    std::array<Wide<T>, N> total{};
    for (Index y = top; y < top + rows; ++y) {
      for (Index x = left; x < left + columns; ++x) {
        const auto values = load<N, T>(in + in_image(p, (y * w.columns.input) + x));
        for (int j = 0; j < N; ++j) total[j] += values[j];
      }
    }
    const Wide<T> share = 1 / static_cast<Wide<T>>(area(p.y, p.x));
    for (int j = 0; j < N; ++j) total[j] *= share;
    store<T>(out + (i * N), total);
  }

  Ptr<const T> in;
  Ptr<T> out;
};

/// Finds each window's first maximum, or else a NaN. It gives its position, or `values` there.
template <class T, int N>
struct Maximum : Geometry {
  FRESHET_HD void operator()(Index i) const {
    const Pixel p = locate(i * N, w.rows.output, w.columns.output);
    const auto [top, rows] = w.rows.covered(p.y);
    const auto [left, columns] = w.columns.covered(p.x);
    std::array<std::int32_t, N> chosen{};
    chosen.fill(static_cast<std::int32_t>((top * w.columns.input) + left));
    auto best = load<N, T>(image + in_image(p, chosen[0]));
    for (Index y = top; y < top + rows; ++y) {
      for (Index x = left; x < left + columns; ++x) {
        const auto position = static_cast<std::int32_t>((y * w.columns.input) + x);
        const auto candidates = load<N, T>(image + in_image(p, position));
        for (int j = 0; j < N; ++j) {
          const bool better = candidates[j] > best[j] || std::isnan(candidates[j]);
          best[j] = better ? candidates[j] : best[j];
          chosen[j] = better ? position : chosen[j];
        }
      }
    }
    if (positions != nullptr) return store<std::int32_t>(positions + (i * N), chosen);
    for (int j = 0; j < N && values != nullptr; ++j)
      best[j] = widen(values[in_image(p, chosen[j]) + j]);
    store<T>(out + (i * N), best);
  }

  Ptr<const T> image;
  Ptr<const T> values;  // null if they are the image
  Ptr<T> out;
  Ptr<std::int32_t> positions;
};

/// Adds up what the windows that cover a pixel give it: a share, or all if it is their maximum.
template <class T, int N>
struct Spreading : Geometry {
  FRESHET_HD void add(std::array<Wide<T>, N>& total, const Pixel& p, Index y, Index x) const {
    const Index at =
        (((((p.image * w.rows.output) + y) * w.columns.output) + x) * w.input_channels) + p.channel;
    const auto amounts = load<N, T>(in + at);
    if (positions == nullptr) {
      const Wide<T> share = 1 / static_cast<Wide<T>>(area(y, x));
      for (int j = 0; j < N; ++j) total[j] += amounts[j] * share;
      return;
    }
    const auto chosen = load<N, std::int32_t>(positions + at);
    for (int j = 0; j < N; ++j)
      total[j] += chosen[j] == (p.y * w.columns.input) + p.x ? amounts[j] : 0;
  }

  FRESHET_HD void operator()(Index i) const {
    const Pixel p = locate(i * N, w.rows.input, w.columns.input);
    const auto [top, bottom] = covering(w.rows, p.y);
    const auto [left, right] = covering(w.columns, p.x);
    std::array<Wide<T>, N> total{};
    for (Index y = top; y <= bottom; ++y) {
      for (Index x = left; x <= right; ++x) add(total, p, y, x);
    }
    store<T>(out + (i * N), total);
  }

  Ptr<const T> in;
  Ptr<const std::int32_t> positions;
  Ptr<T> out;
};

template <class T, int N>
void pool(const KernelContext& c, PoolPass pass, const Geometry& geometry) {
  const Index pooled = geometry.w.output().elements();
  const T* in = c.input<T>(0);
  const T* image = c.input<T>(1);
  T* out = c.output<T>(0);
  if (!pass.spreads && !pass.is_max)
    return for_each(c, pooled / N, Average<T, N>{geometry, in, out});
  if (!pass.spreads)
    return for_each(c, pooled / N,
                    Maximum<T, N>{geometry, image, in == image ? nullptr : in, out, nullptr});
  const Tensor positions = c.allocate(i32, {pass.is_max ? pooled : 0});
  for_each(c, positions.size() / N,
           Maximum<T, N>{geometry, image, nullptr, nullptr, raw<std::int32_t>(positions)});
  for_each(c, c.output_tensor(0).size() / N,
           Spreading<T, N>{geometry, in, raw<const std::int32_t>(positions), out});
}

}  // namespace

Kernel pooling(PoolPass pass, const Window& window, bool count_padding, DType dtype) {
  require(!pass.is_max ||
              window.rows.input * window.columns.input <= std::numeric_limits<std::int32_t>::max(),
          "on a GPU, one image can have at most 2^31 - 1 pixels, not {} by {}", window.rows.input,
          window.columns.input);
  return visit_any_float(dtype, [&]<class T>(T) -> Kernel {
    return [pass, geometry = Geometry{window, count_padding}](const KernelContext& c) {
      const bool wide = geometry.w.input_channels % kLanes == 0 &&
                        holds_vectors(c.input_tensor(0)) && holds_vectors(c.input_tensor(1)) &&
                        holds_vectors(c.output_tensor(0));
      (wide ? pool<T, kLanes> : pool<T, 1>)(c, pass, geometry);
    };
  });
}

}  // namespace freshet::internal::cuda
