// Element-wise float arithmetic, compiled for each instruction set and chosen at run time.
//
// A fusion is interpreted a block at a time. Each step is a tight loop over dense arrays that are
// in the first-level cache, or are the tensors themselves.
#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/elementwise/functor.h"
#include "ops/cpu/walk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/elementwise/fusion.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kScratchBytes = 24 << 10;
constexpr std::int64_t kLongestBlock = 1024;
/// Rows of this length repay a block of their own, if that saves copying them together.
constexpr std::int64_t kLongRow = 128;

// The table's words for bools, which are 0 and 1 here.
// clang-format off
template <class T> HWY_INLINE auto operator!=(Pack<T> a, Pack<T> b) { return hn::Not(a == b); }
template <class T> HWY_INLINE Pack<T> operator&&(Pack<T> a, Pack<T> b) { return a * b; }
template <class T> HWY_INLINE Pack<T> operator||(Pack<T> a, Pack<T> b) { return hn::Max(a.v, b.v); }
template <class T> HWY_INLINE Pack<T> operator!(Pack<T> a) { return Pack<T>(1) - a; }
template <class T> HWY_INLINE Pack<T> where(Pack<T> a, Pack<T> b, Pack<T> c) { return where(a == Pack<T>(0), c, b); }
template <class T> HWY_INLINE Pack<T> minus(Pack<T> a, Pack<T> b) { return a - b; }
// clang-format on

#define FRESHET_OP(name, arity, domain, value, ...) \
  FRESHET_DEFINE_FUNCTOR(name, arity, domain, value)
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP

template <class Op, class T, class... Packs>
HWY_INLINE Pack<T> evaluate(Packs... operands) {
  if constexpr (Op::kDomain == Domain::comparison) {
    return where(Op::template apply<Pack<T>>(operands...), Pack<T>(1), Pack<T>(0));
  } else {
    return Op::template apply<Pack<T>>(operands...);
  }
}

template <class T>
using StepLoop = void (*)(const T* const* values, const std::uint8_t* operands, T* out,
                          std::int64_t count);

// The last elements take the same path as the others, so results do not depend on the blocks.
template <class Op, class T, std::size_t... K>
void run_step(const T* const* values, const std::uint8_t* operands, T* out, std::int64_t count) {
  using P = Pack<T>;
  const std::array in{values[operands[K]]...};
  std::int64_t i = 0;
#pragma GCC unroll 2
  for (; i + P::kLanes <= count; i += P::kLanes)
    evaluate<Op, T>(P::load(in[K] + i)...).store(out + i);
  if (i < count) evaluate<Op, T>(P::load(in[K] + i, count - i)...).store(out + i, count - i);
}

template <class Op, class T, std::size_t... K>
constexpr StepLoop<T> step_loop(std::index_sequence<K...> /*operands*/) {
  return run_step<Op, T, K...>;
}

template <class T>
StepLoop<T> step_loop(Elementwise op) {
  static constexpr std::array kLoops{
#define FRESHET_OP(name, arity, ...) \
  step_loop<name##_functor, T>(std::make_index_sequence<arity>()),
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP
  };
  return kLoops.at(static_cast<std::size_t>(op));
}

struct RoundToBf16 {
  static constexpr Domain kDomain = Domain::floats;

  template <class V>
  static HWY_INLINE V apply(V a) {
    if constexpr (std::is_same_v<V, Pack<float>>) return from_halves(halves_of(a));
    return a;
  }
};

/// Two or three of these in a row take one loop, which keeps the values between them in registers.
/// Each is rounded as it would be alone, since this file is compiled without contraction.
constexpr std::array kChainable{Elementwise::add, Elementwise::subtract, Elementwise::multiply};
constexpr std::size_t kLongestChain = 3;

/// The digits of `Code` in base 4, from the lowest, are its ops' positions there, plus one.
template <std::size_t Code>
struct Chain {
  static constexpr Domain kDomain = Domain::numbers;

  template <class V, class... Rest>
  static HWY_INLINE V apply(V a, V b, Rest... rest) {
    const V result = Code % 4 == 1 ? a + b : Code % 4 == 2 ? a - b : a * b;
    if constexpr (sizeof...(rest) > 0) return Chain<Code / 4>::apply(result, rest...);
    return result;
  }
};

