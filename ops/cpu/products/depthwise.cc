// Convolution of each channel by itself, a few pixels by two vectors of channels at a time.
#include <algorithm>

#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/products/gemm.h"
#include "ops/cpu/reduce_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/depthwise.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/products/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

template <class T, int Vectors, bool IsWhole, std::size_t... R>
HWY_INLINE void convolve_tile(const Strip& strip, const float* weights, Index channels, Index first,
                              const Epilogue& epilogue, std::index_sequence<R...> rows) {
  const Index count = IsWhole ? P::kLanes : channels - first;
  std::array left{(static_cast<void>(R), P(0))...};
  std::array right = left;  // NOLINT(misc-const-correctness): only two vectors change it
  for (const Segment& segment : strip.segments) {
    const std::array x{reinterpret_cast<const T*>(segment.rows[R]) + first...};
    const float* tap = weights + (segment.tap * channels) + first;
    const P w0 = P::load(tap, count);
    ((left[R] = hn::MulAdd(load(x[R], count).v, w0.v, left[R].v)), ...);
    if constexpr (Vectors == 2) {
      const P w1 = P::load(tap + P::kLanes);
      ((right[R] = hn::MulAdd(load(x[R] + P::kLanes, count).v, w1.v, right[R].v)), ...);
    }
  }
  put_tile<false, Vectors>(left, right, strip, epilogue, first,
                           Vectors * std::min(count, P::kLanes), rows);
}

template <class T>
void convolve_strip(const Strip& strip, const float* weights, Index channels,
                    const Epilogue& epilogue) {
  constexpr auto kAll = std::make_index_sequence<kRows>();
  Index first = 0;
  for (; first + kPanel <= channels; first += kPanel)
    convolve_tile<T, 2, true>(strip, weights, channels, first, epilogue, kAll);
  for (; first < channels; first += P::kLanes)
    convolve_tile<T, 1, false>(strip, weights, channels, first, epilogue, kAll);
}

void convolve(const KernelContext& c, const Patches& patches, const Tensor& source,
              const float* weights, const Targets& targets, const Epilogue& epilogue) {
  const auto loop = source.dtype() == f32 ? convolve_strip<float> : convolve_strip<BFloat16>;
  const auto pixel_bytes = static_cast<Index>(patches.channels * size_of(source.dtype()));
  c.parallel_for(ceil_div(patches.rows(), kRows), grain_for(kRows * patches.depth() / 8),
                 [&](Index first, Index last) {
                   Strips(patches, raw<void>(source), pixel_bytes, targets, 1)
                       .for_each(first * kRows, std::min(last * kRows, patches.rows()), kRows,
                                 [&](const Strip& strip) {
                                   loop(strip, weights, patches.channels, epilogue);
                                 });
                 });
}

template <class T, std::size_t... R>
HWY_INLINE void correlate_vector(const Strip& strip, const T* right, Index channels, Index first,
                                 Index count, float* sums, std::index_sequence<R...> /*rows*/) {
  const std::array g{
      (static_cast<int>(R) < strip.rows ? load(right + strip.at[R] + first, count) : P(0))...};
  for (const Segment& segment : strip.segments) {
    float* tap = sums + (segment.tap * channels) + first;
    std::array both{P::load(tap, count), P(0)};
    ((both[R % 2] = hn::MulAdd(load(reinterpret_cast<const T*>(segment.rows[R]) + first, count).v,
                               g[R].v, both[R % 2].v)),
     ...);
    (both[0] + both[1]).store(tap, count);
  }
}

template <class T>
void correlate_strip(const Strip& strip, const void* right, Index channels, float* sums) {
  constexpr auto kAll = std::make_index_sequence<kRows>();
  const T* own = static_cast<const T*>(right);
  Index first = 0;
  for (; first + P::kLanes <= channels; first += P::kLanes)
    correlate_vector(strip, own, channels, first, P::kLanes, sums, kAll);
  if (first < channels) correlate_vector(strip, own, channels, first, channels - first, sums, kAll);
}

/// Each block of rows has sums of its own, so that the bits do not depend on the threads.
void correlate(const KernelContext& c, const Patches& patches, const Tensor& source,
               const Tensor& right, float* out) {
  constexpr Index kMostBlocks = 64;
  const auto loop = source.dtype() == f32 ? correlate_strip<float> : correlate_strip<BFloat16>;
  const Index channels = patches.channels;
  const Index block = std::max<Index>(ceil_div(patches.rows(), kMostBlocks * kRows), 16) * kRows;
  const Index blocks = ceil_div(patches.rows(), block);
  const Index size = patches.depth();
  const Tensor partial = c.allocate(f32, {blocks, size});
  const Targets dense{patches.grid.height * patches.grid.width * channels,
                      patches.grid.width * channels, channels};
  c.parallel_for(blocks, grain_for(block * size / 8), [&](Index i, Index last) {
    Strips strips(patches, raw<void>(source),
                  static_cast<Index>(channels * size_of(source.dtype())), dense, 1);
    for (; i < last; ++i) {
      float* sums = raw<float>(partial) + (i * size);
      std::fill_n(sums, size, 0.0F);
      strips.for_each(i * block, std::min((i + 1) * block, patches.rows()), kRows,
                      [&](const Strip& strip) { loop(strip, raw<void>(right), channels, sums); });
    }
  });
  reduce_loops(float{}).folds[0](raw<float>(partial), blocks, size, out);
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(convolve);
HWY_EXPORT(correlate);

void multiply_depthwise(const KernelContext& c, const Patches& patches, const Tensor& source,
                        const float* weights, const Targets& targets, const Epilogue& epilogue) {
  HWY_DYNAMIC_DISPATCH(convolve)(c, patches, source, weights, targets, epilogue);
}

void multiply_depthwise_transposed(const KernelContext& c, const Patches& patches,
                                   const Tensor& source, const Tensor& right, float* out) {
  HWY_DYNAMIC_DISPATCH(correlate)(c, patches, source, right, out);
}

}  // namespace freshet::internal::cpu
#endif
