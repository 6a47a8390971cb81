// The matrix product's loops, compiled for each instruction set and chosen at run time.
//
// A tile of the result, a few rows by two vectors, stays in registers over the whole depth. Its
// rows of A are read through pointers, so a convolution needs no copy of its image.
#include "ops/cpu/products/gemm.h"

#include <algorithm>
#include <cstring>

#include "core/device/cpu/thread_pool.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/gemm.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

using P = Pack<float>;
using Index = std::int64_t;

constexpr Index kPanel = 2 * P::kLanes;
/// As many as the vector registers allow.
constexpr int kRows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 6 : 8;
/// The elements of B that are used together, and should stay in the second-level cache.
constexpr Index kBlockOfB = 64 << 10;
/// Multiplications that repay another thread.
constexpr Index kSplitWork = 1 << 19;

using RowPointers = std::array<const float*, kRows>;

/// A run of the depth: where each row has it, and where in a panel it starts.
struct Segment {
  RowPointers rows;
  Index start;
};

/// A few rows of the result.
struct Strip {
  std::span<const Segment> segments;
  Index depth;  // of a segment
  Index step;   // between the elements of a row of A
  Index b_step;
  std::array<float*, kRows> out;
  int rows;
  bool adds;
};

template <int Vectors, std::size_t... R>
HWY_INLINE void multiply_tile(const Strip& strip, const float* panel, Index first, Index columns,
                              std::index_sequence<R...> /*rows*/) {
  std::array left{(static_cast<void>(R), P(0))...};
  std::array right = left;
  const Index step = strip.step;
  const Index b_step = strip.b_step;

  (hwy::Prefetch(strip.out[R] + first), ...);
  for (const Segment& segment : strip.segments) {
    const std::array a{segment.rows[R]...};
    const float* b = panel + segment.start;
#pragma GCC unroll 4
    for (Index left_over = strip.depth, k = 0; left_over > 0; --left_over, k += step, b += b_step) {
      const P b0 = P::load(b);
      const P b1 = Vectors == 2 ? P::load(b + P::kLanes) : b0;
      ((left[R] = hn::MulAdd(P(a[R][k]).v, b0.v, left[R].v),
        right[R] = Vectors == 2 ? P(hn::MulAdd(P(a[R][k]).v, b1.v, right[R].v)) : right[R]),
       ...);
    }
  }
  if (Vectors == 2 && strip.rows == sizeof...(R) && columns >= kPanel) {
    const std::array out{strip.out[R] + first...};
    if (strip.adds)
      ((left[R] = left[R] + P::load(out[R]), right[R] = right[R] + P::load(out[R] + P::kLanes)),
       ...);
    ((left[R].store(out[R]), right[R].store(out[R] + P::kLanes)), ...);
    return;
  }
  struct Store {
    HWY_INLINE static void put(P sum, float* out, Index count, bool adds) {
      (adds ? sum + P::load(out, count) : sum).store(out, count);
    }
  };
  ((static_cast<int>(R) < strip.rows
        ? (Store::put(left[R], strip.out[R] + first, columns, strip.adds),
           Vectors == 2 ? Store::put(right[R], strip.out[R] + first + P::kLanes,
                                     columns - P::kLanes, strip.adds)
                        : void())
        : void()),
   ...);
}

template <int Rows>
void multiply_rows(const Strip& strip, const float* panels, Index panel_size, Index first,
                   Index last) {
  for (; first < last; first += kPanel, panels += panel_size) {
    if (last - first > P::kLanes) {
      multiply_tile<2>(strip, panels, first, last - first, std::make_index_sequence<Rows>());
    } else {
      multiply_tile<1>(strip, panels, first, last - first, std::make_index_sequence<Rows>());
    }
  }
}