template <class T, std::size_t Code>
constexpr StepLoop<T> chain_loop() {
  if constexpr (Code % 4 == 0 || Code / 4 % 4 == 0) {
    return nullptr;
  } else {
    return step_loop<Chain<Code>, T>(std::make_index_sequence<(Code < 16 ? 3 : 4)>());
  }
}

template <class T, std::size_t... Codes>
StepLoop<T> chain_loop(std::size_t code, std::index_sequence<Codes...> /*all*/) {
  static constexpr std::array kLoops{chain_loop<T, Codes>()...};
  return kLoops.at(code);
}

/// The steps between a block's rows and between its columns, in some array.
struct Pitch {
  std::int64_t row;
  std::int64_t column;
};

struct Extent {
  std::int64_t rows;
  std::int64_t columns;

  bool is_dense(Pitch pitch) const {
    return (pitch.column == 1 || columns == 1) && (pitch.row == columns || rows == 1);
  }
};

template <class T>
void copy_block(const T* from, Pitch from_pitch, T* to, Pitch to_pitch, Extent extent) {
  using P = Pack<T>;
  const std::int64_t columns = extent.columns;
  for (std::int64_t row = 0; row < extent.rows; ++row, from += from_pitch.row, to += to_pitch.row) {
    if (to_pitch.column == 1 && from_pitch.column == 1) {
      for (std::int64_t i = 0; i < columns; i += P::kLanes)
        P::load(from + i, columns - i).store(to + i, columns - i);
    } else if (to_pitch.column == 1 && from_pitch.column == 0) {
      for (std::int64_t i = 0; i < columns; i += P::kLanes) P(*from).store(to + i, columns - i);
    } else {
      for (std::int64_t i = 0; i < columns; ++i)
        to[i * to_pitch.column] = from[i * from_pitch.column];
    }
  }
}

/// Adds a dense block's rows to `sums`.
template <class T>
void add_rows(const T* from, Extent extent, T* sums) {
  using P = Pack<T>;
  const auto [rows, columns] = extent;
  for (std::int64_t i = 0; i < columns; i += P::kLanes) {
    P even(0);
    P odd(0);
    std::int64_t row = 0;
    for (; row + 1 < rows; row += 2) {
      even = even + P::load(from + (row * columns) + i, columns - i);
      odd = odd + P::load(from + ((row + 1) * columns) + i, columns - i);
    }
    if (row < rows) even = even + P::load(from + (row * columns) + i, columns - i);
    (P::load(sums + i, columns - i) + (even + odd)).store(sums + i, columns - i);
  }
}

/// Copies between dtypes whose elements have those sizes.
void convert_block(Converter convert, const std::byte* from, Pitch from_pitch,
                   std::int64_t from_size, std::byte* to, Pitch to_pitch, std::int64_t to_size,
                   Extent extent) {
  if (extent.is_dense(from_pitch) && extent.is_dense(to_pitch))
    return convert(from, to, extent.rows * extent.columns);
  const bool runs = from_pitch.column == 1 && to_pitch.column == 1;
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    for (std::int64_t i = 0; i < (runs ? 1 : extent.columns); ++i) {
      convert(from + (((row * from_pitch.row) + (i * from_pitch.column)) * from_size),
              to + (((row * to_pitch.row) + (i * to_pitch.column)) * to_size),
              runs ? extent.columns : 1);
    }
  }
}

