// The matrix product's loops, compiled for each instruction set and chosen at run time.
//
// A tile of the result, a few rows by two vectors, stays in registers over the whole depth. Its
// rows of A are read through pointers, so a convolution needs no copy of its image.
#include "ops/cpu/products/gemm.h"

#include <algorithm>

#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/gemm.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/products/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

/// Which operands' words are pairs of bf16.
enum class Pairs : std::uint8_t { none, both, only_b };

/// What all the strips of a product share.
struct Operation {
  /// In words: a tap's depth, the steps along it in A and B, and those between panels.
  Index depth;
  Index step;
  Index b_step;
  Index panel_pitch;
  Pairs pairs;
  /// One of these is null. Sums may be added to what the first holds.
  float* out;
  const Epilogue* epilogue;
  bool adds;
  /// What will be needed next is fetched into the second-level cache meanwhile, by so many bytes
  /// for each step along the depth.
  std::uintptr_t ahead = 0;
  Index ahead_step = 0;

  void fetch(const float* next, Index step_bytes) {
    constexpr Index kLine = 64;
    ahead = reinterpret_cast<std::uintptr_t>(next);
    ahead_step = std::min(step_bytes, kLine);
  }
};

template <bool IsPaired>
HWY_INLINE P multiply_add(P a, P b, P sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // Highway has no target for this instruction.
  if constexpr (IsPaired)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.v.raw) : "v"(a.v.raw), "v"(b.v.raw));
#endif
  return IsPaired ? sum : P(hn::MulAdd(a.v, b.v, sum.v));
}

/// The first or the second of each pair, as f32.
template <int Which>
HWY_INLINE P of_pairs(const float* words) {
  const auto bits = hn::BitCast(Words(), P::load(words).v);
  return from_halves(Which == 0 ? bits : hn::ShiftRight<16>(bits));  // a mask would take a register
}

/// Stores a tile that has no epilogue.
template <int Vectors, class Sums, std::size_t... R>
HWY_INLINE void put_sums(Sums& left, Sums& right, const Operation& op, const Strip& strip,
                         Index first, Index columns, std::index_sequence<R...> /*rows*/) {
  const std::array out{op.out + strip.at[R] + first...};
  if (Vectors == 2 && strip.rows == sizeof...(R) && columns >= kPanel) {
    if (op.adds)
      ((left[R] = left[R] + P::load(out[R]), right[R] = right[R] + P::load(out[R] + P::kLanes)),
       ...);
    ((left[R].store(out[R]), right[R].store(out[R] + P::kLanes)), ...);
    return;
  }
  struct Store {
    HWY_INLINE static void put(P sum, float* to, Index count, bool adds) {
      (adds ? sum + P::load(to, count) : sum).store(to, count);
    }
  };
  ((static_cast<int>(R) < strip.rows
        ? (Store::put(left[R], out[R], columns, op.adds),
           Vectors == 2 ? Store::put(right[R], out[R] + P::kLanes, columns - P::kLanes, op.adds)
                        : void())
        : void()),
   ...);
}