/// The strip's columns from `first` to `last`, whose panels start at `panels`.
void multiply_strip(const Strip& strip, const float* panels, Index panel_size, Index first,
                    Index last) {
  const auto loop = strip.rows > 4   ? multiply_rows<kRows>
                    : strip.rows > 2 ? multiply_rows<4>
                                     : multiply_rows<2>;
  loop(strip, panels, panel_size, first, last);
}

void multiply_dense(const DenseProduct& p) {
  Segment segment{};
  Strip strip{{&segment, 1}, p.depth, p.left.step, p.right.step, {}, 0, p.adds};
  for (Index row = 0; row < p.rows; row += kRows) {
    strip.rows = static_cast<int>(std::min<Index>(kRows, p.rows - row));
    for (int i = 0; i < kRows; ++i) {  // rows past the end repeat the last
      const Index own = std::min(row + i, p.rows - 1);
      segment.rows[i] = p.left.data + (own * p.left.row_pitch);
      strip.out[i] = p.out + (own * p.out_pitch);
    }
    multiply_strip(strip, p.right.data, p.right.panel_pitch, 0, p.columns);
  }
}

/// Copies `rows` rows of `columns` into panels, the last padded with zeros.
void pack_rows(const float* from, Index stride, Index rows, Index columns, float* to,
               Index panel_size) {
  for (Index row = 0; row < rows; ++row, from += stride, to += kPanel) {
    float* panel = to;
    for (Index i = 0; i < columns; i += kPanel, panel += panel_size) {
      const Index rest = columns - i - P::kLanes;
      P::load(from + i, columns - i).store(panel);
      (rest > 0 ? P::load(from + i + P::kLanes, rest) : P(0)).store(panel + P::kLanes);
    }
  }
}

/// One panel from `columns` rows of `depth`.
void pack_transposed(const float* from, Index depth, Index columns, float* panel) {
  using Four = hn::CappedTag<float, 4>;
  if (columns < kPanel) std::fill_n(panel, depth * kPanel, 0.0F);
  const Index whole_columns = hn::MaxLanes(Four()) == 4 ? columns / 4 * 4 : 0;
  const Index whole_depth = depth / 4 * 4;
#if HWY_TARGET != HWY_SCALAR
  for (Index k = 0; k < whole_depth; k += 4) {
    for (Index j = 0; j < whole_columns; j += 4) {
      const float* in = from + (j * depth) + k;
      const Four d;
      const auto a = hn::LoadU(d, in);
      const auto b = hn::LoadU(d, in + depth);
      const auto c = hn::LoadU(d, in + (2 * depth));
      const auto e = hn::LoadU(d, in + (3 * depth));
      float* out = panel + (k * kPanel) + j;
      const auto low_ac = hn::InterleaveLower(d, a, c);
      const auto low_be = hn::InterleaveLower(d, b, e);
      const auto high_ac = hn::InterleaveUpper(d, a, c);
      const auto high_be = hn::InterleaveUpper(d, b, e);
      hn::StoreU(hn::InterleaveLower(d, low_ac, low_be), d, out);
      hn::StoreU(hn::InterleaveUpper(d, low_ac, low_be), d, out + kPanel);
      hn::StoreU(hn::InterleaveLower(d, high_ac, high_be), d, out + (2 * kPanel));
      hn::StoreU(hn::InterleaveUpper(d, high_ac, high_be), d, out + (3 * kPanel));
    }
  }
#endif
  for (Index j = 0; j < columns; ++j) {
    for (Index k = j < whole_columns ? whole_depth : 0; k < depth; ++k)
      panel[(k * kPanel) + j] = from[(j * depth) + k];
  }
}