template <class T>
class Interpreter {
 public:
  explicit Interpreter(const Fusion& fusion) : walk_(fusion.space, fusion.strides()) {
    for (const Fusion::Access& load : fusion.loads) loads_.push_back(array_for(load, true));
    for (const Fusion::Step& step : fusion.steps) {
      const bool rounds = step.dtype == f16;
      const auto [a, b, c] = step.operands;
      steps_.push_back({step.op  ? step_loop<T>(*step.op)
                        : rounds ? nullptr
                                 : run_step<RoundToBf16, T, 0>,
                        {a, b, c},
                        loads_.size() + steps_.size(),
                        rounds ? converter(kType, f16) : nullptr,
                        rounds ? converter(f16, kType) : nullptr});
    }
    const Uses uses = uses_in(fusion);
    for (Fusion::Access store : fusion.stores) {
      const auto step = store.value - std::ssize(loads_);
      // Sums are taken last, so the loads must last.
      if (step >= 0 && store.dtype == kType && !fusion.has_sums())
        steps_[step].store = static_cast<int>(stores_.size());
      if (step >= 0 && store.dtype == bf16 && !store.sums && !fusion.steps[step].op &&
          uses[store.value] == 1 && steps_[step].operands[0] >= loads_.size()) {
        steps_[step].loop = nullptr;  // the store rounds
        store.value = steps_[step].operands[0];
      }
      sums_ += store.sums ? 1 : 0;
      stores_.push_back(array_for(store, false));
    }
    join_chains(fusion, uses);
    if (sums_ > 0) {
      rows_per_sum_ = std::max<std::int64_t>(64, 16 * kLongestBlock / walk_.columns());
      add_up_ = reduce(Fold::sum,
                       {kType, {ceil_div(walk_.rows(), rows_per_sum_), sums_ * walk_.columns()}},
                       {sums_ * walk_.columns()});
    }
    block_ = std::min(kLongestBlock, kScratch / assign_slots() / kUnit * kUnit);
    grain_ = 3 * kGrain / (std::ssize(loads_) + std::ssize(steps_) + std::ssize(stores_));
  }

  void operator()(const KernelContext& c) const {
    if (sums_ > 0) return run_with_sums(c);
    walk_.run(
        c,
        [&](const Offsets& offsets, std::int64_t rows, std::int64_t columns) {
          run_tile(c, offsets, {rows, columns}, nullptr);
        },
        grain_);
  }

 private:
  static constexpr DType kType = dtype_of<T>();
  static constexpr std::int64_t kScratch = kScratchBytes / sizeof(T);
  static constexpr std::int64_t kUnit = 64 / sizeof(T);

  /// By value.
  using Uses = std::array<int, Fusion::kMaxValues>;
  struct Array {
    Fusion::Access access;
    std::size_t index;  // in the walk
    Pitch pitch;
    std::int64_t size;  // of an element
    /// Null if it holds T.
    Converter convert;
    /// For a load: its place in the scratch memory, if it may need one.
    std::int64_t slot = 0;
  };
  struct Step {
    StepLoop<T> loop;
    std::array<std::uint8_t, kLongestChain + 1> operands;
    std::size_t value;
    Converter narrow;
    Converter widen;
    /// A store that it can write straight to, or -1.
    int store = -1;
    /// Its place in the scratch memory.
    std::int64_t slot = 0;
  };
  /// One thread's state. It is left uninitialized, since a tiny fusion must be cheap.
  struct Work {
    alignas(64) std::array<T, kScratch> scratch;
    std::array<const T*, Fusion::kMaxValues> values;
    std::array<const std::byte*, kMaxArrays> from;
    std::array<std::byte*, kMaxArrays> to;
    /// Where each load's scratch was copied from, so that a broadcast is laid out only once.
    std::array<const std::byte*, kMaxArrays> copied;
  };

  Array array_for(const Fusion::Access& access, bool loads) {
    const std::size_t index = loads_.size() + stores_.size();
    const Pitch pitch{walk_.row_strides()[index], walk_.column_strides()[index]};
    has_gaps_ = has_gaps_ || (pitch.column == 1 && pitch.row > walk_.columns());
    Converter convert = nullptr;
    if (access.dtype != kType)
      convert =
          loads ? vector_converter(access.dtype, kType) : vector_converter(kType, access.dtype);
    return {access, index, pitch, static_cast<std::int64_t>(size_of(access.dtype)), convert};
  }

  static Uses uses_in(const Fusion& fusion) {
    Uses uses{};
    for (const Fusion::Access& store : fusion.stores) ++uses[store.value];
    for (const Fusion::Step& step : fusion.steps) {
      for (const std::uint8_t operand : step.operands) ++uses[operand];
    }
    return uses;
  }

