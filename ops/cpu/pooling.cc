// Pooling kernels, vectorized across channels for each instruction set.
#include <algorithm>

#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/pooling.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

/// A gradient is shared out by image and by this many channels.
constexpr std::int64_t kChannelBlock = 64;

/// The part of one window that lies in the image, as offsets from the start of the batch.
struct Patch {
  std::int64_t first;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;

  std::int64_t at(std::int64_t row, std::int64_t column) const {
    return first + (row * row_stride) + (column * column_stride);
  }
};

template <class Stored>
using PackOf = decltype(load(static_cast<const Stored*>(nullptr), 0));

/// `values` at the first maximum, or else a NaN, of `image`; without `values`, that position.
template <class T>
HWY_INLINE PackOf<T> at_maximum(const T* image, const T* values, const Patch& patch,
                                std::int64_t count) {
  using P = PackOf<T>;
  P best = load(image + patch.first, count);
  P chosen = values != nullptr ? load(values + patch.first, count) : P(0);
  P position(0);
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    for (std::int64_t column = 0; column < patch.columns; ++column) {
      const P candidate = load(image + patch.at(row, column), count);
      const auto better = hn::Or(candidate > best, is_nan(candidate));
      best = where(better, candidate, best);
      chosen =
          where(better, values != nullptr ? load(values + patch.at(row, column), count) : position,
                chosen);
      position = position + P(1);
    }
  }
  return chosen;
}

template <bool IsMax, class T>
HWY_INLINE PackOf<T> fold_over(const T* values, const Patch& patch, std::int64_t count) {
  using P = PackOf<T>;
  P total(IsMax ? -P::kInfinity : 0);
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    for (std::int64_t column = 0; column < patch.columns; ++column) {
      const P each = load(values + patch.at(row, column), count);
      total = IsMax ? larger(total, each) : total + each;
    }
  }
  return total;
}

/// Adds `amount` to the whole patch, or only at the maximum of `image`.
template <class T, bool IsMax>
HWY_INLINE void spread(Pack<T> amount, const T* image, T* out, const Patch& patch,
                       std::int64_t count) {
  using P = Pack<T>;
  P steps_to_maximum = IsMax ? at_maximum<T>(image, nullptr, patch, count) : P(0);
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    for (std::int64_t column = 0; column < patch.columns; ++column) {
      T* target = out + patch.at(row, column);
      (P::load(target, count) + (IsMax ? where(steps_to_maximum == P(0), amount, P(0)) : amount))
          .store(target, count);
      steps_to_maximum = steps_to_maximum - P(1);
    }
  }
}

struct Pooling {
  /// Calls `body(patch, pooled, count, share)` for each vector of those channels of each window in
  /// a line of the pooled batch. `pooled` is its offset there.
  template <class P, class Body>
  HWY_INLINE void for_line(std::int64_t line, std::int64_t first, std::int64_t last,
                           const Body& body) const {
    const std::int64_t channels = w.input_channels;
    const std::int64_t row_stride = w.columns.input * channels;
    const std::int64_t y = line % w.rows.output;
    const auto [top, rows] = w.rows.covered(y);
    const std::int64_t start = ((line / w.rows.output * w.rows.input) + top) * row_stride;
    for (std::int64_t x = 0; x < w.columns.output; ++x) {
      const auto [left, columns] = w.columns.covered(x);
      const std::int64_t area =
          count_padding ? w.rows.padded(y) * w.columns.padded(x) : rows * columns;
      const P share = P(1) / P(static_cast<float>(area));
      const std::int64_t pooled = ((line * w.columns.output) + x) * channels;
      for (std::int64_t i = first; i < last; i += P::kLanes)
        body(Patch{start + (left * channels) + i, rows, columns, row_stride, channels}, pooled + i,
             last - i, share);
    }
  }

  Window w;
  bool count_padding;
};

template <class T, bool IsMax>
void pool_line(const KernelContext& c, const Pooling& p, std::int64_t line) {
  const T* in = c.input<T>(0);
  const T* image = c.input<T>(1);
  T* out = c.output<T>(0);
  p.for_line<PackOf<T>>(
      line, 0, p.w.input_channels,
      [&](const Patch& patch, std::int64_t pooled, std::int64_t count, PackOf<T> share) HWY_ATTR {
        if (IsMax && in != image)
          return store(at_maximum(image, in, patch, count), out + pooled, count);
        const auto all = fold_over<IsMax>(in, patch, count);
        store(IsMax ? all : all * share, out + pooled, count);
      });
}

template <class T, bool IsMax>
void spread_block(const KernelContext& c, const Pooling& p, std::int64_t block) {
  const Window& w = p.w;
  const T* in = c.input<T>(0);
  const T* image = c.input<T>(1);
  T* out = c.output<T>(0);
  const std::int64_t channels = w.input_channels;
  const std::int64_t blocks = ceil_div(channels, kChannelBlock);
  const std::int64_t first = block % blocks * kChannelBlock;
  const std::int64_t last = std::min(first + kChannelBlock, channels);
  const std::int64_t size = w.rows.input * w.columns.input * channels;
  const std::int64_t which = block / blocks;
  for (std::int64_t at = which * size; at < (which + 1) * size; at += channels) {
    for (std::int64_t i = first; i < last; i += Pack<T>::kLanes)
      Pack<T>(0).store(out + at + i, last - i);
  }
  for (std::int64_t line = which * w.rows.output; line < (which + 1) * w.rows.output; ++line) {
    p.for_line<Pack<T>>(
        line, first, last,
        [&](const Patch& patch, std::int64_t pooled, std::int64_t count, Pack<T> share) HWY_ATTR {
          const auto amount = Pack<T>::load(in + pooled, count);
          spread<T, IsMax>(IsMax ? amount : amount * share, image, out, patch, count);
        });
  }
}

template <bool IsMax>
auto loop_for(bool spreads, DType dtype) {
  if (spreads) return dtype == f32 ? spread_block<float, IsMax> : spread_block<double, IsMax>;
  return dtype == f32    ? pool_line<float, IsMax>
         : dtype == bf16 ? pool_line<BFloat16, IsMax>
                         : pool_line<double, IsMax>;
}

Kernel make_pooling(PoolPass pass, const Window& w, bool count_padding, DType dtype) {
  const auto loop = (pass.is_max ? loop_for<true> : loop_for<false>)(pass.spreads, dtype);
  const std::int64_t items =
      w.batch * (pass.spreads ? ceil_div(w.input_channels, kChannelBlock) : w.rows.output);
  const std::int64_t grain =
      grain_for(w.columns.input *
                (pass.spreads ? w.rows.input * kChannelBlock : w.rows.window * w.input_channels));
  return [=, pooling = Pooling{w, count_padding}](const KernelContext& c) {
    c.parallel_for(items, grain, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t item = first; item < last; ++item) loop(c, pooling, item);
    });
  };
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(make_pooling);

Kernel pooling(PoolPass pass, const Window& window, bool count_padding, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(make_pooling)(pass, window, count_padding, dtype);
}

}  // namespace freshet::internal::cpu
#endif