void pack(const KernelContext& c, const Weights& w, const float* from, float* packed) {
  const Index panel_size = w.taps * w.depth * kPanel;
  if (!w.transposed) {
    c.parallel_for(w.taps * w.depth, grain_for(w.columns), [&](Index first, Index last) {
      pack_rows(from + (first * w.columns), w.columns, last - first, w.columns,
                packed + (first * kPanel), panel_size);
    });
    return;
  }
  const Index panels = ceil_div(w.columns, kPanel);
  c.parallel_for(w.taps * panels, grain_for(w.depth * kPanel), [&](Index i, Index last) {
    for (; i < last; ++i) {
      const Index tap = i / panels;
      const Index column = i % panels * kPanel;
      pack_transposed(from + (((tap * w.columns) + column) * w.depth), w.depth,
                      std::min(kPanel, w.columns - column),
                      packed + (i % panels * panel_size) + (tap * w.depth * kPanel));
    }
  });
}

/// A row of the patches.
struct Position {
  Position(const Patches& patches, Index row)
      : image(row / (patches.grid.height * patches.grid.width)),
        y(row / patches.grid.width % patches.grid.height),
        x(row % patches.grid.width) {}

  void advance(const Patches& patches) {
    if (++x < patches.grid.width) return;
    x = 0;
    if (++y < patches.grid.height) return;
    y = 0;
    ++image;
  }

  Index image;
  Index y;
  Index x;
};

/// Where some rows' windows lie in the source.
template <std::size_t N>
struct Windows {
  HWY_INLINE void set(std::size_t i, const Patches& patches, const Position& at) {
    y[i] = static_cast<std::uint64_t>(at.y * patches.stride.height);
    x[i] = static_cast<std::uint64_t>(at.x * patches.stride.width);
    offset[i] = ((((at.image * patches.source.height) + y[i]) * patches.source.width) + x[i]) *
                patches.channels * sizeof(float);
  }

  /// Points at each row's pixel under the tap, or at `outside`. Gives whether any is inside. The
  /// arithmetic is unsigned, which makes one comparison of two and lets the loop be vectorized.
  HWY_INLINE bool point(const Patches& patches, const Tap& tap, const float* source,
                        const float* outside, std::array<const float*, N>& pixels) const {
    const Index shift = ((tap.y * patches.source.width) + tap.x) * patches.channels;
    const std::uint64_t base = reinterpret_cast<std::uintptr_t>(source) + (shift * sizeof(float));
    const std::uint64_t otherwise = reinterpret_cast<std::uintptr_t>(outside);
    const auto [down, across] = std::pair<std::uint64_t, std::uint64_t>(tap.y, tap.x);
    const auto [height, width] =
        std::pair<std::uint64_t, std::uint64_t>(patches.source.height, patches.source.width);
    std::array<std::uintptr_t, N> addresses;
    std::uint64_t any = 0;
#pragma GCC unroll 1
    for (std::size_t i = 0; i < N; ++i) {
      const std::uint64_t inside =
          (y[i] + down < height ? ~0ULL : 0) & (x[i] + across < width ? ~0ULL : 0);
      addresses[i] = ((base + offset[i]) & inside) | (otherwise & ~inside);
      any |= inside;
    }
    std::memcpy(pixels.data(), addresses.data(), sizeof(addresses));
    return any != 0;
  }

  std::array<std::uint64_t, N> y;
  std::array<std::uint64_t, N> x;
  std::array<std::uint64_t, N> offset;
};

struct Product {
  const Patches& patches;
  const float* source;
  const Weights& weights;
  const float* packed;
  const Targets& targets;
  float* out;
  const float* zeros;
};