  void join_chains(const Fusion& fusion, const Uses& uses) {
    // By value: the chain that gives it.
    std::array<std::size_t, Fusion::kMaxValues> codes{};
    std::array<std::size_t, Fusion::kMaxValues> lengths{};
    for (Step& step : steps_) {
      const auto& op = fusion.steps[step.value - loads_.size()].op;
      const std::size_t digit = 1 + (std::ranges::find(kChainable, op) - kChainable.begin());
      if (digit > kChainable.size() || step.narrow != nullptr) continue;
      std::tie(codes[step.value], lengths[step.value]) = std::pair(digit, 1);
      for (int side = 0; side < (op == Elementwise::subtract ? 1 : 2); ++side) {
        const std::size_t from = step.operands[side];
        if (lengths[from] == 0 || lengths[from] == kLongestChain || uses[from] != 1) continue;
        Step& before = steps_[from - loads_.size()];
        before.operands[lengths[from] + 1] = step.operands[1 - side];
        step.operands = before.operands;
        codes[step.value] = codes[from] + (digit << (2 * lengths[from]));
        lengths[step.value] = lengths[from] + 1;
        step.loop = chain_loop<T>(codes[step.value], std::make_index_sequence<64>());
        before.loop = nullptr;
        break;
      }
    }
    std::erase_if(steps_,
                  [](const Step& step) { return step.loop == nullptr && step.narrow == nullptr; });
  }

  /// A step takes the place of a value that has had its last use. Gives how many there are.
  std::int64_t assign_slots() {
    std::int64_t count = 0;
    for (Array& array : loads_) {
      if (array.convert != nullptr || !Extent{walk_.rows(), walk_.columns()}.is_dense(array.pitch))
        array.slot = count++;
    }
    std::array<std::size_t, Fusion::kMaxValues> last_use{};
    for (const Step& step : steps_) {
      for (const std::uint8_t operand : step.operands) last_use[operand] = step.value;
    }
    for (const Array& array : stores_) last_use[array.access.value] = Fusion::kMaxValues;
    std::vector<std::size_t> held_until;
    for (Step& step : steps_) {
      auto free =
          std::ranges::find_if(held_until, [&](std::size_t use) { return use <= step.value; });
      if (free == held_until.end()) free = held_until.emplace(free);
      *free = last_use[step.value];
      step.slot = count + (free - held_until.begin());
    }
    return std::max<std::int64_t>(count + std::ssize(held_until), 1);
  }

  /// Each block of rows has sums of its own, so that the bits do not depend on the threads.
  void run_with_sums(const KernelContext& c) const {
    const std::int64_t width = sums_ * walk_.columns();
    const std::int64_t blocks = ceil_div(walk_.rows(), rows_per_sum_);
    std::array sums{c.allocate(kType, {blocks, width}),
                    blocks > 1 ? c.allocate(kType, {width}) : Tensor()};
    c.parallel_for(blocks, (grain_ / (rows_per_sum_ * walk_.columns())) + 1,
                   [&](std::int64_t i, std::int64_t last) {
                     for (; i < last; ++i) {
                       T* own = raw<T>(sums[0]) + (i * width);
                       std::fill_n(own, width, 0);
                       walk_.run_rows(
                           i * rows_per_sum_, std::min((i + 1) * rows_per_sum_, walk_.rows()),
                           [&](const Offsets& offsets, std::int64_t rows, std::int64_t columns) {
                             run_tile(c, offsets, {rows, columns}, own);
                           });
                     }
                   });
    if (blocks > 1) run_on(c, add_up_, sums, 1);
    const T* totals = raw<T>(sums[blocks > 1 ? 1 : 0]);
    for (const Array& array : stores_) {
      if (!array.access.sums) continue;
      converter(kType, array.access.dtype)(totals, c.output<void>(array.access.tensor),
                                           walk_.columns());
      totals += walk_.columns();
    }
  }

