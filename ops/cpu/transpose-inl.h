// Transposing floats a square of vectors at a time. Included once for each target.
#if defined(FRESHET_OPS_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FRESHET_OPS_CPU_TRANSPOSE_INL_H
#undef FRESHET_OPS_CPU_TRANSPOSE_INL_H
#else
#define FRESHET_OPS_CPU_TRANSPOSE_INL_H
#endif

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {

/// What lies outside `rows` by `columns` is neither read nor written.
template <std::size_t... I>
HWY_INLINE void transpose_square(const float* from, std::int64_t from_pitch, std::int64_t rows,
                                 std::int64_t columns, float* to, std::int64_t to_pitch,
                                 std::index_sequence<I...> /*lanes*/) {
  using P = Pack<float>;
  std::array square{(std::cmp_less(I, rows) ? P::load(from + (I * from_pitch), columns) : P(0))...};
#if HWY_TARGET != HWY_SCALAR
  // Each round moves the lowest bit of an element's index to the top.
#pragma GCC unroll 4
  for (std::size_t width = sizeof...(I); width > 1; width /= 2) {
    constexpr std::size_t kCount = sizeof...(I);
    square =
        std::array{P(I < kCount / 2 ? hn::ConcatEven(P::Tag(), square[((2 * I) + 1) % kCount].v,
                                                     square[2 * I % kCount].v)
                                    : hn::ConcatOdd(P::Tag(), square[((2 * I) + 1) % kCount].v,
                                                    square[2 * I % kCount].v))...};
  }
#endif
  ((std::cmp_less(I, columns) ? square[I].store(to + (I * to_pitch), rows) : void()), ...);
}

/// It moves bits, so the elements may be any words.
inline HWY_NOINLINE void transpose(const float* from, std::int64_t from_pitch, std::int64_t rows,
                                   std::int64_t columns, float* to, std::int64_t to_pitch) {
  constexpr std::int64_t kSide = Pack<float>::kLanes;
  constexpr auto kAll = std::make_index_sequence<kSide>();
  for (std::int64_t row = 0; row < rows; row += kSide) {
    for (std::int64_t column = 0; column < columns; column += kSide) {
      const float* source = from + (row * from_pitch) + column;
      float* target = to + (column * to_pitch) + row;
      if (row + kSide <= rows && column + kSide <= columns) {
        transpose_square(source, from_pitch, kSide, kSide, target, to_pitch, kAll);
      } else {
        transpose_square(source, from_pitch, rows - row, columns - column, target, to_pitch, kAll);
      }
    }
  }
}

}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
