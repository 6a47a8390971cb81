// Packing operands into words and panels; and the transposed product, which packs both as it goes.
#include <algorithm>

#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/products/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/packing.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/products/strips-inl.h"
#include "ops/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

/// The rows that one word holds an element of, each. A null one is zeros.
template <class T, bool IsPaired>
struct Rows {
  static constexpr Index kCount = IsPaired ? 2 : 1;

  HWY_INLINE P words(Index column, Index count) const {
    if constexpr (IsPaired) {
      const auto low = first != nullptr ? load_halves(first + column, count) : hn::Zero(Words());
      const auto high = second != nullptr ? load_halves(second + column, count) : hn::Zero(Words());
      return hn::BitCast(P::Tag(), hn::Or(low, hn::ShiftLeft<16>(high)));
    } else {
      return first != nullptr ? load(first + column, count) : P(0);
    }
  }

  const T* first;
  const T* second;
};

/// Copies `rows` rows of `columns` into panels, the last padded with zeros.
template <class T, bool IsPaired>
void pack_rows(const T* from, Index stride, Index rows, Index columns, float* to,
               Index panel_size) {
  using Both = Rows<T, IsPaired>;
  for (Index row = 0; row < rows; row += Both::kCount, to += kPanel) {
    const Both both{from + (row * stride), row + 1 < rows ? from + ((row + 1) * stride) : nullptr};
    float* panel = to;
    Index i = 0;
    for (; i + kPanel <= columns; i += kPanel, panel += panel_size) {
      both.words(i, P::kLanes).store(panel);
      both.words(i + P::kLanes, P::kLanes).store(panel + P::kLanes);
    }
    if (i == columns) continue;
    const Index rest = columns - i - P::kLanes;
    both.words(i, columns - i).store(panel);
    (rest > 0 ? both.words(i + P::kLanes, rest) : P(0)).store(panel + P::kLanes);
  }
}

/// One panel from `columns` rows of `depth`.
void pack_transposed(const float* from, Index depth, Index columns, float* panel) {
  if (columns < kPanel) std::fill_n(panel, depth * kPanel, 0.0F);
  transpose(from, depth, columns, depth, panel, kPanel);
}

template <class T>
void pack_typed(const KernelContext& c, const Weights& w, const T* from, float* packed) {
  const Index words = w.words();
  const Index panel_size = w.taps * words * kPanel;
  if (!w.transposed) {
    const Index each = w.is_paired ? 2 : 1;
    c.parallel_for(w.taps * words, grain_for(w.columns), [&](Index first, Index last) {
      (w.is_paired ? pack_rows<T, true> : pack_rows<T, false>)(from + (first * each * w.columns),
                                                               w.columns, (last - first) * each,
                                                               w.columns, packed + (first * kPanel),
                                                               panel_size);
    });
    return;
  }
  // Along a row, neighbours in bf16 are words already.
  const bool converts = w.is_paired == std::is_same_v<T, float>;
  const Converter convert = w.is_paired ? vector_converter(f32, bf16) : vector_converter(bf16, f32);
  const Index panels = ceil_div(w.columns, kPanel);
  c.parallel_for(w.taps * panels, grain_for(words * kPanel), [&](Index i, Index last) {
    const Tensor converted = converts ? scratch(c, f32, {kPanel, words}) : Tensor();
    for (; i < last; ++i) {
      const Index tap = i / panels;
      const Index column = i % panels * kPanel;
      const Index count = std::min(kPanel, w.columns - column);
      const T* rows = from + (((tap * w.columns) + column) * w.depth);
      if (converts) convert(rows, raw<float>(converted), count * w.depth);
      pack_transposed(converts ? raw<float>(converted) : reinterpret_cast<const float*>(rows),
                      words, count, packed + (i % panels * panel_size) + (tap * words * kPanel));
    }
  });
}

void pack_weights(const KernelContext& c, const Weights& w, const Tensor& from, float* packed) {
  from.dtype() == f32 ? pack_typed(c, w, raw<float>(from), packed)
                      : pack_typed(c, w, raw<BFloat16>(from), packed);
}

