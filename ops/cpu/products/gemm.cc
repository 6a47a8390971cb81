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

/// What all the strips of a product share.
struct Operation {
  /// In words: a tap's depth, the steps along it in A and B, and those between panels.
  Index depth;
  Index step;
  Index b_step;
  Index panel_pitch;
  bool is_paired;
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

template <bool IsPaired, int Vectors, std::size_t... R>
HWY_INLINE void multiply_tile(Operation& op, const Strip& strip, const float* panel, Index first,
                              Index columns, std::index_sequence<R...> rows) {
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
      const P b0 = P::load(b);
      const P b1 = Vectors == 2 ? P::load(b + P::kLanes) : b0;
      ((left[R] = multiply_add<IsPaired>(P(a[R][k]), b0, left[R]),
        right[R] = Vectors == 2 ? multiply_add<IsPaired>(P(a[R][k]), b1, right[R]) : right[R]),
       ...);
    }
  }
  op.ahead = ahead;
  if (op.out == nullptr)
    return put_tile<IsPaired, Vectors>(left, right, strip, *op.epilogue, first,
                                       std::min(columns, kPanel), rows);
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

template <bool IsPaired, int Rows>
void multiply_rows(Operation& op, const Strip& strip, const float* panels, Index first,
                   Index last) {
  for (; first < last; first += kPanel, panels += op.panel_pitch) {
    if (last - first > P::kLanes) {
      multiply_tile<IsPaired, 2>(op, strip, panels, first, last - first,
                                 std::make_index_sequence<Rows>());
    } else {
      multiply_tile<IsPaired, 1>(op, strip, panels, first, last - first,
                                 std::make_index_sequence<Rows>());
    }
  }
}

template <bool IsPaired>
auto loop_for(int rows) {
  return rows == kRows ? multiply_rows<IsPaired, kRows>
         : rows > 4    ? multiply_rows<IsPaired, kRows - 1>
         : rows > 2    ? multiply_rows<IsPaired, 4>
                       : multiply_rows<IsPaired, 2>;
}

/// The strip's columns from `first` to `last`, whose panels start at `panels`.
HWY_INLINE void multiply_strip(Operation& op, const Strip& strip, const float* panels, Index first,
                               Index last) {
  if (op.is_paired) return loop_for<kMayHavePairs>(strip.rows)(op, strip, panels, first, last);
  loop_for<false>(strip.rows)(op, strip, panels, first, last);
}

/// As many as make the fewest strips, which are then nearly equal.
Index height_for(Index rows) {
  return std::max<Index>(ceil_div(rows, std::max<Index>(ceil_div(rows, kRows), 1)), kRows - 1);
}

void multiply_dense(const DenseProduct& p) {
  Operation op{p.depth,     p.left.step, p.right.step, p.right.panel_pitch,
               p.is_paired, p.out,       nullptr,      p.adds};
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
  const Index columns = weights.columns;
  const Index depth = std::ssize(patches.taps) * weights.words();
  const Index height = height_for(patches.rows());
  const Index strips = ceil_div(patches.rows(), height);
  const Index parts = parts_for(c, std::max<Index>(patches.rows(), 4), depth, columns);
  // With few rows, each thread gets columns of its own, and in a loop keeps them in its cache. If
  // the source stays there too, B passes in small blocks, each of which is fetched during the one
  // before.
  const Index source_words =
      patches.batch * patches.source.height * patches.source.width * weights.words();
  const bool streams = source_words <= 2 * kBlockOfB && source_words < depth * columns;
  const bool by_columns = streams || strips < kFewStrips * parts;
  const Index fitting =
      std::max<Index>(ceil_div(depth * columns, streams ? kBlockOfB / 8 : kBlockOfB), 1);
  const Index width = block_width(columns, by_columns ? ceil_div(fitting, parts) * parts : fitting);
  const Index tasks = ceil_div(columns, width) * strips;
  const Operation shared{.depth = weights.words(),
                         .step = 1,
                         .b_step = kPanel,
                         .panel_pitch = weights.taps * weights.words() * kPanel,
                         .is_paired = weights.is_paired,
                         .out = epilogue.is_plain ? static_cast<float*>(epilogue.out) : nullptr,
                         .epilogue = epilogue.is_plain ? nullptr : &epilogue,
                         .adds = false};
  const Index strip_words = height * patches.stride.width * weights.words();
  const Index source_step = ceil_div(4 * strip_words, std::max<Index>(depth * width / kPanel, 1));
  const Index grain = parts == 1 || by_columns ? std::max<Index>(tasks / parts, 1) : 1;
  c.parallel_for(tasks, grain, [&](Index task, Index last) {
    Strips all(patches, source, 4 * shared.depth, targets, patches.run);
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