template <Pairs Form, int Vectors, std::size_t... R>
HWY_INLINE void multiply_tile(Operation& op, const Strip& strip, const float* panel, Index first,
                              Index columns, std::index_sequence<R...> rows) {
  constexpr bool kIsPaired = Form == Pairs::both;
  std::array left{(static_cast<void>(R), P(0))...};
  std::array right = left;
  const Index step = op.step;
  const Index b_step = op.b_step;
  const Index ahead_step = op.ahead_step;
  std::uintptr_t ahead = op.ahead;

  if (op.out != nullptr) (hwy::Prefetch(op.out + strip.at[R] + first), ...);
  if (op.out == nullptr) prefetch_tile(strip, *op.epilogue, first);
  for (const Segment& segment : strip.segments) {
    const std::array a{segment.rows[R]...};
    const float* b = panel + (segment.tap * op.depth * b_step);
#pragma GCC unroll 4
    for (Index left_over = op.depth * strip.run, k = 0; left_over > 0;
         --left_over, k += step, b += b_step) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead += ahead_step), 0,
                         2);  // NOLINT(performance-no-int-to-ptr)
      const auto add = [&](Index at, P b0, P b1) HWY_ATTR __attribute__((always_inline)) {
        ((left[R] = multiply_add<kIsPaired>(P(a[R][at]), b0, left[R]),
          right[R] = Vectors == 2 ? multiply_add<kIsPaired>(P(a[R][at]), b1, right[R]) : right[R]),
         ...);
      };
      const float* second = b + (Vectors == 2 ? P::kLanes : 0);
      if constexpr (Form == Pairs::only_b) {
        add(k, of_pairs<0>(b), of_pairs<0>(second));
        asm volatile(
            ""
            : "+r"(b)
            :
            : "memory");  // loading them again spares two registers, which AVX2 does not have
        add(k + 1, of_pairs<1>(b), of_pairs<1>(b + (Vectors == 2 ? P::kLanes : 0)));
      } else {
        add(k, P::load(b), P::load(second));
      }
    }
  }
  op.ahead = ahead;
  if (op.out == nullptr)
    return put_tile<kIsPaired, Vectors>(left, right, strip, *op.epilogue, first,
                                        std::min(columns, kPanel), rows);
  put_sums<Vectors>(left, right, op, strip, first, columns, rows);
}

template <Pairs Form, int Rows>
void multiply_rows(Operation& op, const Strip& strip, const float* panels, Index first,
                   Index last) {
  for (; first < last; first += kPanel, panels += op.panel_pitch) {
    if (last - first > P::kLanes) {
      multiply_tile<Form, 2>(op, strip, panels, first, last - first,
                             std::make_index_sequence<Rows>());
    } else {
      multiply_tile<Form, 1>(op, strip, panels, first, last - first,
                             std::make_index_sequence<Rows>());
    }
  }
}

template <Pairs Form>
auto loop_for(int rows) {
  return rows == kRows ? multiply_rows<Form, kRows>
         : rows > 4    ? multiply_rows<Form, kRows - 1>
         : rows > 2    ? multiply_rows<Form, 4>
                       : multiply_rows<Form, 2>;
}

/// The strip's columns from `first` to `last`, whose panels start at `panels`.
HWY_INLINE void multiply_strip(Operation& op, const Strip& strip, const float* panels, Index first,
                               Index last) {
  const auto loop = op.pairs == Pairs::none ? loop_for<Pairs::none>(strip.rows)
                    : op.pairs == Pairs::only_b
                        ? loop_for<Pairs::only_b>(strip.rows)
                        : loop_for<kMayHavePairs ? Pairs::both : Pairs::none>(strip.rows);
  loop(op, strip, panels, first, last);
}

/// As many as make the fewest strips, which are then nearly equal.
Index height_for(Index rows) {
  return std::max<Index>(ceil_div(rows, std::max<Index>(ceil_div(rows, kRows), 1)), kRows - 1);
}

void multiply_dense(const DenseProduct& p) {
  Operation op{p.depth,
               p.left.step,
               p.right.step,
               p.right.panel_pitch,
               p.is_paired ? Pairs::both : Pairs::none,
               p.out,
               nullptr,
               p.adds};
  op.ahead = reinterpret_cast<std::uintptr_t>(p.right.data);
  if (p.right.next != nullptr)
    op.fetch(p.right.next, ceil_div(4 * kPanel, ceil_div(p.rows, kRows)));
  Segment segment{};
  Strip strip{{&segment, 1}};
  for (Index row = 0; row < p.rows; row += kRows) {
    strip.rows = static_cast<int>(std::min<Index>(kRows, p.rows - row));
    for (int i = 0; i < kRows; ++i) {
      const Index own = std::min(row + i, p.rows - 1);
      segment.rows[i] = p.left.data + (own * p.left.row_pitch);
      strip.at[i] = own * p.out_pitch;
    }
    multiply_strip(op, strip, p.right.data, 0, p.columns);
  }
}