/// The words of the depth that the transposed product takes at a time.
constexpr Index kChunk = 128;

struct Interval {
  Index first;
  Index last;
};

/// The side of the transposed product that threads share, and in how many parts.
struct Sharing {
  enum class Side : std::uint8_t { rows, depth, columns };

  Sharing(const KernelContext& c, Index rows, Index depth, Index columns)
      : side(depth >= columns ? Side::depth : Side::columns),
        parts(parts_for(c, rows, depth, columns)) {
    const Index longer = std::max(depth, columns);
    if (rows > 2 * std::max(longer, kChunk)) {
      side = Side::rows;
      parts = std::min(parts, rows / kChunk);
      return;
    }
    parts = std::min(parts, ceil_div(longer, side == Side::depth ? kRows : kPanel));
    // Wide parts are cut again, so that a thread that comes late from another node can still help.
    constexpr Index kWidePart = 128;
    if (parts > 1) parts *= std::clamp<Index>(longer / (parts * kWidePart), 1, 4);
  }

  /// A part's share of one side, in whole units.
  Interval of(Side wanted, Index size, Index unit, Index part) const {
    if (wanted != side) return {0, size};
    const Index units = ceil_div(size, unit);
    return {std::min(units * part / parts * unit, size),
            std::min(units * (part + 1) / parts * unit, size)};
  }

  Side side;
  Index parts;
};

/// The transposed product takes a chunk of the rows of both operands at a time, and copies a band
/// of the patches' columns together. Rows of f32 that are short enough are not copied.
template <class T, bool IsPaired>
class Transposed {
 public:
  Transposed(const Patches& patches, const Tensor& source, const Tensor& right, Index columns)
      : patches_(patches), source_(raw<T>(source)), right_(raw<T>(right)), columns_(columns) {}

  void operator()(const KernelContext& c, float* out) const {
    using Side = Sharing::Side;
    const Index size = patches_.depth() * columns_;
    const Sharing sharing(c, patches_.rows(), patches_.depth(), columns_);
    // Parts of the rows each have a sum of their own, and those are added up in order.
    const Index sums = sharing.side == Side::rows ? sharing.parts - 1 : 0;
    const Tensor others = c.allocate(f32, {sums, size});
    c.parallel_for(sharing.parts, 1, [&](Index part, Index last) {
      for (; part < last; ++part) {
        multiply_part(c, sharing.of(Side::rows, patches_.rows(), 1, part),
                      sharing.of(Side::depth, patches_.depth(), kRows, part),
                      sharing.of(Side::columns, columns_, kPanel, part),
                      sums > 0 && part > 0 ? raw<float>(others) + ((part - 1) * size) : out);
      }
    });
    c.parallel_for(sums > 0 ? size : 0, kGrain, [&](Index first, Index last) {
      for (Index sum = 0; sum < sums; ++sum) {
        const float* other = raw<float>(others) + (sum * size);
        for (Index i = first; i < last; ++i) out[i] += other[i];
      }
    });
  }

 private:
  using Both = Rows<T, IsPaired>;
  static constexpr Index kHeight = kChunk * Both::kCount;
  static constexpr Index kBand = 96;
  static constexpr Index kShortRow = std::is_same_v<T, float> ? 192 : 0;

  /// Copies columns `first` to `last` of `count` rows of the patches.
  void copy_band(const Windows<kHeight>& windows, Index count, Index first, Index last,
                 float* band) const {
    // Rows that lie far apart are more than the hardware foresees.
    constexpr Index kRowsAhead = 8;
    constexpr Index kLine = 64 / sizeof(T);
    std::array<const T*, kHeight> pixels;
    while (first < last) {
      const Index channel = first % patches_.channels;
      const Index length = std::min(patches_.channels - channel, last - first);
      windows.point(patches_, patches_.taps[first / patches_.channels], source_, nullptr, pixels);
      float* to = band;
      for (Index row = 0; row < count; row += Both::kCount, to += kBand) {
        for (Index next = row + kRowsAhead; next < std::min(row + kRowsAhead + Both::kCount, count);
             ++next) {
          for (Index i = 0; i < length && pixels[next] != nullptr; i += kLine)
            hwy::Prefetch(pixels[next] + channel + i);
        }
        const Both both{pixels[row], row + 1 < count ? pixels[row + 1] : nullptr};
        for (Index i = 0; i < length; i += P::kLanes)
          both.words(channel + i, length - i).store(to + i, length - i);
      }
      first += length;
      band += length;
    }
  }

