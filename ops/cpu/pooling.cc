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

/// Work is shared out by image and by this many channels.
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

/// `values` at the first maximum, or else a NaN, of `image`; without `values`, that position.
template <class T>
HWY_INLINE Pack<T> at_maximum(const T* image, const T* values, const Patch& patch,
                              std::int64_t count) {
  using P = Pack<T>;
  P best = P::load(image + patch.first, count);
  P chosen = values != nullptr ? P::load(values + patch.first, count) : P(0);
  P position(0);
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    for (std::int64_t column = 0; column < patch.columns; ++column) {
      const P candidate = P::load(image + patch.at(row, column), count);
      const auto better = hn::Or(candidate > best, is_nan(candidate));
      best = where(better, candidate, best);
      chosen = where(better,
                     values != nullptr ? P::load(values + patch.at(row, column), count) : position,
                     chosen);
      position = position + P(1);
    }
  }
  return chosen;
}

template <class T>
HWY_INLINE Pack<T> sum_over(const T* values, const Patch& patch, std::int64_t count) {
  Pack<T> total(0);
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    for (std::int64_t column = 0; column < patch.columns; ++column)
      total = total + Pack<T>::load(values + patch.at(row, column), count);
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

/// One vector of channels of one window. `pooled` is its offset in the pooled array.
template <class T, bool IsMax, bool Shardings>
HWY_INLINE void pool_patch(const T* in, const T* image, T* out, const Patch& patch,
                           std::int64_t pooled, std::int64_t count, T share) {
  if constexpr (Shardings) {
    spread<T, IsMax>(Pack<T>::load(in + pooled, count) * Pack<T>(share), image, out, patch, count);
  } else if constexpr (IsMax) {
    at_maximum(image, in, patch, count).store(out + pooled, count);
  } else {
    (sum_over(in, patch, count) * Pack<T>(share)).store(out + pooled, count);
  }
}

template <class T, bool IsMax, bool Shardings>
void pool_block(const KernelContext& c, const Window& w, bool count_padding, std::int64_t block) {
  const T* in = c.input<T>(0);
  const T* image = c.input<T>(1);
  T* out = c.output<T>(0);
  const std::int64_t channels = w.input_channels;
  const std::int64_t blocks = ceil_div(channels, kChannelBlock);
  const std::int64_t first = block % blocks * kChannelBlock;
  const std::int64_t last = std::min(first + kChannelBlock, channels);
  const std::int64_t row_stride = w.columns.input * channels;
  const std::int64_t start = block / blocks * w.rows.input * row_stride;
  if constexpr (Shardings) {
    for (std::int64_t at = start; at < start + (w.rows.input * row_stride); at += channels) {
      for (std::int64_t i = first; i < last; i += Pack<T>::kLanes)
        Pack<T>(0).store(out + at + i, last - i);
    }
  }
  std::int64_t pooled = block / blocks * w.rows.output * w.columns.output * channels;
  for (std::int64_t y = 0; y < w.rows.output; ++y) {
    const auto [top, rows] = w.rows.covered(y);
    for (std::int64_t x = 0; x < w.columns.output; ++x, pooled += channels) {
      const auto [left, columns] = w.columns.covered(x);
      const std::int64_t area =
          count_padding ? w.rows.padded(y) * w.columns.padded(x) : rows * columns;
      const T share = IsMax ? 1 : 1 / static_cast<T>(area);
      for (std::int64_t i = first; i < last; i += Pack<T>::kLanes) {
        const Patch patch{start + (top * row_stride) + (left * channels) + i, rows, columns,
                          row_stride, channels};
        pool_patch<T, IsMax, Shardings>(in, image, out, patch, pooled + i, last - i, share);
      }
    }
  }
}

template <class T>
auto block_loop(PoolPass pass) {
  if (pass.is_max) return pass.spreads ? pool_block<T, true, true> : pool_block<T, true, false>;
  return pass.spreads ? pool_block<T, false, true> : pool_block<T, false, false>;
}

Kernel make_pooling(PoolPass pass, const Window& window, bool count_padding, DType dtype) {
  const auto loop = dtype == f32 ? block_loop<float>(pass) : block_loop<double>(pass);
  const std::int64_t blocks = window.batch * ceil_div(window.input_channels, kChannelBlock);
  const std::int64_t grain = grain_for(window.rows.input * window.columns.input * kChannelBlock);
  return [=](const KernelContext& c) {
    c.parallel_for(blocks, grain, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t block = first; block < last; ++block) loop(c, window, count_padding, block);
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
