// How the loops of products walk over patches. Included once for each target.
#if defined(FRESHET_OPS_CPU_PRODUCTS_STRIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FRESHET_OPS_CPU_PRODUCTS_STRIPS_INL_H
#undef FRESHET_OPS_CPU_PRODUCTS_STRIPS_INL_H
#else
#define FRESHET_OPS_CPU_PRODUCTS_STRIPS_INL_H
#endif

#include <cstring>

#include "core/device/cpu/thread_pool.h"
#include "core/tensor/shapes.h"
#include "ops/cpu/pack-inl.h"
#include "ops/cpu/products/gemm.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {

using P = Pack<float>;
using Index = std::int64_t;

constexpr Index kPanel = 2 * P::kLanes;
/// As many as the vector registers allow.
constexpr int kRows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 6 : 8;
constexpr bool kMayHavePairs = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;
/// The words of B that are used together, and should stay in the second-level cache.
constexpr Index kBlockOfB = 64 << 10;

/// A run of the depth: where each row has it, and which of the filter's taps it starts at.
struct Segment {
  std::array<const float*, kRows> rows;
  Index tap;
};

/// A few rows of the result. Those past the end repeat the last.
struct Strip {
  std::span<const Segment> segments{};
  /// The taps in a segment.
  Index run = 1;
  /// Which element of the result each starts at.
  std::array<Index, kRows> at{};
  int rows = 0;
};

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
    offset[i] =
        ((((at.image * patches.source.height) + y[i]) * patches.source.width) + x[i]) * pixel_bytes;
  }

  /// Points at each row's pixel under the tap, or at `outside`. Gives whether any is inside. The
  /// arithmetic is unsigned, which makes one comparison of two and lets the loop be vectorized.
  template <class T>
  HWY_INLINE bool point(const Patches& patches, const Tap& tap, const void* source,
                        const void* outside, std::array<const T*, N>& pixels) const {
    const Index shift = (tap.y * patches.source.width) + tap.x;
    const std::uint64_t base = reinterpret_cast<std::uintptr_t>(source) + (shift * pixel_bytes);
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

  std::uint64_t pixel_bytes;
  std::array<std::uint64_t, N> y{};
  std::array<std::uint64_t, N> x{};
  std::array<std::uint64_t, N> offset{};
};

/// Cuts patches into strips, for one thread.
class Strips {
 public:
  /// `run` is 1, or that of the patches.
  Strips(const Patches& patches, const void* source, Index pixel_bytes, const Targets& targets,
         Index run)
      : patches_(patches),
        source_(source),
        targets_(targets),
        run_(run),
        windows_{static_cast<std::uint64_t>(pixel_bytes)},
        zeros_(patches.is_matrix ? 0 : ceil_div(run * pixel_bytes, 4)),
        several_(patches.is_matrix ? 0 : patches.taps.size()) {}

  template <class Body>
  HWY_INLINE void for_each(Index first, Index last, Index height, const Body& body) {
    Strip strip;
    for (Index row = first; row < last; row += height) {
      strip.rows = static_cast<int>(std::min(height, last - row));
      if (patches_.is_matrix) {
        of_matrix(row, strip);
      } else {
        row == first || strip.rows<height || height> patches_.grid.width ? place(row, strip)
                                                                         : move_on(strip);
        find_segments(strip);
      }
      body(strip);
    }
  }

 private:
  HWY_INLINE void of_matrix(Index row, Strip& strip) {
    for (int i = 0; i < kRows; ++i) {
      const Index own = row + std::min(i, strip.rows - 1);
      single_.rows[i] = reinterpret_cast<const float*>(static_cast<const std::byte*>(source_) +
                                                       (own * windows_.pixel_bytes));
      strip.at[i] = own * targets_.x;
    }
    strip.segments = {&single_, 1};
  }

  HWY_INLINE void place(Index row, Strip& strip) {
    Position at(patches_, row);
    for (int i = 0; i < kRows; ++i) {
      windows_.set(i, patches_, at);
      strip.at[i] =
          targets_.offset + (at.image * targets_.image) + (at.y * targets_.y) + (at.x * targets_.x);
      if (i + 1 < strip.rows) at.advance(patches_);
    }
  }

  /// Moves each row on by the strip's height, which is at most a line. It becomes vector code.
  HWY_INLINE void move_on(Strip& strip) {
    using Word = std::uint64_t;
    const auto [lines, columns] = patches_.grid;
    const Word across = strip.rows * patches_.stride.width;
    const Word width = columns * patches_.stride.width;
    const Word down = patches_.stride.height;
    const Word height = lines * down;
    const Word line = patches_.source.width * windows_.pixel_bytes;
    // What a step adds to the source's offset and to the target's: always, at the end of a line,
    // and at that of an image.
    const std::array<Word, 3> bytes{across * windows_.pixel_bytes,
                                    (down * line) - (width * windows_.pixel_bytes),
                                    (patches_.source.height - height) * line};
    const std::array<Index, 3> elements{strip.rows * targets_.x,
                                        targets_.y - (columns * targets_.x),
                                        targets_.image - (lines * targets_.y)};
#pragma GCC unroll 1
    for (int i = 0; i < kRows; ++i) {
      const Word x = windows_.x[i] + across;
      const Word y = windows_.y[i] + (x >= width ? down : 0);
      windows_.x[i] = x - (x >= width ? width : 0);
      windows_.y[i] = y >= height ? 0 : y;
      windows_.offset[i] += bytes[0] + (x >= width ? bytes[1] : 0) + (y >= height ? bytes[2] : 0);
      strip.at[i] += elements[0] + (x >= width ? elements[1] : 0) + (y >= height ? elements[2] : 0);
    }
  }

  HWY_INLINE void find_segments(Strip& strip) {
    const std::vector<Tap>& taps = patches_.taps;
    const auto leftmost = static_cast<Index>(windows_.x.front());
    const auto rightmost = static_cast<Index>(windows_.x.back());
    const bool has_runs =
        run_ > 1 && rightmost - leftmost == (strip.rows - 1) * patches_.stride.width &&
        leftmost + taps.front().x >= 0 && rightmost + taps.back().x < patches_.source.width;
    strip.run = has_runs ? run_ : 1;
    Segment* next = several_.data();
    for (Index i = 0; i < std::ssize(taps); i += strip.run) {
      next->tap = taps[i].index;
      if (windows_.point(patches_, taps[i], source_, zeros_.data(), next->rows)) ++next;
    }
    strip.segments = {several_.data(), next};
  }

  const Patches& patches_;
  const void* source_;
  Targets targets_;
  Index run_;
  Windows<kRows> windows_;
  std::vector<float> zeros_;
  Segment single_{};
  std::vector<Segment> several_;
};

/// How many threads that many multiplications are worth.
inline Index parts_for(const KernelContext& c, Index rows, Index depth, Index columns) {
  constexpr double kSplitWork = 1 << 19;
  const double work = static_cast<double>(rows * depth) * static_cast<double>(columns);
  return static_cast<Index>(std::clamp<double>(work / kSplitWork, 1, c.call().pool->threads()));
}

/// The width, in whole panels, of at least `blocks` nearly equal blocks.
inline Index block_width(Index columns, Index blocks) {
  return ceil_div(ceil_div(columns, kPanel), blocks) * kPanel;
}

}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