  /// The same for few channels, a run of taps at a time.
  void copy_runs(const Windows<kHeight>& windows, Index count, Index first, Index last,
                 float* band) const {
    const Index channels = patches_.channels;
    const Index size = patches_.run * channels;
    std::array<const T*, kHeight> starts;
    std::array<const T*, kHeight> ends;
    std::array<std::array<T, kBand>, 2> at_edge;
    while (first < last) {
      const Index offset = first % size;
      const Index length = std::min(size - offset, last - first);
      const Tap* taps = &patches_.taps[first / size * patches_.run];
      windows.point(patches_, taps[0], source_, nullptr, starts);
      windows.point(patches_, taps[patches_.run - 1], source_, nullptr, ends);
      const auto part_of = [&](Index row) -> const T* {
        if (starts[row] != nullptr && ends[row] != nullptr) return starts[row] + offset;
        if (windows.y[row] + taps->y >= static_cast<std::uint64_t>(patches_.source.height))
          return nullptr;
        const Index x = static_cast<Index>(windows.x[row]) + taps->x;
        const auto pixel = static_cast<Index>(windows.offset[row] / sizeof(T)) +
                           (((taps->y * patches_.source.width) + taps->x) * channels);
        for (Index i = offset; i < offset + length; ++i)
          at_edge[row % 2][i - offset] =
              i >= -x * channels && i < (patches_.source.width - x) * channels ? source_[pixel + i]
                                                                               : T();
        return at_edge[row % 2].data();
      };
      float* to = band;
      for (Index row = 0; row < count; row += Both::kCount, to += kBand) {
        const Both both{part_of(row), IsPaired && row + 1 < count ? part_of(row + 1) : nullptr};
        for (Index i = 0; i < length; i += P::kLanes)
          both.words(i, length - i).store(to + i, length - i);
      }
      first += length;
      band += length;
    }
  }

  void find_windows(Windows<kHeight>& windows, Index count, Position& at) const {
    for (Index i = 0; i < count; ++i, at.advance(patches_)) windows.set(i, patches_, at);
  }

  const float* copy_left(Windows<kHeight>& windows, Index count, Index first, Index last,
                         float* band) const {
    patches_.run > 1 && patches_.channels <= P::kLanes
        ? copy_runs(windows, count, first, last, band)
        : copy_band(windows, count, first, last, band);
    return band;
  }