  void run_tile(const KernelContext& c, const Offsets& offsets, Extent tile, T* sums) const {
    Work work;
    std::fill_n(work.copied.begin(), loads_.size(), nullptr);
    const bool by_row = tile.columns > block_ || (has_gaps_ && tile.columns >= kLongRow);
    const std::int64_t height = by_row ? 1 : block_ / tile.columns;
    // The first block is the largest, so what is laid out for it serves the others.
    for (std::int64_t row = 0; row < tile.rows; row += height) {
      for (std::int64_t column = 0; column < tile.columns; column += block_) {
        const auto start = [&](const Array& array) {
          return array.size * (array.access.region.offset + offsets[array.index] +
                               (row * array.pitch.row) + (column * array.pitch.column));
        };
        for (std::size_t k = 0; k < loads_.size(); ++k)
          work.from[k] = c.input<std::byte>(loads_[k].access.tensor) + start(loads_[k]);
        for (std::size_t k = 0; k < stores_.size(); ++k)
          work.to[k] = c.output<std::byte>(stores_[k].access.tensor) + start(stores_[k]);
        const Extent extent{std::min(height, tile.rows - row),
                            std::min(block_, tile.columns - column)};
        load(work, extent);
        compute(work, extent);
        if (sums != nullptr) add_sums(work, extent, sums + column);
        store(work, extent);
      }
    }
  }

  void load(Work& work, Extent extent) const {
    for (std::size_t k = 0; k < loads_.size(); ++k) {
      const Array& array = loads_[k];
      const T* from = reinterpret_cast<const T*>(work.from[k]);
      T* own = work.scratch.data() + (array.slot * block_);
      const bool in_place = array.convert == nullptr && extent.is_dense(array.pitch);
      work.values[k] = in_place ? from : own;
      if (in_place || std::exchange(work.copied[k], work.from[k]) == work.from[k]) continue;
      if (array.convert == nullptr) {
        copy_block(from, array.pitch, own, {extent.columns, 1}, extent);
      } else {
        convert_block(array.convert, work.from[k], array.pitch, array.size,
                      reinterpret_cast<std::byte*>(own), {extent.columns, 1}, sizeof(T), extent);
      }
    }
  }

  void compute(Work& work, Extent extent) const {
    const std::int64_t count = extent.rows * extent.columns;
    for (const Step& step : steps_) {
      const bool in_place = step.store >= 0 && extent.is_dense(stores_[step.store].pitch);
      T* out = in_place ? reinterpret_cast<T*>(work.to[step.store])
                        : work.scratch.data() + (step.slot * block_);
      if (step.loop != nullptr) step.loop(work.values.data(), step.operands.data(), out, count);
      if (step.narrow != nullptr) {
        std::array<std::uint16_t, kLongestBlock> narrow;
        step.narrow(step.loop != nullptr ? out : work.values[step.operands[0]], narrow.data(),
                    count);
        step.widen(narrow.data(), out, count);
      }
      work.values[step.value] = out;
    }
  }

  void add_sums(const Work& work, Extent extent, T* sums) const {
    for (const Array& array : stores_) {
      if (!array.access.sums) continue;
      add_rows(work.values[array.access.value], extent, sums);
      sums += walk_.columns();
    }
  }

  void store(const Work& work, Extent extent) const {
    for (std::size_t k = 0; k < stores_.size(); ++k) {
      const Array& array = stores_[k];
      if (array.access.sums) continue;
      const T* from = work.values[array.access.value];
      T* to = reinterpret_cast<T*>(work.to[k]);
      if (array.convert != nullptr) {
        convert_block(array.convert, reinterpret_cast<const std::byte*>(from), {extent.columns, 1},
                      sizeof(T), work.to[k], array.pitch, array.size, extent);
      } else if (from != to) {
        copy_block(from, {extent.columns, 1}, to, array.pitch, extent);
      }
    }
  }

  Walk walk_;
  std::int64_t grain_ = 0;
  std::int64_t block_ = 0;
  bool has_gaps_ = false;
  std::int64_t sums_ = 0;
  std::int64_t rows_per_sum_ = 0;
  Kernel add_up_;
  std::vector<Array> loads_;
  std::vector<Step> steps_;
  std::vector<Array> stores_;
};

Kernel make_fusion(const Fusion& fusion) {
  if (fusion.dtype == f32) return Interpreter<float>(fusion);
  return Interpreter<double>(fusion);
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(make_fusion);

Kernel fusion(const Fusion& fusion) { return HWY_DYNAMIC_DISPATCH(make_fusion)(fusion); }

}  // namespace freshet::internal::cpu
#endif