void multiply_block(const Product& p, Index first_row, Index last_row, Index first, Index last,
                    Segment* segments) {
  const Index panel_size = p.weights.taps * p.weights.depth * kPanel;
  if (p.patches.is_matrix) {
    const Index depth = p.patches.channels;
    return multiply_dense({{p.source + (first_row * depth), depth, 1},
                           {p.packed + (first / kPanel * panel_size), kPanel, panel_size},
                           p.out + (first_row * p.targets.x) + first,
                           p.targets.x,
                           last_row - first_row,
                           depth,
                           last - first,
                           false});
  }
  Position at(p.patches, first_row);
  Windows<kRows> windows;
  Strip strip{.segments = {},
              .depth = p.patches.channels,
              .step = 1,
              .b_step = kPanel,
              .out = {},
              .rows = 0,
              .adds = false};
  for (Index row = first_row; row < last_row; row += kRows) {
    strip.rows = static_cast<int>(std::min<Index>(kRows, last_row - row));
    for (int i = 0; i < kRows; ++i) {  // rows past the end repeat the last
      windows.set(i, p.patches, at);
      strip.out[i] = p.out + p.targets.offset + (at.image * p.targets.image) +
                     (at.y * p.targets.y) + (at.x * p.targets.x);
      if (row + i + 1 < last_row) at.advance(p.patches);
    }
    Segment* next = segments;
    for (const Tap& tap : p.patches.taps) {
      next->start = tap.index * p.weights.depth * kPanel;
      if (windows.point(p.patches, tap, p.source, p.zeros, next->rows)) ++next;
    }
    strip.segments = {segments, next};
    multiply_strip(strip, p.packed + (first / kPanel * panel_size), panel_size, first, last);
  }
}

/// How many threads that many multiplications are worth.
Index parts_for(const KernelContext& c, Index rows, Index depth, Index columns) {
  const double work = static_cast<double>(rows * depth) * static_cast<double>(columns);
  return static_cast<Index>(std::clamp<double>(work / kSplitWork, 1, c.call().pool->threads()));
}

/// The width, in whole panels, of at least `blocks` nearly equal blocks.
Index block_width(Index columns, Index blocks) {
  return ceil_div(ceil_div(columns, kPanel), blocks) * kPanel;
}

void multiply(const KernelContext& c, const Patches& patches, const float* source,
              const Weights& weights, const float* packed, const Targets& targets, float* out) {
  constexpr Index kFewStrips = 8;
  const Index columns = weights.columns;
  const Index strips = ceil_div(patches.rows(), kRows);
  const Index parts = parts_for(c, patches.rows(), patches.depth(), columns);
  // With few rows, each thread gets columns of its own, and in a loop keeps them in its cache.
  const bool by_columns = strips < kFewStrips * parts;
  const Index fitting = std::max<Index>(ceil_div(patches.depth() * columns, kBlockOfB), 1);
  const Index width = block_width(columns, by_columns ? ceil_div(fitting, parts) * parts : fitting);
  const Index tasks = ceil_div(columns, width) * strips;
  const std::vector<float> zeros(patches.is_matrix ? 0 : patches.channels);
  const Product product{patches, source, weights, packed, targets, out, zeros.data()};
  const Index grain = parts == 1 || by_columns ? std::max<Index>(tasks / parts, 1) : 1;
  c.parallel_for(tasks, grain, [&](Index task, Index last) {
    Segment single;
    std::vector<Segment> several(patches.taps.size() > 1 ? patches.taps.size() : 0);
    while (task < last) {
      const Index column = task / strips * width;
      const Index strip = task % strips;
      const Index count = std::min(strips - strip, last - task);
      multiply_block(product, strip * kRows, std::min((strip + count) * kRows, patches.rows()),
                     column, std::min(column + width, columns),
                     several.empty() ? &single : several.data());
      task += count;
    }
  });
}

// The transposed product takes this many rows of both at a time, and copies this many columns of
// the patches together. Rows that are short enough are not copied.
constexpr Index kChunk = 128;
constexpr Index kBand = 96;
constexpr Index kShortRow = 192;

/// Rows that lie far apart are more than the hardware foresees.
constexpr Index kRowsAhead = 8;

HWY_INLINE void prefetch(const float* row, Index first, Index count) {
  constexpr Index kLine = 16;
  for (Index i = 0; i < count && row != nullptr; i += kLine) hwy::Prefetch(row + first + i);
}