  void multiply_part(const KernelContext& c, Interval rows, Interval depth, Interval wanted,
                     float* out) const {
    const Index width = block_width(wanted.last - wanted.first,
                                    ceil_div((wanted.last - wanted.first) * kChunk, kBlockOfB));
    const Tensor room = scratch(c, f32, {kChunk, width + kBand});
    float* panels = raw<float>(room);
    float* band = panels + (kChunk * width);
    const bool copies_left = !patches_.is_matrix || patches_.channels > kShortRow;
    const bool copies_right = columns_ % P::kLanes != 0 || columns_ > kShortRow / 2;
    const Index step = copies_left ? kBand : patches_.channels;
    const auto as_words = [](const T* elements) {
      return reinterpret_cast<const float*>(elements);
    };
    Windows<kHeight> windows{patches_.channels * sizeof(T)};
    for (Index column = wanted.first; column < wanted.last; column += width) {
      const Index length = std::min(width, wanted.last - column);
      Position at(patches_, rows.first);
      for (Index row = rows.first; row < rows.last; row += kHeight) {
        const Index count = std::min(kHeight, rows.last - row);
        const Index words = ceil_div(count, Both::kCount);
        if (copies_left) find_windows(windows, count, at);
        const T* right = right_ + (row * columns_) + column;
        if (copies_right)
          pack_rows<T, IsPaired>(right, columns_, count, length, panels, words * kPanel);
        const auto b = copies_right ? DenseProduct::Right{panels, kPanel, words * kPanel}
                                    : DenseProduct::Right{as_words(right), columns_, kPanel};
        for (Index k = depth.first; k < depth.last; k += step) {
          const Index end = std::min(k + step, depth.last);
          const float* left = copies_left ? copy_left(windows, count, k, end, band)
                                          : as_words(source_ + (row * step) + k);
          loops_.multiply_dense({{left, 1, step},
                                 b,
                                 out + (k * columns_) + column,
                                 columns_,
                                 end - k,
                                 words,
                                 length,
                                 row > rows.first,
                                 IsPaired});
        }
      }
    }
  }

  Gemm loops_ = gemm();
  const Patches& patches_;
  const T* source_;
  const T* right_;
  Index columns_;
};

void transposed_product(const KernelContext& c, const Patches& patches, const Tensor& source,
                        const Tensor& right, Index columns, float* out) {
  if (source.dtype() == f32)
    return Transposed<float, false>(patches, source, right, columns)(c, out);
  if (gemm().has_pairs) return Transposed<BFloat16, true>(patches, source, right, columns)(c, out);
  Transposed<BFloat16, false>(patches, source, right, columns)(c, out);
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(pack_weights);
HWY_EXPORT(transposed_product);

Weights Weights::of(const Shape& shape, bool transposed, DType dtype) {
  const std::int64_t depth = shape[transposed ? -1 : -2];
  return {shape.axes(0, shape.rank() - 2).elements(), depth, shape[transposed ? -2 : -1],
          transposed, dtype == bf16 && depth % 2 == 0 && (gemm().has_pairs || shape.rank() == 2)};
}

bool Weights::takes_pairs() const { return is_paired && gemm().has_pairs; }

Type Weights::packed_type() const {
  return {is_paired ? bf16 : f32, {ceil_div(columns, gemm().panel) * gemm().panel * taps * depth}};
}

void pack(const KernelContext& c, const Weights& weights, const Tensor& from, float* packed) {
  HWY_DYNAMIC_DISPATCH(pack_weights)(c, weights, from, packed);
}

void unpack(const Weights& w, const Tensor& packed, const Tensor& to) {
  const std::int64_t panel = gemm().panel;
  const std::int64_t each = w.is_paired ? 2 : 1;
  const Tensor same = packed.to(to.dtype());
  const std::int64_t pitch = w.transposed ? w.depth : 1;
  const auto copy = [&]<class T>(const T* from, T* out) {
    for (std::int64_t column = 0; column < w.columns; column += panel) {
      const std::int64_t count = std::min(panel, w.columns - column);
      for (std::int64_t row = 0; row < w.taps * w.depth; ++row) {
        const T* source =
            from + (((column * w.taps * w.words()) + (row / each * panel)) * each) + (row % each);
        T* target = out + (column * pitch) +
                    (w.transposed ? (row / w.depth * w.columns * w.depth) + (row % w.depth)
                                  : row * w.columns);
        for (std::int64_t i = 0; i < count; ++i) target[i * pitch] = source[i * each];
      }
    }
  };
  to.dtype() == f32 ? copy(raw<float>(same), raw<float>(to))
                    : copy(raw<std::uint16_t>(same), raw<std::uint16_t>(to));
}

void multiply_transposed(const KernelContext& c, const Patches& patches, const Tensor& source,
                         const Tensor& right, std::int64_t columns, float* out) {
  HWY_DYNAMIC_DISPATCH(transposed_product)(c, patches, source, right, columns, out);
}

}  // namespace freshet::internal::cpu
#endif
