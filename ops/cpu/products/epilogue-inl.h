// What a product does with a tile of sums. Included once for each target.
#if defined(FRESHET_OPS_CPU_PRODUCTS_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FRESHET_OPS_CPU_PRODUCTS_EPILOGUE_INL_H
#undef FRESHET_OPS_CPU_PRODUCTS_EPILOGUE_INL_H
#else
#define FRESHET_OPS_CPU_PRODUCTS_EPILOGUE_INL_H
#endif

#include "ops/cpu/products/strips-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {

/// A NaN stays.
HWY_INLINE P clamped(P x, P low, P high) {
  if constexpr (HWY_ARCH_X86 && !kIsEmulated) return hn::Min(high.v, hn::Max(low.v, x.v));
  return smaller(larger(x, low), high);
}

/// The epilogue for one vector of columns. `Residual` is void if there is none.
template <class Residual>
class Columns {
 public:
  HWY_INLINE Columns(const Epilogue& e, Index first, Index count)
      : offset_(e.offset != nullptr ? P::load(e.offset + first, count) : P(0)),
        scale_(e.scale != nullptr ? P::load(e.scale + first, count) : P(1)),
        shift_(e.shift != nullptr ? P::load(e.shift + first, count) : P(0)),
        low_(e.low),
        high_(e.high),
        residual_(static_cast<const Residual*>(e.residual)),
        first_(first),
        count_(count) {}

  HWY_INLINE P operator()(P sums, Index row) const {
    const P y = hn::MulAdd((sums + offset_).v, scale_.v, shift_.v);
    if constexpr (std::is_void_v<Residual>) {
      return clamped(y, low_, high_);
    } else {
      return clamped(y + load(residual_ + row + first_, count_), low_, high_);
    }
  }

 private:
  P offset_;
  P scale_;
  P shift_;
  P low_;
  P high_;
  const Residual* residual_;
  Index first_;
  Index count_;
};

template <bool HasPairs, class Out>
HWY_INLINE void store_both(P left, P right, Out* to) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (HasPairs) {  // like the product, this takes subnormal numbers as 0
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(left.v.raw) : "v"(right.v.raw));
    return left.store(reinterpret_cast<float*>(to));
  }
#endif
  store(left, to, P::kLanes);
  store(right, to + P::kLanes, P::kLanes);
}

/// Fetches what the epilogue will read and write for a tile.
HWY_INLINE void prefetch_tile(const Strip& strip, const Epilogue& epilogue, Index first) {
  constexpr Index kLine = 64;
  for (const auto& [array, bytes] :
       {std::pair<const void*, Index>(epilogue.out, epilogue.out_bytes),
        {epilogue.residual, epilogue.residual_bytes}}) {
    for (Index line = 0; line < kPanel * bytes; line += kLine) {
      for (const Index row : strip.at)
        __builtin_prefetch(static_cast<const std::byte*>(array) + ((row + first) * bytes) + line);
    }
  }
}

template <class Residual, class Out, std::size_t... R>
HWY_INLINE void put_whole_tile(const std::array<P, sizeof...(R)>& left,
                               const std::array<P, sizeof...(R)>& right, const Strip& strip,
                               const Epilogue& epilogue, Index first,
                               std::index_sequence<R...> /*rows*/) {
  const Columns<Residual> of_left(epilogue, first, P::kLanes);
  const Columns<Residual> of_right(epilogue, first + P::kLanes, P::kLanes);
  Out* out = static_cast<Out*>(epilogue.out) + first;
  (store_both<std::is_same_v<Out, BFloat16>>(of_left(left[R], strip.at[R]),
                                             of_right(right[R], strip.at[R]), out + strip.at[R]),
   ...);
}

/// Stores a tile's sums, for `count` columns from `first` on. They stay in their registers if the
/// tile is whole, and all is in bf16 for a product of pairs or else in f32.
template <bool IsPaired, int Vectors, std::size_t... R>
HWY_INLINE void put_tile(const std::array<P, sizeof...(R)>& left,
                         const std::array<P, sizeof...(R)>& right, const Strip& strip,
                         const Epilogue& epilogue, Index first, Index count,
                         std::index_sequence<R...> rows) {
  using T = std::conditional_t<IsPaired, BFloat16, float>;
  if constexpr (Vectors == 2 && sizeof...(R) > 4) {
    if (count == kPanel && strip.rows == sizeof...(R) && epilogue.out_bytes == sizeof(T)) {
      if (epilogue.residual_bytes == 0)
        return put_whole_tile<void, T>(left, right, strip, epilogue, first, rows);
      if (epilogue.residual_bytes == sizeof(T))
        return put_whole_tile<T, T>(left, right, strip, epilogue, first, rows);
    }
  }
  alignas(64) std::array<float, kRows * kPanel> sums;
  (left[R].store(sums.data() + (R * kPanel)), ...);
  if (Vectors == 2) (right[R].store(sums.data() + (R * kPanel) + P::kLanes), ...);
  epilogue.finish(epilogue, sums.data(), kPanel, std::span(strip.at).first(strip.rows), first,
                  count);
}

}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