void multiply_patches(const KernelContext& c, const Patches& patches, const void* source,
                      const Weights& weights, const float* packed, const Targets& targets,
                      const Epilogue& epilogue) {
  constexpr Index kFewStrips = 8;
  const Index pixel_words = weights.takes_pairs() ? weights.words() : weights.depth;
  const Pairs pairs = weights.takes_pairs() ? Pairs::both
                      : weights.is_paired   ? Pairs::only_b
                                            : Pairs::none;
  const Index columns = weights.columns;
  const Index depth = std::ssize(patches.taps) * weights.words();
  const Index height = height_for(patches.rows());
  const Index strips = ceil_div(patches.rows(), height);
  const Index parts = parts_for(c, std::max<Index>(patches.rows(), 4), depth, columns);
  // With few rows, each thread gets columns of its own, and in a loop keeps them in its cache. If
  // the source stays there too, B passes in small blocks, each of which is fetched during the one
  // before.
  const Index source_words =
      patches.batch * patches.source.height * patches.source.width * pixel_words;
  const bool streams = source_words <= 2 * kBlockOfB && source_words < depth * columns;
  const bool by_columns = streams || strips < kFewStrips * parts;
  const Index fitting =
      std::max<Index>(ceil_div(depth * columns, streams ? kBlockOfB / 8 : kBlockOfB), 1);
  const Index width = block_width(columns, by_columns ? ceil_div(fitting, parts) * parts : fitting);
  const Index tasks = ceil_div(columns, width) * strips;
  const Operation shared{.depth = weights.words(),
                         .step = pairs == Pairs::only_b ? 2 : 1,
                         .b_step = kPanel,
                         .panel_pitch = weights.taps * weights.words() * kPanel,
                         .pairs = pairs,
                         .out = epilogue.is_plain ? static_cast<float*>(epilogue.out) : nullptr,
                         .epilogue = epilogue.is_plain ? nullptr : &epilogue,
                         .adds = false};
  const Index strip_words = height * patches.stride.width * pixel_words;
  const Index source_step = ceil_div(4 * strip_words, std::max<Index>(depth * width / kPanel, 1));
  const Index grain = parts == 1 || by_columns ? std::max<Index>(tasks / parts, 1) : 1;
  c.parallel_for(tasks, grain, [&](Index task, Index last) {
    Strips all(patches, source, 4 * pixel_words, targets, patches.run);
    Operation op = shared;
    while (task < last) {
      const Index column = task / strips * width;
      const Index first = task % strips;
      const Index count = std::min(strips - first, last - task);
      const float* panels = packed + (column / kPanel * op.panel_pitch);
      task += count;
      op.fetch(panels + (task < last ? width / kPanel * op.panel_pitch : 0),
               ceil_div(4 * kPanel, count));
      all.for_each(first * height, std::min((first + count) * height, patches.rows()), height,
                   [&](const Strip& strip) {
                     if (!by_columns && !strip.segments.empty())
                       op.fetch(strip.segments.back().rows[0] + strip_words, source_step);
                     multiply_strip(op, strip, panels, column, std::min(column + width, columns));
                   });
    }
  });
}

Gemm loops() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // On Intel's cores the instruction does no more in a cycle than those of f32.
  const bool has_pairs = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  const bool has_pairs = false;
#endif
  return {kRows, kPanel, has_pairs, multiply_dense};
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(loops);
HWY_EXPORT(multiply_patches);

Gemm gemm() { return HWY_DYNAMIC_DISPATCH(loops)(); }

void multiply(const KernelContext& c, const Patches& patches, const void* source,
              const Weights& weights, const float* packed, const Targets& targets,
              const Epilogue& epilogue) {
  HWY_DYNAMIC_DISPATCH(multiply_patches)(c, patches, source, weights, packed, targets, epilogue);
}

}  // namespace freshet::internal::cpu
#endif