/// Copies columns `first` to `last` of `count` rows of the patches.
void copy_band(const Patches& patches, const float* source, const Windows<kChunk>& windows,
               Index count, Index first, Index last, float* band) {
  std::array<const float*, kChunk> pixels;
  while (first < last) {
    const Index channel = first % patches.channels;
    const Index length = std::min(patches.channels - channel, last - first);
    windows.point(patches, patches.taps[first / patches.channels], source, nullptr, pixels);
    for (Index row = 0; row < count && length == 1; ++row)
      band[row * kBand] = pixels[row] != nullptr ? pixels[row][channel] : 0;
    for (Index row = 0; row < count && length > 1; ++row) {
      prefetch(pixels[std::min(row + kRowsAhead, count - 1)], channel, length);
      for (Index i = 0; i < length; i += P::kLanes) {
        (pixels[row] != nullptr ? P::load(pixels[row] + channel + i, length - i) : P(0))
            .store(band + (row * kBand) + i, length - i);
      }
    }
    first += length;
    band += length;
  }
}

struct Interval {
  Index first;
  Index last;
};

void multiply_transposed_part(const KernelContext& c, const Patches& patches, const float* source,
                              const float* right, Index columns, Interval rows, Interval depth,
                              Interval wanted, float* out) {
  const Index width = block_width(wanted.last - wanted.first,
                                  ceil_div((wanted.last - wanted.first) * kChunk, kBlockOfB));
  const Tensor scratch = c.allocate(f32, {kChunk, width + kBand});
  float* panels = raw<float>(scratch);
  float* band = panels + (kChunk * width);
  const bool copies_left = !patches.is_matrix || patches.channels > kShortRow;
  const bool copies_right = columns % P::kLanes != 0 || columns > kShortRow / 2;
  const Index step = copies_left ? kBand : patches.channels;
  Windows<kChunk> windows{};
  for (Index column = wanted.first; column < wanted.last; column += width) {
    const Index length = std::min(width, wanted.last - column);
    Position at(patches, rows.first);
    for (Index row = rows.first; row < rows.last; row += kChunk) {
      const Index count = std::min(kChunk, rows.last - row);
      for (Index i = 0; i < count && copies_left; ++i, at.advance(patches))
        windows.set(i, patches, at);
      DenseProduct::Right b{right + (row * columns) + column, columns, kPanel};
      if (copies_right) {
        pack_rows(b.data, columns, count, length, panels, count * kPanel);
        b = {panels, kPanel, count * kPanel};
      }
      for (Index k = depth.first; k < depth.last; k += step) {
        const Index end = std::min(k + step, depth.last);
        if (copies_left) copy_band(patches, source, windows, count, k, end, band);
        multiply_dense({{copies_left ? band : source + (row * step) + k, 1, step},
                        b,
                        out + (k * columns) + column,
                        columns,
                        end - k,
                        count,
                        length,
                        row > rows.first});
      }
    }
  }
}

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

void multiply_transposed(const KernelContext& c, const Patches& patches, const float* source,
                         const float* right, Index columns, float* out) {
  using Side = Sharing::Side;
  const Index size = patches.depth() * columns;
  const Sharing sharing(c, patches.rows(), patches.depth(), columns);
  // Parts of the rows each have a sum of their own, and those are added up in order.
  const Index sums = sharing.side == Side::rows ? sharing.parts - 1 : 0;
  const Tensor others = c.allocate(f32, {sums, size});
  c.parallel_for(sharing.parts, 1, [&](Index part, Index last) {
    for (; part < last; ++part) {
      multiply_transposed_part(
          c, patches, source, right, columns, sharing.of(Side::rows, patches.rows(), 1, part),
          sharing.of(Side::depth, patches.depth(), kRows, part),
          sharing.of(Side::columns, columns, kPanel, part),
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

Gemm loops() { return {kRows, kPanel, multiply_dense, pack, multiply, multiply_transposed}; }

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(loops);

Gemm gemm() { return HWY_DYNAMIC_DISPATCH(loops)(); }

}  // namespace freshet::internal::cpu
#endif
